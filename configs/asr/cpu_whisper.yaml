# The decoder of whisper-tiny, on a quarter of an hour of speech: a minute or two on two cores.
model: openai/whisper-tiny
freeze: [encoder, decoder.embed_tokens]
pack: true
timestamps: 0.25
batch_seconds: 30
speeds: [1.0]
masks: 0
max_steps: 64
lr: 1.5e-4
log_every: 10
