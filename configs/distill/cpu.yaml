# Two teachers into a 4.9M-parameter ResNet, from scratch: about ten minutes on two cores.
# A run this short is limited by how many pictures it gets through, hence the small sizes.
teachers: [facebook/dinov2-small, timm/resnet18.a1_in1k]
teacher_sizes: [84]
student: resnet10t
image_size: 64

# The teachers cost four times as much as the student, so each of their passes serves six updates.
reuse: 6
projector: linear
calibration_samples: 256
probe_samples: 2000

# Milder than the paper's augmentation, which is meant for hundreds of epochs.
min_crop: 0.3
color_augment: 0

batch_size: 32
max_steps: 900
lr: 2.0e-3
