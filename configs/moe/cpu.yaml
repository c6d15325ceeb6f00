# A two-stage Swin with four experts on 32 px pictures, from scratch: about ten minutes on two cores.
model_args: ["embed_dim=48", "depths=[2,2]", "num_heads=[3,3]", "window_size=[2,4]", "mlp_ratio=2"]
image_size: 32
position_bias: mlp
init_std: 0.1
experts: 4
expert_dropout: 0
drop_path: 0
shift: 2
rand_augment: none
erasing: 0
mixup: 0
cutmix: 0
batch_size: 64
max_steps: 5600
lr: 1.5e-3
warmup: 0.05
log_every: 200
