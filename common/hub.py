"""Checking model names before anything is downloaded."""

import re

from ._hub import model_config
from .logs import say


def check_model_names(*names: str) -> None:
    """Fail on a mistyped name now, rather than after the models before it have been downloaded."""
    for name in names:
        model_config(name)


def note_random_start(name: str) -> None:
    """For a model that starts from scratch. A Hub id, a folder or timm's name.tag looks as if it would not."""
    if re.search(r"[./\\]", name):
        say(f"note: {name} starts from random weights. Add --pretrained to start from its own")
