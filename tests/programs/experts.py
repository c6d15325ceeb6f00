"""train_moe.py, with each rank's gradients and weights after each step left in the run's folder.

ONLY_EXPERT routes every token to that expert. OVERFLOW is the step at which the last rank's experts get an infinite
gradient, under a loss scaler. SHARD shards the model over a CPU mesh.
"""

import os

import torch
from sharding import shard_on_a_cpu_mesh

import train_moe
from common.run import Run

finish_gradients, make_accelerator, route = train_moe.finish_gradients, train_moe.make_accelerator, train_moe.MoE.route
advance, seen = Run.advance, {"gradients": [], "weights": []}


def with_a_scaler(cfg, **options):
    accelerator = make_accelerator(cfg, **options)
    accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    return accelerator


def one_sided_route(moe, tokens):
    moe.bias[int(os.environ["ONLY_EXPERT"])] = 2
    return route(moe, tokens)


def noted_gradients(cfg, accelerator, model, placement):
    if os.environ.get("OVERFLOW") == str(len(seen["gradients"])) and accelerator.is_last_process:
        model.expert_parameters()[0].grad[0] = torch.inf
    norm = finish_gradients(cfg, accelerator, model, placement)
    seen["gradients"].append({name: p.grad.clone() for name, p in model.named_parameters()})
    return norm


def noted_advance(run, *deferred, **values):
    advance(run, *deferred, **values)
    model, state = run.accelerator.unwrap_model(run._saver.state["model"]), run._saver.state["optimizer"].state
    seen["weights"].append({name: p.detach().clone() for name, p in model.named_parameters()})
    held = [x for p in model.expert_parameters() for x in (p, *state.get(p, {}).values())]
    seen["expert_bytes"] = sum(x.untyped_storage().nbytes() for x in held)
    seen["scale"] = run.accelerator.scaler and run.accelerator.scaler.get_scale()
    torch.save(seen, run.dir / f"seen-{run.accelerator.process_index}.pt")


if "SHARD" in os.environ:
    shard_on_a_cpu_mesh()
else:
    train_moe.finish_gradients, Run.advance = noted_gradients, noted_advance
if "ONLY_EXPERT" in os.environ:
    train_moe.MoE.route = one_sided_route
if "OVERFLOW" in os.environ:
    train_moe.make_accelerator = with_a_scaler
train_moe.main()
