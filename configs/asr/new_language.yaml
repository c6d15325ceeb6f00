# A new head on the lower layers of wav2vec2-base, for a language that it does not know: under ten minutes on two cores.
model: facebook/wav2vec2-base-960h
new_head: 5
batch_seconds: 26
speeds: [1.0]
masks: 6
time_mask: 0.03
channel_mask: 0.05
max_steps: 3000
lr: 3.0e-3
weight_decay: 0.1
log_every: 100
