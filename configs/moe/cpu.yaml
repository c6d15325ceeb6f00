# A two-stage Swin with four experts on 32 px pictures, from scratch: about ten minutes on two cores.
model_args: ["embed_dim=48", "depths=[2,2]", "num_heads=[3,6]", "window_size=4", "mlp_ratio=2"]
image_size: 32
init_std: 0.04
experts: 4
expert_dropout: 0
drop_path: 0
rand_augment: none
erasing: 0
mixup: 0
cutmix: 0
batch_size: 64
max_steps: 4500
lr: 2.0e-3
log_every: 100
eval_every: 1500
