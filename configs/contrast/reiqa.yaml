# Re-IQA's recommended quality-aware run: 630 pictures, and so 15,120 pairs, in each update. Its learning rate suits
# only LARS at this batch size.
method: reiqa
backbone: resnet50
image_size: 160
distortions: 11
scales: 2
negatives: 65536
fixed_batch_norm: false
ema: none  # 0.999, however short the run

optimizer: lars
lr: 12
weight_decay: 1.0e-4
schedule: epoch_cosine
warmup: 0.125  # 5 epochs
batch_size: 630
epochs: 40
