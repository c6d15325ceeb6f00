# A gentle start for any pretrained student. With --data, mobile.yaml gives the models, the sizes and the length.
pretrained: true

# Start from the best linear map onto the teachers, and leave the batch-norm statistics alone.
projector: linear
ridge_start: true
fixed_batch_norm: true
calibration_samples: 800
stats_momentum: 0.001

min_crop: 0.3
color_augment: 0

batch_size: 32
warmup: 0.15
