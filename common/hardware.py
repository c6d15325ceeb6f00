"""Creating the Accelerator, with the checks and defaults that `accelerate launch` leaves out."""

import ctypes
import os
import platform
from contextlib import suppress

import psutil
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType
from accelerate.tracking import get_available_trackers

from .config import RunConfig
from .errors import UsageError
from .logs import say


def make_accelerator(cfg: RunConfig) -> Accelerator:
    installed = sorted(str(tracker) for tracker in get_available_trackers())
    for name in cfg.log_with:
        if name not in installed:  # Accelerate would only warn, and log nothing
            raise UsageError(f"--log_with {name}: no such tracker is installed. Install it, or use one of {installed}.")
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    # Unless it is told that they are on CPUs, Accelerate makes each launched process its own "rank 0 of 1".
    cpu = os.environ.get("ACCELERATE_USE_CPU", "").lower() in ("1", "true") or not torch.accelerator.is_available()
    # DDP regroups its gradient buckets after the first step of each launch. From three processes on, that
    # changes the order of a sum, and so the last bits of a resumed run. This option pins the buckets.
    pin_buckets = launched > 2 and (cpu or cfg.deterministic)
    accelerator = Accelerator(
        cpu=cpu,
        log_with=list(cfg.log_with) or None,
        project_dir=cfg.output_dir,
        kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=pin_buckets)],
    )
    accelerator.gradient_accumulation_steps = 1  # scripts weight their own micro-batches
    _check_layout(cfg, accelerator, launched)
    if accelerator.is_fsdp2:
        from torch.distributed.fsdp import MixedPrecisionPolicy

        # Autocast sets the precision, as it does without FSDP. Casting whole parameters breaks batch norm.
        accelerator.state.fsdp_plugin.mixed_precision_policy = MixedPrecisionPolicy()
    if accelerator.device.type == "cpu" and not _user_chose_threads():
        torch.set_num_threads(_cores_per_rank(physical=True))
    if accelerator.device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32, which convolutions use by default
    if accelerator.device.type == "cpu":
        _keep_freed_memory()
    if cfg.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    return accelerator


def default_workers(accelerator: Accelerator) -> int:
    """A GPU needs feeding. On a CPU, workers compete with the model for the same cores."""
    cores = _cores_per_rank(physical=False)
    return min(4, cores // 4) if accelerator.device.type == "cpu" else min(12, cores - 1)


def _feeding_advice(workers: int) -> str:
    cores = _cores_per_rank(physical=False)
    if workers < cores - 1:
        return (
            f"Raise --workers from {workers} towards {cores - 1}. If that does not help, copy the data to a local disk."
        )
    return "Give each process more cores and --workers, store smaller files, or copy the data to a local disk."


def describe(accelerator: Accelerator) -> str:
    count, device = accelerator.num_processes, accelerator.device
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    if device.type == "cpu":
        where += f" ({torch.get_num_threads()} threads each)"
    precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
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
    if cfg.batch_size < launched * cfg.grad_accum and not (cfg.eval_only or cfg.predict):
        raise UsageError(
            f"--batch_size {cfg.batch_size} cannot be split over {launched} processes and "
            f"--grad_accum {cfg.grad_accum}. Raise it to at least {launched * cfg.grad_accum}."
        )


def _keep_freed_memory() -> None:
    """glibc returns large blocks to the system at once, so every step would fault its activations in anew."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)


def _return_freed_memory() -> None:
    """Before saving or exporting, whose large blocks would come on top of all that training has kept."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def _cores_per_rank(physical: bool) -> int:
    from joblib import cpu_count  # unlike os.cpu_count, it heeds affinity masks and container quotas

    return max(1, cpu_count(only_physical_cores=physical) // int(os.environ.get("LOCAL_WORLD_SIZE", "1")))


def _user_chose_threads() -> bool:
    """Launchers set OMP_NUM_THREADS=1 unasked. Only the launcher's own environment shows who set it."""
    threads = os.environ.get("OMP_NUM_THREADS")
    if threads == "1" and under_launcher():
        with suppress(psutil.Error):
            launcher = psutil.Process(os.getppid())
            flags = " ".join(launcher.cmdline()).replace("-", "_")
            return "OMP_NUM_THREADS" in launcher.environ() or "num_cpu_threads_per_process" in flags
    return threads is not None


def under_launcher() -> bool:
    """Whether `accelerate launch` or `torchrun` started this process."""
    return "ACCELERATE_DYNAMO_BACKEND" in os.environ or "TORCHELASTIC_RUN_ID" in os.environ
