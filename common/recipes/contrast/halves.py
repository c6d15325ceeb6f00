"""Two half-width networks inside one timm CNN, one for brightness and one for colour.

Splitting every convolution into two groups leaves two networks that never meet, with their
features side by side. Written out with zeros between the groups, they are an ordinary timm model
again, so the export needs no code of ours.
"""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ...errors import UsageError
from ...vision.features import Normalize

RGB_TO_YDBDR = torch.tensor([[0.299, 0.587, 0.114], [-0.45, -0.883, 1.333], [-1.333, 1.116, 0.217]])
_MEAN, _STD = torch.tensor([0.457, -0.082, -0.052]), torch.tensor([0.5, 1.331, 1.333])
# From centred RGB to normalised (Y, 0, Db, Dr): two input channels for each half. It has no offset,
# so it folds into the first convolution exactly, zero padding included.
_TO_HALVES = torch.eye(4)[:, [0, 2, 3]] @ (RGB_TO_YDBDR / _STD[:, None])


class Halves(nn.Module):
    """Splits `model` in place. As a module, it takes the output of `normalize` to the split model's input."""

    matrix: Tensor

    def __init__(self, model: nn.Module, image_size: int) -> None:
        super().__init__()
        self.register_buffer("matrix", _TO_HALVES.clone(), persistent=False)
        self._split: dict[str, bool] = {}  # weight names, and whether that layer reads pixels
        try:
            for name, layer in model.named_modules():
                if isinstance(layer, nn.Conv2d) and layer.groups == 1:
                    self._split[f"{name}.weight"] = layer.in_channels == 3
                    layer.weight = nn.Parameter(self._diagonal(layer.weight.detach(), layer.in_channels == 3))
                    layer.groups, layer.in_channels = 2, 2 * layer.weight.shape[1]
            apart = _halves_are_apart(model, image_size)
        except (RuntimeError, AssertionError):
            apart = False
        if not apart:
            raise UsageError(
                f"{type(model).__name__} mixes its channels outside convolutions, so it cannot be halved for "
                "brightness and colour. Choose a ResNet or a similar CNN as the backbone."
            )

    @staticmethod
    def normalize() -> Normalize:
        return Normalize((RGB_TO_YDBDR.inverse() @ _MEAN).tolist(), [1, 1, 1], channels_last=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.einsum("oc,nchw->nohw", self.matrix, x).contiguous()

    def joined(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The weights of the ordinary RGB model that computes the same features."""
        result = dict(weights)
        for name, reads_pixels in self._split.items():
            first, second = weights[name].chunk(2)
            dense = torch.cat([torch.cat([first, 0 * first], dim=1), torch.cat([0 * second, second], dim=1)])
            result[name] = torch.einsum("oihw,ic->ochw", dense, _TO_HALVES).contiguous() if reads_pixels else dense
        return result

    def parted(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The reverse of `joined`."""
        return {k: self._diagonal(x, self._split[k]) if k in self._split else x for k, x in weights.items()}

    @staticmethod
    def _diagonal(dense: Tensor, reads_pixels: bool) -> Tensor:
        if reads_pixels:
            dense = torch.einsum("ochw,ci->oihw", dense, _TO_HALVES.pinverse())
        first, second = dense.chunk(2)
        return torch.cat([first.chunk(2, dim=1)[0], second.chunk(2, dim=1)[1]]).contiguous()


def _halves_are_apart(model: nn.Module, size: int) -> bool:
    """Poison the colour input. NaN spreads along every path, even one whose weight is still zero."""
    x = torch.zeros(1, 4, size, size)
    x[:, 2:] = torch.nan
    with torch.no_grad():
        brightness, colour = model.eval()(x).chunk(2, dim=1)
    model.train()
    return bool(brightness.isfinite().all() and colour.isnan().all())
