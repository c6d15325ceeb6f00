#!/bin/bash
# Trains on several nodes, and requeues itself until the run has finished. With your environment active:
#
#   sbatch configs/slurm/train.sbatch OUTPUT_DIR train_distill.py --config ... --data ...
#
# OUTPUT_DIR must be on a file system that all nodes share. See docs/cluster.md.
#SBATCH --job-name=plainloop
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

output_dir=${1:?give the output folder, the script and its flags}
shift
margin=${MARGIN_SECONDS:-300}  # for launching, one last step and one save
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-1}  # models come from the cache: fill it with a --dry_run where the Hub is in reach
export PET_SIGNALS_TO_HANDLE=SIGTERM,SIGINT,SIGUSR1 TORCH_ELASTIC_SHUTDOWN_TIMEOUT=$margin

result() {  # a field of results.json as a number; 0 if there is none yet
    python -c 'import json, sys; print(int(json.load(open(sys.argv[1]))[sys.argv[2]]))' \
        "$output_dir/results.json" "$1" 2>/dev/null || echo 0
}

end=${SLURM_JOB_END_TIME:-$(date -d "$(squeue -h -j "$SLURM_JOB_ID" -o %e)" +%s)}
seconds=$((end - $(date +%s) - margin))
if ((seconds <= 0)); then
    echo "error: the job is shorter than its margin of $margin s. Raise --time." >&2
    exit 2
fi
processes=$((SLURM_JOB_NUM_NODES * ${SLURM_GPUS_ON_NODE:-1}))
launch=(--quiet --num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$processes" --dynamo_backend no)
launch+=(--mixed_precision "${MIXED_PRECISION:-bf16}" --main_process_port "${MAIN_PORT:-$((20000 + SLURM_JOB_ID % 10000))}")
launch+=(--main_process_ip "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)")
((processes > 1)) && launch+=(--multi_gpu)

# SIGTERM means scancel or preemption. SLURM requeues a preempted job itself, and a cancelled one must stay so.
terminated=0
trap 'terminated=1' TERM
before=$(result step)
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' - \
    "${launch[@]}" "$@" --output_dir "$output_dir" --time_limit "${seconds}s"
status=$?

if (($(result finished) || terminated)) || [[ -e $output_dir/STOP ]]; then
    exit $status
elif (($(result step) > before)); then
    scontrol requeue "$SLURM_JOB_ID"
else
    echo "error: this job saved no new step, so it is not requeued. See the messages above." >&2
    exit 1
fi
