# Frozen pretrained encoders on some hundred phone clips, with or without sound: minutes on two cores.
video_model: facebook/dinov2-small
audio_model: openai/whisper-tiny
freeze: [video, audio]
frames: 2
fps: 2
image_size: 168
audio_seconds: 1
sample_rate: 16000
clusters: 10
heads: 2
head_groups: 1
marginals: kmeans
rounds: 4
round_power: 1
bn_warmup: 0
optimizer: adamw
lr: 1.0e-3
weight_decay: 0.05
warmup_epochs: 0
batch_size: 32
max_steps: 600
retrieval_clips: 0
log_every: 100
