# UNIC's ViT-B/16 on ImageNet-1K, as published: four GPUs with 128 pictures each, under
#   accelerate launch --mixed_precision fp16 train_distill.py --config configs/distill/unic.yaml --data imagenet
# The paper has two more teachers, iBOT and fine-tuned dBOT. Their authors publish plain checkpoints:
# import each and add it here (see docs/import.md).
teachers:
  - timm/vit_base_patch16_224.dino
  - timm/deit3_base_patch16_224.fb_in1k
teacher_sizes: []
reuse: 1
student: vit_base_patch16_224
pretrained: false
fixed_batch_norm: false
image_size: 224
drop_path: 0.1

projector: ladder
ladder_width: 768
ridge_start: false
embedding: backbone
standardize: running
stats_momentum: 1.0
calibration_samples: 1024
teacher_drop: 0.5

min_crop: 0.08
flip: true
color_augment: 1.0

epochs: 200
batch_size: 512
lr: 3.0e-4
lr_batch_size: 256
relative_steps: false
min_lr: 1.0e-6
warmup: 0.05  # 10 epochs
weight_decay: 0.03
clip_grad: 0

probe_samples: 50000
log_every: 100
eval_every: 12500
save_every: 2500
