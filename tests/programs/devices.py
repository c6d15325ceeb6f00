"""Several runs on pretended hardware: `devices.py cuda|mps|fsdp FOLDER {name: [script, flags]}`.

Rank 0 leaves in FOLDER/NAME.json what went wrong, what each layer computed in, and what each step did. Under fp16,
the loss scale of step 1 is far too large.
"""

import importlib
import json
import os
import pickle
import sys
import traceback
from pathlib import Path

import accelerate
import huggingface_hub
import torch
from pretending import pretend
from sharding import LAUNCHED, shard_on_a_cpu_mesh
from torch import nn
from torch.utils.data import DataLoader

import common.loader
from common.run import Run
from common.run.best import Best
from common.state import unwrap, weights

hardware, folder, jobs = sys.argv[1], Path(sys.argv[2]), json.loads(sys.argv[3])
steps, create, start_loading = Run.steps, accelerate.Accelerator.__init__, DataLoader.__iter__
huggingface_hub.constants.HF_HUB_OFFLINE = True  # it was imported before the variable was set
# On some CPUs, oneDNN leaves garbage in the half-precision gradient of a strided convolution over a map one pixel wide.
torch.backends.mkldnn.enabled = False


def with_a_cpu_scaler(accelerator, **options):
    create(accelerator, **options)
    if accelerator.mixed_precision == "fp16":
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=64)


def as_on_a_mac(loader):
    if loader.num_workers:
        pickle.dumps(loader.dataset)  # there, workers inherit nothing
    return start_loading(loader)


def watch(model):
    def note(name):
        def hook(layer, _inputs, output):
            phase = seen["training" if torch.is_grad_enabled() else "evaluation"]
            phase[name] = sorted({*phase.get(name, []), str(output.dtype).removeprefix("torch.")})

        return hook

    layers = [
        (name, each) for name, each in model.named_modules() if isinstance(each, nn.Linear | nn.Conv1d | nn.Conv2d)
    ]
    return [layer.register_forward_hook(note(name)) for name, layer in layers]


def watched_steps(run):
    model, scaler = run._saver.state["model"], run.accelerator.scaler
    parameters = dict(unwrap(model).named_parameters())
    seen["places"] = sorted({"shards" if hasattr(p, "device_mesh") else p.device.type for p in parameters.values()})
    hooks = watch(model)
    for batches in steps(run):
        if scaler and run.step in (1, 2):
            scaler._scale.fill_(2.0**60 if run.step == 1 else 64.0)
        before, scale = weights(model), scaler and scaler.get_scale()
        yield batches
        after = weights(model)
        seen["changed"].append(any(not after[name].equal(before[name]) for name in after if name in parameters))
        seen["scale"].append(scaler and scaler.get_scale() / scale)
    for hook in hooks:  # the export is checked in float32
        hook.remove()


Run.steps, accelerate.Accelerator.__init__ = watched_steps, with_a_cpu_scaler
Best._is_beaten_by = lambda best, step, score: step <= 2  # so that every run has to go back to earlier weights
if hardware == "mps":
    DataLoader.__iter__, common.loader._forking = as_on_a_mac, lambda: False
if hardware == "fsdp":
    shard_on_a_cpu_mesh()
else:
    accelerate.accelerator.is_bf16_available = lambda _: True
    pretend(hardware)
for name, (script, flags) in jobs.items():
    seen = {"error": None, "training": {}, "evaluation": {}, "changed": [], "scale": []}
    os.environ.update(LAUNCHED if hardware == "fsdp" else {})
    try:
        importlib.import_module(script).main(flags)
    except Exception:
        seen["error"] = traceback.format_exc()
        if hardware == "fsdp":  # the other rank may be waiting
            raise
    if os.environ.get("RANK", "0") == "0":
        (folder / f"{name}.json").write_text(json.dumps(seen))
