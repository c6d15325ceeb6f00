# What train_finetune.py --task segment runs without --data.
output_dir: runs/segment-demo
model: timm/resnet18.a1_in1k
image_size: 64
epochs: 6
backbone_rate: 1.0
batch_size: 8
lr: 0.003
