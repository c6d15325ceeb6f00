# SimCLR's ResNet-50 on ImageNet-1K, 100 epochs.
method: simclr
backbone: resnet50
fixed_batch_norm: false
image_size: 224
flip: true

optimizer: lars
lr: 0.3
lr_batch_size: 256
weight_decay: 1.0e-4
schedule: cosine
warmup: 0.1
batch_size: 4096
epochs: 100

eval_every: 3000
save_every: 300
