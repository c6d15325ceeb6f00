method: simclr
augment: simclr_small
head: mlp
temperature: 0.3
min_crop: 0.3
backbone: resnet10t
backbone_args: ["stem_width=16", "channels=[64,128,192,256]"]
image_size: 32
small_stem: false
optimizer: adamw
lr: 3.0e-3
weight_decay: 0.05
batch_size: 128
max_steps: 1300
log_every: 50
eval_every: 500
