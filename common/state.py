"""Live objects to named CPU tensors and back.

A name never depends on the process count, on wrappers or on torch.compile, and a sharded tensor is
stored whole. So any layout can load what any other saved. Ranks may hold different tensors, such as
experts, as long as one name means one tensor everywhere.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from .errors import UsageError
from .ranks import _rank, gather_objects

# An entry's tensors, and its other values as JSON.
_Entry = tuple[dict[str, Tensor], dict[str, Any]]


def weights(module: nn.Module) -> dict[str, Tensor]:
    """A CPU copy of the state dict under plain names. Call it on all ranks: it gathers shards."""
    return {_plain(name): _whole(tensor) for name, tensor in _unwrap(module).state_dict().items()}


def load_weights(module: nn.Module, tensors: Mapping[str, Tensor]) -> None:
    """The reverse of `weights`. Every name and shape must match."""
    module = _unwrap(module)
    live = module.state_dict()
    shapes = _shapes(live)
    for name in sorted(shapes.keys() | tensors.keys()):
        here, stored = shapes.get(name), tensors[name].shape if name in tensors else None
        if here != stored:
            was, now = ("absent" if shape is None else list(shape) for shape in (stored, here))
            raise UsageError(
                f"the stored weights do not fit this model: {name} is {was} there and {now} here. "
                "Use the model settings that they were trained with."
            )
    module.load_state_dict({name: _like(tensor, tensors[_plain(name)]) for name, tensor in live.items()})


def fits(module: nn.Module, tensors: Mapping[str, Tensor]) -> bool:
    """Whether `load_weights` would take them."""
    return _shapes(_unwrap(module).state_dict()) == _shapes(tensors)


def subset(tensors: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """The weights of the submodule `prefix`, under its own names."""
    return {name.removeprefix(f"{prefix}."): x for name, x in tensors.items() if name.startswith(f"{prefix}.")}


def unsharded(tensor: Tensor) -> Tensor:
    """The whole of a tensor that FSDP may have spread over the ranks. Call it on all of them."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def _shapes(tensors: Mapping[str, Tensor]) -> dict[str, torch.Size]:
    return {_plain(name): tensor.shape for name, tensor in tensors.items()}


def _live_state(thing: Any, names: Mapping[Tensor, str]) -> Mapping[str, Any]:
    if isinstance(thing, nn.Module):
        return {_plain(name): tensor for name, tensor in _unwrap(thing).state_dict().items()}
    if isinstance(thing, Optimizer):
        # Parameter groups are left out: the settings and the step decide them.
        known = [p for group in thing.param_groups for p in group["params"] if p in thing.state]
        return {f"{names[p]}/{slot}": value for p in known for slot, value in thing.state[p].items()}
    return thing.state_dict()


def _own_share(objects: Mapping[str, Any]) -> dict[str, _Entry]:
    """A CPU copy of what this rank has to save: all that no lower rank holds."""
    names = _parameter_names(objects)
    states = {key: _live_state(thing, names) for key, thing in objects.items()}
    lower = gather_objects({key: set(state) for key, state in states.items()})[: _rank()]
    share: dict[str, _Entry] = {}
    for key, state in states.items():
        taken = set().union(*(held[key] for held in lower))
        tensors, values = {}, {}
        for name, value in state.items():
            value = unsharded(value)  # every rank has to take part, whoever saves it
            if name not in taken and isinstance(value, Tensor):
                tensors[name] = _whole(value)
            elif name not in taken:
                values[name] = value
        if tensors or values or not lower:
            share[key] = tensors, values
    return share


def _apply(objects: Mapping[str, Any], key: str, entry: _Entry) -> None:
    thing, (tensors, values) = objects[key], entry
    if isinstance(thing, nn.Module):
        elsewhere = _elsewhere(set(map(_plain, _unwrap(thing).state_dict())))
        load_weights(thing, {name: x for name, x in tensors.items() if name not in elsewhere})
    elif isinstance(thing, Optimizer):
        names = _parameter_names(objects)
        elsewhere = _elsewhere(set(names.values()))
        stored = {name: x for name, x in (tensors | values).items() if name.rsplit("/", 1)[0] not in elsewhere}
        _load_optimizer(thing, stored, names)
    else:
        thing.load_state_dict(tensors | values)


def _elsewhere(names: set[str]) -> set[str]:
    """The names that only other ranks hold."""
    return set().union(*gather_objects(names)) - names


def _load_optimizer(optimizer: Optimizer, stored: Mapping[str, Any], names: Mapping[Tensor, str]) -> None:
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    position = {names[p]: i for i, p in enumerate(parameters)}
    state: dict[int, dict[str, Any]] = {}
    for key, value in stored.items():
        name, slot = key.rsplit("/", 1)
        parameter = parameters[position[name]]
        if isinstance(value, Tensor):
            per_element = slot != "step" and value.shape == parameter.shape
            value = _like(parameter, value) if per_element else value.clone()
        state.setdefault(position[name], {})[slot] = value
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def _parameter_names(objects: Mapping[str, Any]) -> dict[Tensor, str]:
    modules = {key: _unwrap(thing) for key, thing in objects.items() if isinstance(thing, nn.Module)}
    return {p: f"{key}.{_plain(name)}" for key, module in modules.items() for name, p in module.named_parameters()}


def _unwrap(module: nn.Module) -> nn.Module:
    module = getattr(module, "_orig_mod", module)
    if isinstance(module, DistributedDataParallel):
        module = _unwrap(module.module)
    # After a forward pass without a backward pass, FSDP's root still holds its gathered parameters.
    for part in module.modules():
        if callable(reshard := getattr(part, "reshard", None)):
            reshard()
    return module


def _plain(name: str) -> str:
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


def _whole(tensor: Tensor) -> Tensor:
    return unsharded(tensor).detach().to("cpu", copy=True, memory_format=torch.contiguous_format)


def _like(live: Any, stored: Tensor) -> Tensor:
    """`stored` with the device, shards and strides of `live`. Fused optimizers rely on equal strides."""
    if hasattr(live, "device_mesh"):
        from torch.distributed.tensor import distribute_tensor

        return distribute_tensor(stored.to(live.device), live.device_mesh, live.placements, src_data_rank=None)
    return torch.empty_like(live).copy_(stored)
