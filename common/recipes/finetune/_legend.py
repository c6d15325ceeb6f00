"""What the values in masks mean."""

from dataclasses import dataclass

import numpy as np

from ...data.samples import Sample
from ...errors import Unreadable
from ._mask_files import Coding, codes, open_mask

IGNORED = -1


@dataclass(frozen=True)
class Legend:
    names: list[str]
    coding: Coding
    values: list[int]  # in the masks, for each class
    ignored: list[int]
    palette: list[int]  # 0xRRGGBB for each class number, if the masks have colours

    @property
    def numbers(self) -> list[int]:
        """What a predicted mask holds for each class: the masks' own number or, for colours, the class's position."""
        return list(range(len(self.names))) if self.coding == "colour" else self.values

    def spell(self, value: int) -> str:
        return f"#{value:06x}" if self.coding == "colour" else str(value)

    def read(self, mask: Sample) -> np.ndarray:
        """Each pixel's position in `names`, or IGNORED."""
        found = codes(open_mask(mask), self.coding, mask.file)
        known = np.array([*self.values, *self.ignored])
        order = known.argsort()
        position = order[np.searchsorted(known[order], found).clip(max=len(known) - 1)]
        if (outside := known[position] != found).any():
            value = self.spell(int(found[outside][0]))
            raise Unreadable(mask.file, f"the value {value} is not one of the classes (--classes, --ignore)")
        return np.where(position < len(self.values), position, IGNORED).astype(np.int32)
