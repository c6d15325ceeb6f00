# Re-IQA with a 0.5M-parameter ResNet from scratch: about ten minutes on two cores.
method: reiqa
backbone: resnet10t
backbone_args: ["stem_width=16", "channels=[32,64,96,128]"]
image_size: 64
negatives: 1024
ema: 0.95
optimizer: adamw
lr: 2.0e-3
weight_decay: 0.05
batch_size: 4
max_steps: 700
log_every: 50
eval_every: 0
