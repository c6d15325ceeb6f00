# InsDis on ImageNet-1K, as PyContrast's documented command trains it.
method: insdis
backbone: resnet50
negatives: 65536
fixed_batch_norm: false
image_size: 224
flip: true

optimizer: sgd
lr: 0.03
weight_decay: 1.0e-4
schedule: epoch_cosine
warmup: 0
batch_size: 256
epochs: 200

eval_every: 25000
save_every: 5000
