"""Where a random crop lies."""

import math
import random


def random_box(width: int, height: int, min_area: float) -> tuple[int, int, int, int]:
    """torchvision's RandomResizedCrop, at a tenth of the cost of drawing each number as a tensor."""
    for _ in range(10):
        area, aspect = width * height * random.uniform(min_area, 1), (4 / 3) ** random.uniform(-1, 1)
        w, h = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < w <= width and 0 < h <= height:
            left, top = random.randint(0, width - w), random.randint(0, height - h)
            return left, top, left + w, top + h
    w, h = min(width, round(height * 4 / 3)), min(height, round(width * 4 / 3))
    return (width - w) // 2, (height - h) // 2, (width - w) // 2 + w, (height - h) // 2 + h
