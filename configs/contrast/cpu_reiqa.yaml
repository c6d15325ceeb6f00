# Re-IQA's pairs with a 0.6M-parameter ResNet from scratch: about ten minutes on two cores.
# In so short a run, negatives from the batch teach more than a queue: they are the same photo, damaged otherwise.
method: reiqa
memory: batch
head: simclr
head_width: 256
backbone: resnet14t
backbone_args: ["stem_width=16", "channels=[24,48,64,128]"]
image_size: 32
small_stem: false
distortions: 5
mix_distortions: 0.3
optimizer: adamw
lr: 6.0e-3
weight_decay: 0.1
batch_size: 6
max_steps: 2400
log_every: 100
