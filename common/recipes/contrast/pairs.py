"""Re-IQA's training pairs."""

import math
import random
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from ...data.batches import Batch
from ...media.augment import to_tensor
from .distortions import DISTORTIONS, distort


class QualityPairs:
    """Re-IQA: two overlapping patches of the picture, and of each distorted copy, at each scale."""

    min_side = None  # the pixels are the point: never decode at a reduced size

    def __init__(self, cfg: Any) -> None:
        self.size, self.scales = cfg.image_size, cfg.scales
        self.copies, self.mix = cfg.distortions, cfg.mix_distortions
        self.pairs = (self.copies + 1) * self.scales

    def offset(self) -> tuple[int, int]:
        """Where the key starts, so that it shares 10 to 30% of the query."""
        p = self.size
        y = random.randrange(int(0.7 * p), int(0.9 * p))
        first, end = max(0, int(p - 0.3 * p * p / (p - y))), int(p - 0.1 * p * p / (p - y))
        return y, random.randrange(first, max(end, first + 1))

    @staticmethod
    def square(x: Tensor, side: int) -> Tensor:
        """A random square. Where the picture is too small, it is centred on black."""
        short = [max(0, side - length) for length in x.shape[-2:]]
        if any(short):
            x = F.pad(x, [short[1] // 2, (short[1] + 1) // 2, short[0] // 2, (short[0] + 1) // 2])
        top, left = (random.randint(0, length - side) for length in x.shape[-2:])
        return x[..., top : top + side, left : left + side]

    def damaged(self, pixels: Tensor, kind: str, share: float) -> Tensor:
        level = random.randrange(5)
        if random.random() >= self.mix:
            return distort(pixels, kind, level, share)
        second = random.randint(0, level)
        return distort(distort(pixels, kind, level - second, share), random.choice(list(DISTORTIONS)), second, share)

    def window(self, length: int, offset: int, side: int) -> tuple[int, int, int]:
        """Along one axis: the pixels that the coarsest patches come from, and the black before them."""
        room = length // self.scales - side
        if room < 0:  # their square is larger than the picture, which is centred in it
            return 0, length, -room // 2
        first = self.scales * random.randint(0, room)
        return first, first + self.scales * (self.size + offset), 0

    def __call__(self, image: Image.Image) -> dict[str, Any]:
        p, offsets = self.size, [self.offset() for _ in range(self.scales)]
        # Only a window that holds the patches of both scales is distorted. The original does the whole picture.
        down, across = offsets[-1]
        top, bottom, above = self.window(image.height, down, p + max(down, across))
        left, right, before = self.window(image.width, across, p + max(down, across))
        window = to_tensor(image.crop((left, top, right, bottom)))
        share = window[0].numel() / math.prod(image.size)
        if min(window.shape) < 2:  # gradients need two pixels
            window = F.pad(window, [0, 1, 0, 1])
        kinds = random.sample(list(DISTORTIONS), self.copies)
        stack = torch.stack([window, *(self.damaged(window, kind, share) for kind in kinds)])
        queries, keys = [], []
        for scale, (y, x) in enumerate(offsets):
            if scale:
                stack = stack.contiguous(memory_format=torch.channels_last)
                stack = F.interpolate(stack, scale_factor=0.5, mode="bicubic", align_corners=True)
            if scale == self.scales - 1:
                square = F.pad(stack, [before, p + x - before - stack.shape[3], above, p + y - above - stack.shape[2]])
            else:
                square = self.square(stack, p + max(y, x))
            first, second = square[..., :p, :p], square[..., y : y + p, x : x + p]
            # Half of the copies swap their patches, so that content alone cannot find the key. `where` makes
            # copies: the original swaps overlapping views in place, which corrupts them.
            swap = ((torch.arange(len(stack)) < len(stack) // 2) != bool(scale))[:, None, None, None]
            queries.append(torch.where(swap, second, first))
            keys.append(torch.where(swap, first, second))
        return {"views": [torch.cat(queries), torch.cat(keys)]}

    def finish(self, batch: Batch) -> list[Tensor]:
        return [x.flatten(0, 1) for x in batch["views"]]
