# On each machine, with --output_dir on a file system that all of them share:
#   accelerate launch --config_file configs/accelerate/machines.yaml --machine_rank RANK --main_process_ip FIRST \
#       train_distill.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 2
num_processes: 16  # GPUs on all machines together
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
