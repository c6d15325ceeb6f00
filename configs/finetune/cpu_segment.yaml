# A segmenter from a few hundred pictures with masks: under ten minutes on two cores.
task: segment
model: timm/resnet18.a1_in1k
image_size: 128

# In so short a run, more updates of a wider decoder gain as much as training the backbone does.
# To train that too, add --freeze none and halve --max_steps.
freeze: [net]
decoder_width: 96

class_weights: 0.4
dice: 2
probe_samples: 2000

batch_size: 8
max_steps: 2000
lr: 5.0e-3
