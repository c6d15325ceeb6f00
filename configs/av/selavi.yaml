# SeLaVi as published for VGG-Sound: 64 GPUs with 16 clips each. Set `clusters` to the number of classes you expect.
video_model: r2plus1d_18
audio_model: resnet9
clusters: 309
heads: 10
head_groups: 2
rounds: 100
marginals: gaussian
batch_size: 1024
epochs: 200
lr: 0.01
lr_batch_size: 16
weight_decay: 1.0e-5
warmup_epochs: 10
seed: 31
eval_every: 2000
