# What train_asr.py runs without --data.
output_dir: runs/asr-demo
model: scratch
freeze_feature_encoder: false
speeds: [1.0]
masks: 0
batch_seconds: 3.0
epochs: 5
lr: 0.004
log_every: 50
eval_every: 100
average_best: 2
