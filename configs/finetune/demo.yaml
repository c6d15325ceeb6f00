# What train_finetune.py runs without --data.
output_dir: runs/finetune-demo
image_size: 64
epochs: 4
relative_steps: true
backbone_rate: 6
