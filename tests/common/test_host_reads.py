"""Between logged steps, the host must not wait for the device. On a CPU, "the device" is all that derives from the
model's state or from a batch's device part."""

import traceback
from pathlib import Path

import pytest
import torch
from helpers import ROOT, TINY_CNN
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from common.run import Run

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.is_nonzero, aten.equal, aten.nonzero, aten.bincount, aten.masked_select}
READS |= {aten._unique2, aten.unique_consecutive}


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.held, self.reads = {}, []  # storages are held, so that no address is used twice

    def mark(self, nest):
        for x in tree_leaves(nest):
            if isinstance(x, torch.Tensor) and x.numel():
                self.held[x.untyped_storage().data_ptr()] = x.untyped_storage()

    def on_device(self, nest):
        return any(
            isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() in self.held for x in tree_leaves(nest)
        )

    def note(self):
        frames = [frame for frame in traceback.extract_stack() if frame.filename.startswith(str(ROOT))]
        ours = [frame for frame in frames if not {"tests", ".venv"} & set(Path(frame.filename).relative_to(ROOT).parts)]
        if "one_hot(" not in ours[-1].line:  # which checks its range only on a CPU
            self.reads.append(ours[-1].name)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if self.on_device((args, kwargs)):
            self.mark(result)
            indexing = func.overloadpacket in (aten.index, aten.index_put_, aten.index_put)
            masks = [x for x in args[1] if x is not None and x.dtype == torch.bool] if indexing else []
            if func.overloadpacket in READS or self.on_device(masks):
                self.note()
        return result


class Copies(TorchFunctionMode):
    """On a CPU these never reach the dispatcher."""

    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.tolist, torch.Tensor.cpu) and self.watch.on_device(args):
            self.watch.note()
            if func is torch.Tensor.cpu:
                return torch.tensor(args[0].tolist(), dtype=args[0].dtype)  # from here on it is the host's
        return func(*args, **(kwargs or {}))


def reads_in_step_2(recipe, out, monkeypatch, *flags):
    watch, steps = Watch(), Run.steps

    def watched(run):
        for batches in steps(run):
            if run.step != 2:
                yield batches
                continue
            watch.mark([thing.state_dict() for thing in run._saver.state.values()])
            watch.mark([{name: x for name, x in batch.items() if name != "host"} for batch in batches])
            with watch, Copies(watch):
                yield batches

    monkeypatch.setattr(Run, "steps", watched)
    recipe.run(out, "--log_every", 4, "--save_every", 0, "--stop_at", 4, *flags)
    assert len(watch.held) > 100
    return watch.reads


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("recipe", ["--clip_grad", 1, "--grad_accum", 2]),
        ("recipe", [*TINY_CNN, "--reuse", 3, "--standardize", "batch"]),
        ("contrast", ["--method", "mocov2"]),
        ("contrast", ["--method", "pirl", "--optimizer", "lars"]),
        ("contrast", ["--method", "mocov3", "--optimizer", "adamw"]),
        ("contrast", ["--method", "simclr"]),
        ("moe", ["--experts", 1]),
        ("av", ["--rounds", 1, "--optimizer", "sgd"]),
        ("asr", []),
        ("segment", ["--class_weights", 0.5]),
    ],
)
def test_a_step_reads_nothing(request, tmp_path, monkeypatch, name, flags):
    assert reads_in_step_2(request.getfixturevalue(name), tmp_path, monkeypatch, *flags) == []


def test_routing_reads_once_in_each_layer(moe, tmp_path, monkeypatch):
    assert reads_in_step_2(moe, tmp_path, monkeypatch, "--balance", "bias") == ["route"] * 2


def test_a_logged_step_does_read(recipe, tmp_path, monkeypatch):
    assert "_add_unread" in reads_in_step_2(recipe, tmp_path, monkeypatch, "--log_every", 3)
