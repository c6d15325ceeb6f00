# What train_moe.py runs without --data.
output_dir: runs/moe-demo
model_args: [patch_size=2, embed_dim=32, 'depths=[1,2]', 'num_heads=[2,4]', window_size=4]
image_size: 16
experts: 4
shift: 1
flip: false
rand_augment: none
erasing: 0.0
mixup: 0.0
cutmix: 0.0
drop_path: 0.0
batch_size: 64
epochs: 30
lr: 0.003
log_every: 50
eval_every: 250
save_every: 250
