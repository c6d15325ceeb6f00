# With adapt.yaml: a student of 0.14 G multiply-adds, from a few hundred to a few thousand pictures on two cores.
student: timm/mobilenetv4_conv_small.e2400_r224_in1k
image_size: 192
projector: linear
embedding: auto

# One teacher learned without labels, and the other on 21,000 classes. They take the nearest sizes: 168 and 160 px.
teachers: [facebook/dinov2-small, timm/vit_small_patch16_224.augreg_in21k]
teacher_sizes: [164]
teacher_drop: 0

# On so few pictures, learning the patches costs the embedding accuracy.
patches: false

# The teachers cost ten times as much as the student, so it draws many crops from each of their views.
reuse: 16
reuse_buffer: 1536
fill_buffer: true
recrop: 0.4

# Together, these halve the cost of the student's steps.
start_size: 128
freeze: [conv_stem, bn1, blocks.0, blocks.1]

max_steps: 1200
eval_every: 600  # an evaluation takes as long as fifty updates
probe_samples: 3000
