"""Which layers cannot be stored channels-last."""

from torch import nn


def crashes_channels_last(layer: nn.Module) -> bool:
    """On a CPU, PyTorch 2.14 corrupts memory in this layer's backward pass. RepVGG and FastViT begin with one."""
    return (
        isinstance(layer, nn.Conv2d | nn.Conv3d)
        and max(layer.kernel_size) == 1
        and max(layer.stride) > 1
        and layer.in_channels < 8
    )
