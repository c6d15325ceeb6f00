"""A CPU that pretends to be a CUDA or an MPS device, and objects to what the real one would.

The numbers are a CPU's. What is pretended is each storage's place, and the rules that follow from it.
"""

import os

import torch
import torch.nn.functional as F
from accelerate import PartialState
from torch import Tensor
from torch.overrides import TorchFunctionMode

CPU = torch.device("cpu")
# These take host tensors beside the device's.
_ANY_MIX = {"copy_", "_foreach_copy_", "__set__", "_has_compatible_shallow_copy_type", "view_as", "expand_as"}
_HOST_AFTER = {"__getitem__": 1, "ctc_loss": 2}  # from this argument on
_UNREPEATABLE_GRADIENTS = {"ctc_loss", "grid_sample", "avg_pool3d", "adaptive_max_pool2d"}
_NOT_ON_MPS = {"ctc_loss", "linalg_eigh", "linalg_qr", "linalg_svd", "pin_memory"}  # in the oldest allowed PyTorch


def tensors_in(nest):
    if isinstance(nest, Tensor):
        return [nest]
    if isinstance(nest, list | tuple | dict):
        return [x for part in (nest.values() if isinstance(nest, dict) else nest) for x in tensors_in(part)]
    return []


def is_there(x):
    return getattr(x.untyped_storage(), "pretended", False)


class Pretended(TorchFunctionMode):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.device = kind, torch.device(kind, 0)
        self.process = os.getpid()

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(func, "__name__", "")
        if name == "__get__":
            return self.attribute(func, args[0])
        if name in ("to", "cpu", "type_as"):
            return self.move(name, args, kwargs)
        operands = tensors_in([args, kwargs])
        there = any(map(is_there, operands))
        if there and os.getpid() != self.process:
            raise RuntimeError(f"{name}: cannot use {self.kind} in a forked process")
        if wanted := kwargs.get("device"):
            there, kwargs["device"] = torch.device(wanted).type == self.kind, self.real(wanted)
        elif there:
            self.refuse_mixing(name, args, operands)
        if there:
            self.refuse_what_it_lacks(func, name, args, kwargs)
        result = args[0] if name == "pin_memory" and self.kind == "cuda" and not there else func(*args, **kwargs)
        if there and name not in _ANY_MIX:
            self.place(result)
        return result

    def real(self, device):
        return CPU if torch.device(device).type == self.kind else device

    def place(self, nest):
        for x in tensors_in(nest):
            if self.kind == "mps" and x.dtype == torch.float64:
                raise TypeError("MPS has no float64")
            x.untyped_storage().pretended = True
        return nest

    def attribute(self, getter, x):
        name = getattr(getter.__self__, "__name__", "")
        if name in ("device", "is_cpu", "is_cuda", "is_mps", "grad") and is_there(x):
            if name == "grad":  # autograd makes it unseen
                return self.place(getter(x))
            return self.device if name == "device" else name == f"is_{self.kind}"
        return getter(x)

    def move(self, name, args, kwargs):
        x, given = args[0], [*args[1:], *kwargs.values()]
        there = is_there(x) and name != "cpu"
        dtype = next((each for each in given if isinstance(each, torch.dtype)), x.dtype)
        for each in given:
            if isinstance(each, Tensor):
                there, dtype = is_there(each), each.dtype
            elif isinstance(each, str | torch.device):
                if torch.device(each).type == "meta":
                    return x.to("meta")
                there = torch.device(each).type == self.kind
        crossing = there != is_there(x)
        if crossing and self.kind == "mps" and (kwargs.get("non_blocking") or any(each is True for each in args[1:])):
            raise RuntimeError("on MPS, a non-blocking copy can read freed memory")
        layout = kwargs.get("memory_format", torch.preserve_format)
        moved = x.to(dtype, copy=crossing or kwargs.get("copy", False), memory_format=layout)
        return self.place(moved) if there else moved

    def refuse_mixing(self, name, args, operands):
        if name in _ANY_MIX:
            if self.kind == "mps" and name == "copy_" and args[1].dtype == torch.float64:
                raise TypeError("MPS has no float64")
            return
        if name in _HOST_AFTER:
            operands = tensors_in(args[: _HOST_AFTER[name]])
        elif name == "__setitem__":
            operands = tensors_in([args[0], args[2]]) if tensors_in(args[1]) else [args[0]]
            if not is_there(args[0]) and not tensors_in(args[1]):  # a plain copy into a slice
                return
        if any(x.ndim and not is_there(x) for x in operands) or (name.endswith("_") and self.into_host(name, args)):
            raise RuntimeError(f"{name}: expected all tensors on one device, but found {self.kind} and cpu")

    @staticmethod
    def into_host(name, args):
        in_place = not name.startswith("_") or name in ("__iadd__", "__imul__")
        return in_place and isinstance(args[0], Tensor) and not is_there(args[0])

    def refuse_what_it_lacks(self, func, name, args, kwargs):
        if name in ("numpy", "__array__", "share_memory_"):
            raise TypeError(f"{name} of a {self.kind} tensor: copy it to the host first")
        if kwargs.get("generator") is not None:
            raise RuntimeError(f"{name}: expected a {self.kind} generator, but found a CPU's")
        if self.kind == "mps" and (name in _NOT_ON_MPS or kwargs.get("found_inf") is not None):
            raise NotImplementedError(f"MPS may lack {name}, or its found_inf")
        # PyTorch has another way for a bilinear one.
        resampling = func is F.interpolate and (kwargs["mode"] in ("bicubic", "linear") or kwargs["antialias"])
        strict = self.kind == "cuda" and torch.are_deterministic_algorithms_enabled() and torch.is_grad_enabled()
        if strict and (resampling or name in _UNREPEATABLE_GRADIENTS) and args[0].requires_grad:
            raise RuntimeError(f"the gradient of {name} has no deterministic implementation")


def pretend(kind):
    """For the rest of this process."""
    from common import hardware

    def on_cpu(function):
        return lambda device="cpu", *args, **options: function("cpu" if device == kind else device, *args, **options)

    def autocast(self, device_type, *args, **options):
        start_autocast(self, "cpu" if device_type == kind else device_type, *args, **options)

    def pickled(x, protocol):  # a plain tensor's does not pass through the mode
        if is_there(x):
            raise TypeError(f"pickling a {kind} tensor: copy it to the host first")
        return reduce(x, protocol)

    reduce, Tensor.__reduce_ex__ = Tensor.__reduce_ex__, pickled
    start_autocast, torch.autocast.__init__ = torch.autocast.__init__, autocast
    torch.is_autocast_enabled, torch.get_autocast_dtype = map(
        on_cpu, (torch.is_autocast_enabled, torch.get_autocast_dtype)
    )
    PartialState.default_device = torch.device(kind, 0)
    hardware.mend_cpu_autocast()  # a CPU does the work
    hardware.torch = Seeing()
    torch.cuda.get_device_name = lambda _=None: "a pretended GPU"
    torch.mps.manual_seed = lambda _: None
    Pretended(kind).__enter__()


class Seeing:
    """`torch`, for the one module that asks whether there is a device. PyTorch itself would go on to use it."""

    class accelerator:
        is_available = staticmethod(lambda: True)

    def __getattr__(self, name):
        return getattr(torch, name)
