# A three-stage Swin on 32 px pictures, from scratch: about a quarter of an hour on one or two cores.
# In every block, a token passes a shared expert and one of eight others. Each is half of cpu_dense.yaml's MLP.
model_args: ["embed_dim=20", "depths=[1,2,1]", "num_heads=[2,2,4]", "window_size=[4,4,2]", "mlp_ratio=2"]
image_size: 32
init_std: 0.1
drop_path: 0
experts: 8
moe_blocks: ["0.0", "1.0", "1.1", "2.0"]
shared_expert: true
noise: 0.3
capacity_factor: 0
balance: gshard
expert_dropout: 0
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
