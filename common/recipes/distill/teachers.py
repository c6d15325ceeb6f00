"""The teachers of a run."""

import itertools
import re
from pathlib import Path
from typing import Any

from torch import nn

from ...logs import say
from ...run import Run
from ...run.parameters import millions
from ...run.speed import use_channels_last, use_low_precision
from ...vision.teachers import Teacher, load_teacher


def load_teachers(cfg: Any, run: Run) -> dict[str, Teacher]:
    """--teachers at --teacher_sizes. By short name, in name order, which also settles ties in teacher dropping."""
    teachers: dict[str, Teacher] = {}
    for source, size in zip(cfg.teachers, itertools.cycle(cfg.teacher_sizes or [cfg.image_size])):
        name = re.sub(r"[^\w-]", "_", Path(source).name)
        while name in teachers or hasattr(nn.ModuleDict(), name):  # it will be a key of one
            name += "_"
        # A run keeps the size that it began with, even if a later release can come closer to the one asked for.
        size = run.saved_inputs.get(f"the teacher {name}", {}).get("px", size)
        teacher = teachers[name] = load_teacher(source, size)
        run.expect(f"the teacher {name}", {"px": teacher.size, "weights": teacher.response})
        grid = f"{teacher.grid}x{teacher.grid}x{teacher.widths[1]}"
        say(f"teacher {name}: {millions(teacher)} parameters, {teacher.size} px to {grid}")
        use_low_precision(teacher, run.accelerator)
        use_channels_last(teacher.to(run.accelerator.device), run.accelerator)
    return dict(sorted(teachers.items()))
