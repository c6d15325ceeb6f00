"""Checking model names before anything is downloaded."""

from ._hub import model_config


def check_model_names(*names: str) -> None:
    """Fail on a mistyped name now, rather than after the models before it have been downloaded."""
    for name in names:
        model_config(name)
