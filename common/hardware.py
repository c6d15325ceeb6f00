"""Creating the Accelerator, with the checks and defaults that `accelerate launch` leaves out."""

import ctypes
import os
import platform
import socket
import subprocess
import sys
import warnings
from contextlib import suppress
from functools import cache, partial
from ipaddress import ip_address
from types import MethodType
from typing import Any

import psutil
import torch
from accelerate import Accelerator, DistributedType
from accelerate.tracking import get_available_trackers
from accelerate.utils import convert_outputs_to_fp32
from torch import Tensor, nn

from common.config import RunConfig
from common.errors import UsageError, explained, first_line, raise_if_out_of_memory
from common.launcher import accumulation_steps, launchers_variable, user_chose_threads
from common.logs import say
from common.ranks import wait_for_all

_GRANTS = ("SLURM_GPUS_ON_NODE", "SLURM_STEP_GPUS", "SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES")
_NO_GRANT = ("", "-1", "NoDevFiles", "none", "void", "all")  # CUDA images say "all" on any machine
_ON_CPUS = "To train on CPUs, set ACCELERATE_USE_CPU=1."
_made_deterministic = False  # by an earlier run of this program


def make_accelerator(cfg: RunConfig, accumulate: bool = False) -> Accelerator:
    """With `accumulate`, `accelerator.accumulate` counts --grad_accum passes, and `backward` divides by that."""
    installed = sorted(str(tracker) for tracker in get_available_trackers())
    for name in cfg.log_with:
        if name not in installed:  # Accelerate would only warn, and log nothing
            raise UsageError(f"--log_with {name}: no such tracker is installed. Install it, or use one of {installed}.")
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    cpu = use_cpu(launched)  # unless it is told so, Accelerate makes each launched process its own "rank 0 of 1"
    _choose_network()
    # It would leave teachers and exports without weights on all ranks but the first.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    with explained("cannot use this hardware", "Choose other settings in `accelerate config`."):
        accelerator = _ShardingAccelerator(cpu=cpu, log_with=list(cfg.log_with) or None, project_dir=cfg.output_dir)
    accelerator.pins_buckets = launched > 2 and (cpu or cfg.deterministic)
    try_out(accelerator.device)
    accelerator.gradient_accumulation_steps = cfg.grad_accum if accumulate else 1
    accelerator.sync_gradients = True  # Accelerators share this, and an earlier run may have failed in mid-update
    _announce_accumulation(cfg)
    _check_layout(cfg, accelerator, launched)
    if accelerator.device.type == "cpu" and not user_chose_threads():
        torch.set_num_threads(cores_per_rank(physical=True))
    if accelerator.device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, which convolutions use by default
    if accelerator.device.type == "cpu":
        keep_freed_memory(not cfg.gradient_checkpointing)
        mend_cpu_autocast()
    _set_deterministic(cfg.deterministic)
    return accelerator


