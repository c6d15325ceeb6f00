# The dense twin of cpu.yaml, with the same multiply-adds for a picture and the same training.
model_args: ["embed_dim=20", "depths=[1,2,1]", "num_heads=[2,2,4]", "window_size=[4,4,2]", "mlp_ratio=4"]
image_size: 32
init_std: 0.1
drop_path: 0
experts: 1
shift: 2
rand_augment: rand-m6-mstd0.5-inc1
erasing: 0
mixup: 0
cutmix: 0
batch_size: 128
max_steps: 8000
optimizer: muon
lr: 5.0e-3
warmup: 0.05
log_every: 200
