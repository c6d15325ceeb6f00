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
precision=${MIXED_PRECISION:-bf16}
config=${ACCELERATE_CONFIG:-${HF_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/huggingface}/accelerate/default_config.yaml}
offline=1  # models come from the cache: fill it with a --dry_run where the Hub is in reach
[[ $* == *hf://* || $* == *--push[_-]to[_-]hub* ]] && offline=0
export HF_HUB_OFFLINE=${HF_HUB_OFFLINE:-$offline}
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
if [[ -n ${ACCELERATE_CONFIG:-} && ! -f $config ]]; then
    echo "error: ACCELERATE_CONFIG is $config, which is not a file. Check the path." >&2
    exit 2
fi

processes=$((SLURM_JOB_NUM_NODES * ${SLURM_GPUS_ON_NODE:-1}))
launch=(--quiet --num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$processes" --dynamo_backend no)
launch+=(--mixed_precision "$precision" --main_process_port "${MAIN_PORT:-$((20000 + SLURM_JOB_ID % 10000))}")
launch+=(--main_process_ip "$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)" --gpu_ids all)
[[ -f $config ]] && launch+=(--config_file "$config")
task=(bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' - "${launch[@]}")
if grep -Eqs '^\W*distributed_type\W+FSDP' "$config"; then
    echo "note: FSDP, as $config says"  # --multi_gpu would turn that into DDP
elif ((processes > 1)); then
    task+=(--multi_gpu)
else  # after SIGTERM, the launcher would give a lone process only 5 s to save
    task=(env ACCELERATE_MIXED_PRECISION="$precision" python)
fi

before=$(result step)
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    "${task[@]}" "$@" --output_dir "$output_dir" --time_limit "${seconds}s" &
step=$!

# SIGTERM means scancel, preemption or the time limit. A cancelled job must stay so, and SLURM itself requeues a
# preempted one. After the time limit that is left to this script, which SLURM may kill before the run has ended.
dismissed=0 overran=0
trap 'if scontrol show job "$SLURM_JOB_ID" | grep -q Reason=TimeLimit; then overran=1; else dismissed=1; fi' TERM
trap 'kill -USR1 $step' USR1
while kill -0 $step 2>/dev/null; do
    ((overran)) && (($(result step) > before)) && break
    sleep 0.5
done
status=0
((overran)) || wait $step || status=$?

if (($(result finished) || dismissed)) || [[ -e $output_dir/STOP ]]; then
    exit $status
elif (($(result step) > before)); then
    scontrol requeue "$SLURM_JOB_ID"
    wait
else
    echo "error: this job saved no new step, so it is not requeued. See the messages above." >&2
    exit 1
fi
