"""Reading a published checkpoint without running any code from it, and asking what it holds."""

import argparse
import re
import warnings
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from common.errors import UsageError, clipped, first_line, raise_if_out_of_memory, some

_HOLDERS = ("model", "state_dict", "model_state_dict", "teacher")  # entries that may hold the weights
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")


@dataclass(frozen=True)
class Stored:
    """The weights in one file, under their names without those of DDP's and torch.compile's wrappers."""

    path: Path
    tensors: dict[str, Tensor]
    beside: Mapping[str, Any]  # all that the file holds at its top level

    def has(self, start: str) -> bool:
        return any(name.startswith(start) for name in self.tensors)

    def need(self, name: str) -> Tensor:
        if name not in self.tensors:
            raise self.incomplete(f"it lacks {name}")
        return self.tensors[name]

    def renamed(self, rules: Mapping[str, str]) -> dict[str, Tensor]:
        """The tensors whose names start with one of the patterns, with that start replaced."""
        result = {}
        for name, x in self.tensors.items():
            for pattern, start in rules.items():
                if re.match(pattern, name):
                    result[re.sub(f"^{pattern}", start, name)] = x
                    break
        return result

    def describe(self) -> str:
        starts = Counter(name.split(".")[0] for name in self.tensors)
        return f"{len(self.tensors)} tensors, under {some([f'{start} ({count})' for start, count in starts.items()])}"

    def incomplete(self, problem: str) -> UsageError:
        return UsageError(f"{self.path} is incomplete, or of another model: {problem}. It holds {self.describe()}.")

    def check(self, expected: Mapping[str, Tensor], found: Mapping[str, Tensor], model: str) -> dict[str, Tensor]:
        """`found`, if it has exactly the names and shapes of `expected`, in the types of those."""
        counters = {name: torch.tensor(0) for name in expected if name.endswith("num_batches_tracked")}
        found = counters | dict(found)
        if missing := [name for name in expected if name not in found]:
            raise self.incomplete(f"it lacks {len(missing)} tensors of {model}, such as {missing[0]}")
        if extra := [name for name in found if name not in expected]:
            raise self.incomplete(f"it has {len(extra)} tensors that {model} lacks, such as {clipped(extra[0])}")
        for name, x in found.items():
            if x.shape != expected[name].shape:
                raise self.incomplete(f"{name} is {list(x.shape)}, and in {model} {list(expected[name].shape)}")
            if expected[name].is_floating_point() and not x.is_floating_point():
                raise _quantised(self.path, f"{name} is {x.dtype}")
            if not x.isfinite().all():
                raise UsageError(f"{name} in {self.path} is not finite. Choose an earlier checkpoint.")
        return {name: x.to(expected[name].dtype) for name, x in found.items()}


def read_checkpoint(path: Path) -> Stored:
    """Of a Swin-MoE's many files, any one, their common name or their folder stands for the master."""
    master = path.with_name(re.sub(r"\.rank\d+$", "", path.name) + ".master") if path.name else path
    parts = [*path.glob("*.master"), *path.glob("*.global")] if path.is_dir() else []
    if master.is_file() and (master.stem != path.name or not path.exists()):
        path = master
    elif len(parts) == 1:
        path = parts[0]
    return read_file(path)


def read_file(path: Path) -> Stored:
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Give a checkpoint, such as unic.pth.")
    content = _load(path)
    top = content if isinstance(content, dict) else {}
    weights = next((top[key] for key in _HOLDERS if isinstance(top.get(key), dict)), top)
    tensors = {_WRAPPERS.sub("", str(name)): x.detach() for name, x in weights.items() if isinstance(x, Tensor)}
    if not tensors:
        found = f"the entries {some(list(map(str, top)))}" if top else f"a {type(content).__name__}"
        raise UsageError(f"{path} holds {found}, and no weights under {some(_HOLDERS)} or at its top.")
    for name, x in tensors.items():
        if x.is_meta:
            raise UsageError(
                f"{path} has only the shape of {clipped(name)}. Save the model once its weights are loaded."
            )
        is_small = x.element_size() == 1 and x.dtype != torch.bool
        if x.is_quantized or (is_small and (x.is_floating_point() or name.endswith("weight"))):
            raise _quantised(path, f"{clipped(name)} is {x.dtype}")
    if packed := [str(name) for name in weights if "_packed_params" in str(name)]:
        raise _quantised(path, f"it has {clipped(packed[0])}")
    return Stored(path, {name: x.to_dense() for name, x in tensors.items()}, top)


def _quantised(path: Path, sign: str) -> UsageError:
    return UsageError(f"{path} is quantised: {sign}. Import the float checkpoint that it was made from.")


def _load(path: Path) -> Any:
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if zipfile.is_zipfile(path):
            _check_sums(path)
        with torch.serialization.safe_globals(_allowed()), warnings.catch_warnings(action="ignore"):
            return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # a damaged file fails in every way imaginable
        raise_if_out_of_memory(error)
        if isinstance(error, zipfile.BadZipFile):
            raise UsageError(f"{path} is damaged: {first_line(error)[:100]}. Download or copy it again.") from None
        if foreign := re.search(r"GLOBAL (\S+)", str(error)):
            raise UsageError(
                f"{path} holds more than weights, and opening its {clipped(foreign[1])} could run code. "
                "If you trust it, load it yourself and save only its state dict."
            ) from None
        cause = "not a PyTorch file" if "weights_only" in str(error) else first_line(error)[:100].rstrip(".")
        raise UsageError(f"cannot read {path}: {cause}. Unpack it if it is an archive, or download it again.") from None


def _check_sums(path: Path) -> None:
    """PyTorch stores them, unless it is told not to, and never looks at them."""
    with zipfile.ZipFile(path) as archive:
        for entry in archive.infolist():
            if entry.CRC and entry.compress_type == zipfile.ZIP_STORED:
                with archive.open(entry) as file:
                    while file.read(1 << 24):
                        pass


def _allowed() -> list[Any]:
    """UNIC and DUNE store their arguments, with NumPy schedules. Swin stores its settings, which are a dictionary."""
    allowed: list[Any] = [argparse.Namespace, np.ndarray, np.dtype, np.dtypes.Float64DType]
    builders: list[Any] = [np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0]]
    allowed += [(each, f"numpy.{core}.multiarray.{each.__name__}") for each in builders for core in ("core", "_core")]
    return [*allowed, (OrderedDict, "yacs.config.CfgNode")]
