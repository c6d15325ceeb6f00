"""Errors that are no bugs, although PyTorch reports them like one."""

import re

from .._memory import out_of_memory
from ..config import RunConfig
from ..data._workers import lost_worker, no_shared_memory
from ..errors import RunError, UsageError, first_line
from ._position import trains


def explained(error: BaseException | None, cfg: RunConfig) -> Exception | None:
    """A clearer error in its place, if there is one."""
    if error and out_of_memory(error):
        error.add_note(_saving_memory(cfg, str(error)))  # it keeps its type, which a program may catch to try again
        return None
    text = str(error) if isinstance(error, RuntimeError) else ""
    if re.match(r"DataLoader worker \(pid.*Bus error", text):
        return no_shared_memory()
    if re.match(r"DataLoader worker \(pid.*(is killed|exited unexpectedly)", text):
        return lost_worker()
    if re.search(r"gloo.*(Connection (closed|reset) by peer|Broken pipe)", text):
        return RunError(
            "another process of this run has died; its own output may say why. The same command resumes the run."
        )
    if error and re.search(r"InvalidCxxCompiler|Compiler: \S+ is not found|working triton|too old .* triton", text):
        return UsageError(f"this machine cannot compile: {first_line(error).rstrip('.')}. Drop --compile.")
    return None


def _saving_memory(cfg: RunConfig, text: str) -> str:
    if "in DataLoader worker" in text:
        return "Lower --workers, or give the job more memory."
    size = "--batch_seconds" if hasattr(cfg, "batch_seconds") else "--batch_size"
    if not trains(cfg):
        return f"Lower {size}."
    return (
        f"Raise --grad_accum from {cfg.grad_accum}, which splits each batch, or add --gradient_checkpointing: "
        f"both can resume this run. Otherwise lower {size} in a new --output_dir."
    )
