# SeLaVi as published for VGG-Sound: 64 GPUs with 16 clips each. Set `clusters` to the number of classes you expect.
supervised: false
clusters: 309
heads: 10
head_groups: 2
rounds: 100
round_power: 1.5
marginals: gaussian
sigma: 0.1
sharpness: 20
align: true
bn_warmup: 20

video_model: r2plus1d_18
audio_model: resnet9
freeze: []
head: mlp
dropout: 0.3

frames: 30
fps: 30
image_size: 112
motion_only: false
audio_seconds: 1
sample_rate: 24000
mel_bands: 257
needs_sound: true
scan_seconds: 0
retrieval_clips: 10

min_zoom: 1.1428571428571428  # 128 / 112
max_zoom: 1.4285714285714286  # 160 / 112
flip: true
colour_jitter: false
grey: 0
volume_jitter: 0.1
audio_shift: 0
audio_mask: 0

optimizer: sgd
batch_size: 1024
epochs: 200
lr: 0.01
lr_batch_size: 16
weight_decay: 1.0e-5
warmup_epochs: 10
seed: 31
