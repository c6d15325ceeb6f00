# What train_finetune.py runs without --data.
output_dir: runs/finetune-demo
image_size: 32
epochs: 4
backbone_rate: 1.0
