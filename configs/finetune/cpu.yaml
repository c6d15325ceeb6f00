# A classifier from a few hundred to a few thousand labelled photos: under ten minutes on two cores.
model: timm/resnet18.a1_in1k
image_size: 128