def loader_workers(cfg: RunConfig, accelerator: Accelerator) -> int:
    """--workers, or its default. A GPU needs feeding. On a CPU, workers compete with the model for the same cores."""
    if cfg.workers is not None:
        return cfg.workers
    cores = cores_per_rank(physical=False)
    return min(4, cores // 4) if accelerator.device.type == "cpu" else min(12, cores - 1)


def describe(accelerator: Accelerator) -> str:
    count, device = accelerator.num_processes, accelerator.device
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if device.type == "cpu":
        where += f" ({torch.get_num_threads()} threads each)"
    precision = accelerator.mixed_precision if accelerator.native_amp else "fp32"
    sharded = ", FSDP2" if accelerator.is_fsdp2 else ""
    return f"{count} process{'es' if count > 1 else ''} on {where}, {precision}{sharded}"


def _check_layout(cfg: RunConfig, accelerator: Accelerator, launched: int) -> None:
    if accelerator.num_processes != launched:
        raise UsageError(
            f"{launched} processes were launched, but Accelerate joined {accelerator.num_processes}. "
            "Run `accelerate config`, or set ACCELERATE_USE_CPU=1 to train on CPUs."
        )
    kind = accelerator.distributed_type
    if kind != DistributedType.NO and not kind.name.startswith("MULTI_") and not accelerator.is_fsdp2:
        name = "FSDP version 1" if kind == DistributedType.FSDP else kind.name
        raise UsageError(f"{name} is not supported. Choose DDP or FSDP version 2 in `accelerate config`.")
    if accelerator.is_fsdp2 and os.environ.get("FSDP_AUTO_WRAP_POLICY") == "SIZE_BASED_WRAP":
        raise UsageError(
            "FSDP's SIZE_BASED_WRAP is not supported. Choose TRANSFORMER_BASED_WRAP in `accelerate config`."
        )
    if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true" and not accelerator.is_fsdp2:
        say("warning: Accelerate does not shard on this hardware, so this run does not use FSDP")
    if accelerator.mixed_precision != "no" and not accelerator.native_amp:
        say(f"warning: Accelerate has no {accelerator.mixed_precision} on this hardware, so this run uses fp32")
    if cfg.batch_size < launched * cfg.grad_accum and cfg.action not in ("score", "predict"):
        raise UsageError(
            f"--batch_size {cfg.batch_size} cannot be split over {launched} processes and "
            f"--grad_accum {cfg.grad_accum}. Raise it to at least {launched * cfg.grad_accum}."
        )


def _announce_accumulation(cfg: RunConfig) -> None:
    steps = accumulation_steps()
    if steps == 1 or cfg.action in ("score", "predict"):
        return
    if steps == cfg.grad_accum:
        say(
            f"note: Accelerate's gradient_accumulation_steps gives --grad_accum {steps}. "
            f"It splits --batch_size {cfg.batch_size} into parts, and does not enlarge it"
        )
    else:
        say(f"note: Accelerate's gradient_accumulation_steps is {steps}, but --grad_accum {cfg.grad_accum} applies")


def _set_deterministic(wanted: bool) -> None:
    global _made_deterministic
    if wanted:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if wanted or _made_deterministic:
        torch.use_deterministic_algorithms(wanted)
    _made_deterministic = wanted


class _ShardingAccelerator(Accelerator):
    """Makes FSDP2 treat a model as DDP does. Accelerate's own preparation is made for language models."""

    pins_buckets = False

    def prepare_model(self, *args: Any, **options: Any) -> Any:
        """DDP regroups its gradients once in each launch, after the first step. From three processes on, that changes
        the order of a sum, and so the last bits of a resumed run. So it is made to regroup them now.
        """
        model = super().prepare_model(*args, **options)
        if self.pins_buckets and (reducer := getattr(model, "reducer", None)):
            reducer._push_all_rebuilt_params()
            reducer._rebuild_buckets()
        return model

    def prepare(self, *things: Any, **options: Any) -> Any:
        wait_for_all()  # one machine may have read its data for longer than NCCL would wait
        model = next((thing for thing in things if isinstance(thing, nn.Module)), None)
        if model is None or not self.is_fsdp2:
            return super().prepare(*things, **options)
        from torch.distributed.fsdp import MixedPrecisionPolicy

        # Autocast sets the precision. Casting whole parameters instead breaks batch norm.
        self.state.fsdp_plugin.mixed_precision_policy = MixedPrecisionPolicy()
        if self.native_amp and "forward" not in vars(model):  # in the form that `unwrap_model` can undo
            casting = convert_outputs_to_fp32(self.autocast()(type(model).forward))
            vars(model).update(_original_forward=model.forward, forward=MethodType(casting, model))
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPSwin")  # timm changes no block's output in place
        # Accelerate would shard the token embeddings and the final "Norm" apart from the rest. A CTC model raises when
        # asked for the first, and it mistakes our `Normalize` for the second. So it is shown neither.
        hidden: dict[str, Any] = dict.fromkeys(["get_input_embeddings", "get_output_embeddings"], lambda: None)
        hidden["base_model_prefix"] = "no such part"
        before = {name: vars(model)[name] for name in hidden if name in vars(model)}
        vars(model).update(hidden)
        try:
            return super().prepare(*things, **options)
        finally:
            for name in hidden:
                del vars(model)[name]
            vars(model).update(before)


@cache
def mend_cpu_autocast() -> torch.library.Library:
    """Keep in float32 those convolutions that PyTorch 2.14 gets wrong in bf16 on a CPU, whichever model has them.

    Their outputs or gradients are garbage, without an error. The mend lasts as long as the returned library.
    """
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        for operator in (torch.ops.aten.conv1d, torch.ops.aten.conv2d, torch.ops.aten.conv3d):
            for overload in (operator.default, operator.padding):
                library.impl(overload, partial(_convolve, overload), "AutocastCPU")
    return library


def _convolve(operator: Any, x: Tensor, weight: Tensor, bias: Tensor | None = None, *options: Any) -> Tensor:
    """Those are the 3D ones, and strided ones whose output may be one cell wide. `options` may end early."""
    kernel = weight.shape[2:]
    stride = max(options[0]) if options else 1
    dilation = max(options[2]) if len(options) > 2 else 1
    narrow = stride > 1 and min(x.shape[-len(kernel) :]) < max(kernel) * dilation + stride
    exact = torch.float64 if x.dtype == torch.float64 else torch.float32
    result = exact if len(kernel) == 3 or exact == torch.float64 else torch.get_autocast_dtype("cpu")
    dtype = exact if narrow else result
    with torch.autocast("cpu", enabled=False):
        return operator(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype), *options).to(result)


# Whether the devices and the network that a launch was given can be used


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
        if granted:
            name, value = next(iter(granted.items()))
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


def _choose_network() -> None:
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


# This machine's cores and memory


def cores_per_rank(physical: bool) -> int:
    from joblib import cpu_count  # unlike os.cpu_count, it heeds affinity masks and container quotas

    return max(1, cpu_count(only_physical_cores=physical) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def keep_freed_memory(keep: bool = True) -> None:
    """Otherwise every step faults its activations in anew. But recomputed blocks leave gaps that glibc cannot reuse."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_threshold, mmap_max = -1, -3, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0 if keep else 65536)
        ctypes.CDLL(None).mallopt(mmap_threshold, 1 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def return_freed_memory() -> None:
    """Before saving or exporting, whose large blocks would come on top of all that training has kept."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
