"""Whether the devices and the network that a launch was given can be used."""

import os
import socket
import subprocess
import sys
from contextlib import suppress
from ipaddress import ip_address

import psutil
import torch

from ._launcher import launchers_variable
from ._memory import raise_if_out_of_memory
from .errors import UsageError, first_line
from .logs import say

_GRANTS = ("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
_NO_GRANT = ("", "-1", "NoDevFiles", "none", "void", "all")  # CUDA images say "all" on any machine
_ON_CPUS = "To train on CPUs, set ACCELERATE_USE_CPU=1."


def use_cpu(launched: int) -> bool:
    """Whether `launched` processes train on CPUs. They never do so in place of GPUs that the job was given."""
    wishes = os.environ.get("ACCELERATE_USE_CPU"), launchers_variable("ACCELERATE_USE_CPU")
    if any(str(wish).lower() in ("1", "true") for wish in wishes):
        return True
    if torch.accelerator.is_available():
        if launched > 1 and sys.platform in ("darwin", "win32"):
            raise UsageError(f"on this system PyTorch cannot join GPU processes. Use --num_processes 1. {_ON_CPUS}")
        return False
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        granted = {name: os.environ[name] for name in _GRANTS if os.environ.get(name, "") not in _NO_GRANT}
        if granted.get("SLURM_GPUS_ON_NODE") == "0":  # a count, where the others are lists
            del granted["SLURM_GPUS_ON_NODE"]
        for name, value in granted.items():
            raise UsageError(f"this job was given GPUs ({name}={value}), but PyTorch sees none. {_mismatch()}")
        if _driver():
            say(f"warning: PyTorch cannot use this machine's GPU, so this run uses the CPU. {_mismatch()}")
    return True


def try_out(device: torch.device) -> None:
    """A card that is too old for this build of PyTorch counts as available, and fails at its first kernel."""
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        raise_if_out_of_memory(error)
        raise UsageError(f"PyTorch cannot compute on {device}: {first_line(error)}. {_mismatch()}") from None


def _mismatch() -> str:
    build = f"built for CUDA {torch.version.cuda}" if torch.version.cuda else "built without CUDA"
    return (
        f"NVIDIA driver: {_driver() or 'none found'}. PyTorch: {torch.__version__}, {build}. "
        f"Install a build that suits the driver and the card, from pytorch.org. {_ON_CPUS}"
    )


def _driver() -> str:
    with suppress(OSError, subprocess.SubprocessError):
        query = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=20).stdout.partition("\n")[0]
    return ""


def choose_network() -> None:
    """Gloo tells other machines to connect to this host's name, which Debian and Ubuntu resolve to loopback."""
    first = os.environ.get("MASTER_ADDR", "localhost")
    alone = os.environ.get("WORLD_SIZE") == os.environ.get("LOCAL_WORLD_SIZE", os.environ.get("WORLD_SIZE"))
    if alone or first == "localhost" or first.startswith("127.") or "GLOO_SOCKET_IFNAME" in os.environ:
        return
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        if ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
            probe.connect((first, 1))  # this sends nothing, but looks up the route
            cards = {each.address: name for name, own in psutil.net_if_addrs().items() for each in own}
            outward = [address for address in cards if address.count(".") == 3 and not address.startswith("127.")]
            # The first machine's route to its own name is loopback again.
            routed = [address for address in outward if address == probe.getsockname()[0]]
            if routed or outward:
                os.environ["GLOO_SOCKET_IFNAME"] = cards[(routed or outward)[0]]
