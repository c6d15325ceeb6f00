"""What `accelerate launch` was told, and does not pass on to the script."""

import os
import re
from contextlib import suppress

import psutil

from common.errors import UsageError

_ACCUMULATION = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"


def under_launcher() -> bool:
    """Whether `accelerate launch` or `torchrun` started this process."""
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ


def launcher() -> psutil.Process | None:
    """On Windows it is not the parent: a virtual environment's python.exe only starts the real one."""
    if under_launcher():
        with suppress(psutil.Error):
            own = psutil.Process().cmdline()[1:]
            return next((parent for parent in psutil.Process().parents() if parent.cmdline()[1:] != own), None)
    return None


def launchers_variable(name: str) -> str | None:
    """As the user set it. The launcher overwrites some variables for the script."""
    with suppress(psutil.Error):
        if process := launcher():
            return process.environ().get(name)
    return os.environ.get(name)


def user_chose_threads() -> bool:
    """Launchers set OMP_NUM_THREADS=1 unasked."""
    threads = os.environ.get("OMP_NUM_THREADS")
    if threads == "1" and "num_cpu_threads_per_process" not in " ".join(_launch_arguments()).replace("-", "_"):
        threads = launchers_variable("OMP_NUM_THREADS")
    return threads is not None


def accumulation_steps() -> int:
    """Accelerate's `gradient_accumulation_steps`: from its variable, the launcher's flag or its configuration."""
    steps = str(os.environ.get(_ACCUMULATION) or _launchers_accumulation() or 1)
    if not steps.isdecimal() or int(steps) < 1:
        raise UsageError(f"Accelerate's gradient_accumulation_steps is {steps!r}. Make it a whole number from 1 up.")
    return int(steps)


def _launchers_accumulation() -> object:
    """`accelerate launch` hands this setting on only under DeepSpeed, so its own command line has to be read."""
    words = _launch_arguments()
    if not words:
        return None
    from accelerate.commands.config.config_args import default_config_file, load_config_from_file
    from accelerate.commands.launch import launch_command_parser

    given, _ = launch_command_parser().parse_known_args(words)
    if given.gradient_accumulation_steps is not None:
        return str(given.gradient_accumulation_steps)
    file = given.config_file or (None if given.cpu else default_config_file)
    if not file or not os.path.isfile(file):
        return None
    section = getattr(load_config_from_file(file), "deepspeed_config", None) or {}  # its only place in that file
    return section.get("gradient_accumulation_steps")


def _launch_arguments() -> list[str]:
    """What follows `accelerate launch`, in any of its spellings, in the command that started this process."""
    if not under_launcher():
        return []
    with suppress(psutil.Error):
        for process in psutil.Process().parents():
            words = process.cmdline()
            for end in range(1, len(words)):
                if re.search(r"accelerate(\.exe)?( |-|\.commands\.)launch(\.exe)?$", " ".join(words[:end])):
                    return words[end:]
    return []
