# What train_contrast.py runs without --data.
output_dir: runs/contrast-demo
method: simclr
backbone: resnet10t
backbone_args: [stem_width=8, 'channels=[16,32,48,64]']
image_size: 32
small_stem: false
head_width: 128
negatives: 512
ema: 0.9
min_crop: 0.6
flip: false
optimizer: adamw
batch_size: 64
epochs: 12
lr: 0.004
eval_every: 150
save_every: 150
