"""Creating the Accelerator, with the checks and defaults that `accelerate launch` leaves out."""

import os

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, DistributedType
from accelerate.tracking import get_available_trackers

from . import _sharding
from ._devices import choose_network, try_out, use_cpu
from ._host import cores_per_rank, keep_freed_memory
from ._hub import explained
from ._launcher import accumulation_steps, under_launcher, user_chose_threads
from .config import RunConfig
from .errors import UsageError
from .logs import say

__all__ = ["default_workers", "describe", "make_accelerator", "under_launcher"]

_made_deterministic = False  # by an earlier run of this program


def make_accelerator(cfg: RunConfig, accumulate: bool = False) -> Accelerator:
    """With `accumulate`, `accelerator.accumulate` counts --grad_accum passes, and `backward` divides by that."""
    installed = sorted(str(tracker) for tracker in get_available_trackers())
    for name in cfg.log_with:
        if name not in installed:  # Accelerate would only warn, and log nothing
            raise UsageError(f"--log_with {name}: no such tracker is installed. Install it, or use one of {installed}.")
    launched = int(os.environ.get("WORLD_SIZE", "1"))
    cpu = use_cpu(launched)  # unless it is told so, Accelerate makes each launched process its own "rank 0 of 1"
    choose_network()
    # It would leave teachers and exports without weights on all ranks but the first.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"
    # DDP regroups its gradient buckets after the first step of each launch. From three processes on, that
    # changes the order of a sum, and so the last bits of a resumed run. This option pins the buckets.
    pin_buckets = launched > 2 and (cpu or cfg.deterministic)
    with explained("cannot use this hardware", "Choose other settings in `accelerate config`."):
        accelerator = _sharding.Accelerator(
            cpu=cpu,
            log_with=list(cfg.log_with) or None,
            project_dir=cfg.output_dir,
            kwargs_handlers=[DistributedDataParallelKwargs(find_unused_parameters=pin_buckets)],
        )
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
    _set_deterministic(cfg.deterministic)
    return accelerator


def default_workers(accelerator: Accelerator) -> int:
    """A GPU needs feeding. On a CPU, workers compete with the model for the same cores."""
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
    if cfg.batch_size < launched * cfg.grad_accum and not (cfg.eval_only or cfg.predict):
        raise UsageError(
            f"--batch_size {cfg.batch_size} cannot be split over {launched} processes and "
            f"--grad_accum {cfg.grad_accum}. Raise it to at least {launched * cfg.grad_accum}."
        )


def _announce_accumulation(cfg: RunConfig) -> None:
    steps = accumulation_steps()
    if steps == 1 or cfg.eval_only or cfg.predict:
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
