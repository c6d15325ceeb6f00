# What train_distill.py runs without --data: adapt.yaml and mobile.yaml in small.
output_dir: runs/distill-demo
student: timm/mobilenetv4_conv_small.e2400_r224_in1k
image_size: 64
embedding: auto
teachers: [facebook/dinov2-small, timm/vit_small_patch16_224.augreg_in21k]
teacher_sizes: [60]
teacher_drop: 0
patches: false
reuse: 4
projector: linear
ridge_start: true
fixed_batch_norm: true
calibration_samples: 800
stats_momentum: 0.001
min_crop: 0.8
flip: false
color_augment: 0
batch_size: 32
max_steps: 150
relative_steps: true
lr: 0.006
warmup: 0.15
