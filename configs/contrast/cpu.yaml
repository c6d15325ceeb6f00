# SimCLR on small pictures, with a 0.4M-parameter ResNet from scratch: about ten minutes on two cores.
method: simclr
augment: simclr_small
head: mocov3
head_width: 192
temperature: 0.17
min_crop: 0.3
backbone: resnet14t
backbone_args: ["stem_width=16", "channels=[24,48,64,96]"]
image_size: 24
small_stem: false
optimizer: adamw
lr: 6.0e-3
weight_decay: 0.1
batch_size: 96
max_steps: 3600
log_every: 100
