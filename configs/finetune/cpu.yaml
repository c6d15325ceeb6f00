# A classifier from a few hundred to a few thousand labelled photos: under ten minutes on two cores.
model: timm/resnet18.a1_in1k
image_size: 128

backbone_rate: 0.25
smoothing: 0.1
probe_samples: 2000

batch_size: 32
max_steps: 300

eval_every: 0
save_every: 100
