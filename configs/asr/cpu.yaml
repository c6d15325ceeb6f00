# The top four layers of wav2vec2-base, on a quarter of an hour of speech: a few minutes on two cores.
model: facebook/wav2vec2-base-960h
freeze: [feature_projection, encoder.pos_conv_embed, encoder.layer_norm, encoder.layers.0, encoder.layers.1,
  encoder.layers.2, encoder.layers.3, encoder.layers.4, encoder.layers.5, encoder.layers.6, encoder.layers.7]
batch_size: 200
batch_seconds: 10
speeds: [1.0]
masks: 0
max_steps: 120
lr: 1.5e-4
head_rate: 10
log_every: 10
