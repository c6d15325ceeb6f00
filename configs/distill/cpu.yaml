teachers: [facebook/dinov2-small, timm/resnet18.a1_in1k]
teacher_sizes: [84, 96]
student: regnetx_002
image_size: 96
ladder_width: 128
calibration_samples: 256
min_crop: 0.3
color_augment: 0
batch_size: 32
max_steps: 650
lr: 4.0e-3
eval_every: 250
save_every: 250
