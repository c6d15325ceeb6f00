# What train_distill.py runs without --data.
output_dir: runs/distill-demo
student: vit_tiny_patch16_224
student_args: [patch_size=8, embed_dim=96, depth=4]
image_size: 32
min_crop: 0.8
flip: false
color_augment: 0.0
calibration_samples: 256
batch_size: 32
epochs: 6
lr: 0.002
eval_every: 150
save_every: 150
