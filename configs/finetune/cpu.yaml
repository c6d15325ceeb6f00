# A classifier from a few hundred to a few thousand labelled photos: under ten minutes on two cores.
layer_decay: 0.75
warmup: 0.1

rand_augment: rand-m7-mstd0.5-inc1
min_crop: 0.2
smoothing: 0.1
probe_samples: 2000

batch_size: 32
max_steps: 500
