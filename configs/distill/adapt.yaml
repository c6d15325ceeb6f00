# Improve a pretrained student on a few hundred to a few thousand pictures: about ten minutes on two cores.
student: timm/resnet18.a1_in1k
pretrained: true
image_size: 64

# The teacher sees each view in more detail than the student does, which costs nothing once the student is deployed.
teachers: [facebook/dinov2-small]
teacher_sizes: [112]
reuse: 4

# Start from the best linear map onto the teacher, leave the batch-norm statistics alone, and keep that map.
projector: linear
ridge_start: true
fixed_batch_norm: true
embedding: projector
calibration_samples: 800
stats_momentum: 0.001
probe_samples: 2000

min_crop: 0.3
color_augment: 0

batch_size: 32
max_steps: 600
warmup: 0.15
