"""Live objects to checkpoint entries, and back.

Ranks may hold different tensors, such as experts, as long as one name means one tensor everywhere.
"""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from .._checkpoints import Entry
from .._processes import rank
from .._tensors import like, plain_name, unsharded, unwrap, whole_copy
from ..ranks import gather_objects
from ..state import load_weights


def own_share(objects: Mapping[str, Any]) -> dict[str, Entry]:
    """A CPU copy of what this rank has to save: all that no lower rank holds, and a fair part of what is sharded."""
    names = _parameter_names(objects)
    states = {key: _live_state(thing, names) for key, thing in objects.items()}
    held = gather_objects({key: set(state) for key, state in states.items()})
    loads = [0] * len(held)  # the elements of sharded tensors that each rank saves
    share: dict[str, Entry] = {}
    for key, state in states.items():
        taken = set().union(*(lower[key] for lower in held[: rank()]))
        tensors, values = {}, {}
        for name, value in state.items():
            mine = name not in taken
            if hasattr(value, "full_tensor"):
                owner = loads.index(min(loads))
                loads[owner] += value.numel()
                value, mine = unsharded(value), owner == rank()  # every rank has to take part, whoever saves it
            if mine and isinstance(value, Tensor):
                tensors[name] = whole_copy(value)
            elif mine:
                values[name] = deepcopy(value)
        if tensors or values or rank() == 0:
            share[key] = Entry(tensors, values)
    return share


def load_entry(objects: Mapping[str, Any], key: str, entry: Entry) -> None:
    thing, (tensors, values) = objects[key], entry
    if isinstance(thing, nn.Module):
        elsewhere = _elsewhere(set(map(plain_name, unwrap(thing).state_dict())))
        load_weights(thing, {name: x for name, x in tensors.items() if name not in elsewhere})
    elif isinstance(thing, Optimizer):
        names = _parameter_names(objects)
        elsewhere = _elsewhere(set(names.values()))
        stored = {name: x for name, x in (tensors | values).items() if name.rsplit("/", 1)[0] not in elsewhere}
        _load_optimizer(thing, stored, names)
    else:
        thing.load_state_dict(tensors | values)


def _live_state(thing: Any, names: Mapping[Tensor, str]) -> Mapping[str, Any]:
    if isinstance(thing, nn.Module):
        return {plain_name(name): tensor for name, tensor in unwrap(thing).state_dict().items()}
    if isinstance(thing, Optimizer):
        # Parameter groups are left out: the settings and the step decide them.
        known = [p for group in thing.param_groups for p in group["params"] if p in thing.state]
        return {f"{names[p]}/{slot}": value for p in known for slot, value in thing.state[p].items()}
    return thing.state_dict()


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
            value = like(parameter, value) if per_element else value.clone()
        state.setdefault(position[name], {})[slot] = value
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})


def _parameter_names(objects: Mapping[str, Any]) -> dict[Tensor, str]:
    modules = {key: unwrap(thing) for key, thing in objects.items() if isinstance(thing, nn.Module)}
    return {p: f"{key}.{plain_name(name)}" for key, module in modules.items() for name, p in module.named_parameters()}
