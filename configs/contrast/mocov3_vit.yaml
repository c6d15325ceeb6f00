# MoCo v3's ViT-B/16 on ImageNet-1K, 300 epochs.
method: mocov3
backbone: vit_base_patch16_224
freeze: [patch_embed]
temperature: 0.2
min_crop: 0.08
fixed_batch_norm: false
image_size: 224
flip: true
ema: none  # from 0.99 to 1, however short the run

optimizer: adamw
lr: 1.5e-4
lr_batch_size: 256
weight_decay: 0.1
schedule: cosine
warmup: 0.1333  # 40 epochs
batch_size: 4096
epochs: 300

eval_every: 3000
save_every: 300
