# accelerate launch --config_file configs/accelerate/ddp.yaml --num_processes GPUS train_distill.py ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 2
