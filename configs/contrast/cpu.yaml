# SimCLR on 32 px pictures, with a 0.9M-parameter ResNet from scratch: about ten minutes on two cores.
method: simclr
augment: simclr_small
head: simclr
head_width: 256
temperature: 0.15
min_crop: 0.4
backbone: resnet10t
backbone_args: ["stem_width=16", "channels=[32,64,128,192]"]
image_size: 32
small_stem: false
optimizer: adamw
lr: 4.0e-3
weight_decay: 0.05
batch_size: 128
max_steps: 1600
log_every: 50
eval_every: 800
