# MoCo v3's ResNet-50 on ImageNet-1K, 100 epochs.
method: mocov3
backbone: resnet50
fixed_batch_norm: false
image_size: 224
flip: true
ema: none  # from 0.99 to 1, however short the run

optimizer: lars
lr: 0.6
lr_batch_size: 256
weight_decay: 1.0e-6
schedule: cosine
warmup: 0.1
batch_size: 4096
epochs: 100

eval_every: 3000
save_every: 300
