"""Pictures with masks for the demo, which needs no download."""

import io
import random

import numpy as np
from PIL import Image, ImageDraw

from ...data._stores import Memory
from ...data.samples import Sample


def shapes() -> list[Sample]:
    """A disc (1), a square (2) and a triangle (3), in any colours, on a blotchy background (0)."""
    rng, contents = random.Random(0), []
    for number in range(300):
        blotches = np.random.RandomState(number).randint(0, 110, (4, 5, 3), dtype=np.uint8)
        image, mask = Image.fromarray(blotches).resize((80, 64)), Image.new("L", (80, 64))
        for kind in rng.sample([1, 2, 3], 3):
            circle = rng.randint(12, 68), rng.randint(12, 52), rng.randint(10, 17)
            turn, colour = rng.uniform(0, 360), tuple(rng.randint(110, 255) for _ in range(3))
            corners = {1: 32, 2: 4, 3: 3}[kind]
            ImageDraw.Draw(image).regular_polygon(circle, corners, turn, colour)
            ImageDraw.Draw(mask).regular_polygon(circle, corners, turn, kind)
        for canvas in (image, mask):
            buffer = io.BytesIO()
            canvas.save(buffer, "PNG")
            contents.append(buffer.getvalue())
    store = Memory("shapes", contents)
    files = [Sample(f"{key}.png", store, size=len(content), _key=key) for key, content in enumerate(contents)]
    for picture, its_mask in zip(files[::2], files[1::2], strict=True):
        picture.mask = its_mask
    return files[::2]
