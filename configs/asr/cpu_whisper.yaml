# The decoder of whisper-tiny, on a quarter of an hour of speech: a few minutes on two cores.
model: openai/whisper-tiny
freeze: [encoder]
batch_size: 8
batch_seconds: 240
speeds: [1.0]
masks: 0
max_steps: 60
lr: 5.0e-5
dev_share: 0
log_every: 10
eval_every: 0
