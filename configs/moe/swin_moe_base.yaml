# Swin-MoE-B for ImageNet-22K, as published: 32 GPUs with 128 pictures each. Also published with 32 experts.
model: swin_base_patch4_window7_224
model_args: ["window_size=12"]
image_size: 192
position_bias: mlp
mlp_out_bias: false
init_std: 0.005
drop_path: 0.3
experts: 16
balance: tutel
batch_size: 4096
epochs: 90
warmup: 0.1111
lr: 1.25e-4
lr_batch_size: 512
eval_every: 3000
save_every: 1000
