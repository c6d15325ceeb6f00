"""--onnx: an export as one file that onnxruntime serves, checked against PyTorch before it is kept."""

import importlib.util
import json
import logging
import signal
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import RunError, UsageError, first_line, raise_if_out_of_memory
from common.exports import PRODUCER, add_conversion, is_our_conversion, read_config
from common.logs import say
from common.ranks import on_main
from common.run import Run, outputs
from recipes.vision.evaluation import read_probe
from recipes.vision.export import load_encoder
from recipes.vision.models import Crop, Normalize

FILE, INT8_FILE = "model.onnx", "model.int8.onnx"
_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
# Of one picture's output, as a share of its norm. In one picture, rounding may send a token to another expert.
_TOLERANCE, _TOLERANCE_ONCE = 1e-3, 5e-2
_MOST_TIMINGS, _TIMING_SECONDS = 200, 0.5
_FREE_SIZE_SECONDS = 300.0  # of a CPU, for the exporter to work out what a free height and width imply


def check_onnx(wanted: bool, int8: bool = False) -> None:
    """Before training, rather than after."""
    if int8 and not wanted:
        raise UsageError(f"--int8 is made from {FILE}. Add --onnx.")
    if wanted and (missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]):
        raise UsageError(f"--onnx needs {', '.join(missing)}. Install the extra: pip install {' '.join(_PACKAGES)}")


def export_onnx(run: Run, load: Callable[[Path], nn.Module] | None = None, output: str = "embedding") -> None:
    """Add model.onnx to the run's export. It takes pixels from 0 to 1, and calls its first result `output`.

    `load` opens the export as a module that takes pixels from 0 to 255. By default it is an encoder. A classifier's
    second result is its `embedding`. If the module has a true `any_size`, the height and the width are left free.
    """
    folder, scratch = run.dir / "model", run.scratch / "onnx"
    on_main(lambda: _export(folder, scratch, load(folder) if load else load_encoder(folder)[0], output))
    outputs.upload(run.cfg, run.dir)


class _Served(nn.Module):
    """From pixels between 0 and 1 to the file's outputs, by name. `probe` is an encoder's linear classifier."""

    def __init__(self, model: nn.Module, output: str, is_classifier: bool, probe: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.model, self.any_size = model, getattr(model, "any_size", False)
        self._output, self._is_classifier = output, is_classifier
        self.probe = nn.ParameterDict({name: x.float() for name, x in probe.items()})
        for layer in model.modules():
            if isinstance(layer, Normalize):  # ONNX has no memory layouts, and would imitate one by gathering
                layer.channels_last = False

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        results = self.model(255 * pixels)
        first, *others = (results,) if isinstance(results, Tensor) else results
        named = {self._output: first}
        if self._is_classifier and others:
            named.setdefault("embedding", others[0])
        if self.probe:
            named["logits"] = F.linear(first, self.probe["weight"], self.probe["bias"])
        return named


def _export(folder: Path, scratch: Path, module: nn.Module, output: str) -> None:
    refuse_foreign(folder / FILE)
    config = read_config(folder)
    size = config["pretrained_cfg"]["input_size"][-1]
    labels = config.get("plainloop_masks", {}).get("names") or config.get("label_names", [])
    probe, labels = read_probe(folder) if output == "embedding" and not labels else ({}, labels)
    model = _Served(module, output, "label_names" in config, probe).eval().requires_grad_(False)
    say("exporting to ONNX")
    scratch.mkdir(exist_ok=True)

    def write() -> None:
        metadata = {"labels": json.dumps(labels), "preprocessing": json.dumps(_preprocessing(config, model.any_size))}
        _write(scratch / FILE, model, size, metadata)

    with _interruptible(), blaming_the_model("does not go through ONNX", folder):
        try:
            with _free_sizes() if model.any_size else nullcontext():
                write()
        except _TooSlow:
            say(f"note: the exporter cannot leave this model's height and width free, so they are fixed at {size} px")
            model.any_size = False
            write()
        differences = _differences(scratch / FILE, model, size)
        took = milliseconds(scratch / FILE, _pictures(1, size, size))
    if not (differences[-1] <= _TOLERANCE_ONCE and differences[-2] <= _TOLERANCE):
        raise RunError(
            f"in onnxruntime the model differs from PyTorch's by {differences[-1]:.1%}, so {FILE} was not kept. "
            f"The rest of {folder} is intact."
        )
    add_conversion(folder, sorted(scratch.iterdir(), reverse=True))  # above 2 GB, the weights lie beside the graph
    say(
        f"wrote {folder / FILE}: its largest difference from PyTorch is {differences[-1]:.1e}, and onnxruntime takes "
        f"{took:.2f} ms for a picture of {size} px on one thread of this CPU"
    )


@contextmanager
def _interruptible() -> Iterator[None]:
    """If a library swallows the exception of a Ctrl-C, it is raised again at the end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    pressed = []

    def interrupt(*_: object) -> None:
        pressed.append(True)
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
        if pressed:
            raise KeyboardInterrupt


class _TooSlow(BaseException):
    """The exporter would catch an ordinary exception, and try again in another way."""


@contextmanager
def _free_sizes() -> Iterator[None]:
    """The exporter reasons about each size as a formula, which for some layers it simplifies without end."""

    def same_padding(_side: Any, kernel: int, stride: int, dilation: int) -> int:
        """TensorFlow's is one such. On a segmenter's whole cells, it is a constant."""
        return max((kernel - 1) * dilation + 1 - stride, 0)

    def give_up(*_: object) -> None:
        raise _TooSlow

    timed = hasattr(signal, "setitimer") and threading.current_thread() is threading.main_thread()
    if timed:
        before = signal.signal(signal.SIGVTALRM, give_up)
        signal.setitimer(signal.ITIMER_VIRTUAL, _FREE_SIZE_SECONDS)
    try:
        with patch("timm.layers.padding.get_same_padding", same_padding):
            yield
    finally:
        if timed:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            signal.signal(signal.SIGVTALRM, before)


def refuse_foreign(path: Path) -> None:
    if path.exists() and not is_our_conversion(path):
        raise UsageError(f"{path} was written by another program, and would be overwritten. Move it away.")


@contextmanager
def blaming_the_model(problem: str, folder: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the exporter and the runtime have many kinds
        raise_if_out_of_memory(error)
        if isinstance(error, OSError):
            raise
        cause = first_line(error.__cause__ or error).rstrip(".")
        raise RunError(f"this model {problem}: {cause}. The rest of {folder} is intact.") from None


def _preprocessing(config: Mapping[str, Any], any_size: bool) -> dict[str, Any]:
    """What is left for the file's user to do to a picture. docs/deploy.md explains each entry."""
    stated = Crop()._asdict() | config["pretrained_cfg"]
    size = stated["input_size"][-1]
    return {
        "pixel_range": config.get("plainloop_pixel_range"),
        "channels": "RGB",
        "resize": int(size / stated["crop_pct"]),
        "resize_side": {"center": "short", "border": "long", "squash": "both"}[stated["crop_mode"]],
        "interpolation": stated["interpolation"],
        "crop": None if any_size else size,
        "divide_by": 255,
        "layout": "NCHW",
    }


def _write(path: Path, model: _Served, size: int, metadata: Mapping[str, str]) -> None:
    free = {0: "batch", 2: "height", 3: "width"} if model.any_size else {0: "batch"}
    # The exporter takes a size of 1 for a constant, and equal sizes for one and the same.
    example = _pictures(2, size + 200, size + 300) if model.any_size else _pictures(2, size, size)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        names: Any = {"input_names": ["pixels"], "output_names": list(model(example)), "dynamic_shapes": (free,)}
        program: Any = torch.onnx.export(model, (example,), dynamo=True, verbose=False, **names)
    program.model.producer_name = PRODUCER
    program.model.metadata_props.update(metadata)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)


@torch.no_grad()
def _differences(path: Path, model: _Served, size: int) -> list[float]:
    """Each picture's difference in its worst output, sorted. No batch has the example's shape."""
    session = open_session(path)
    differences = []
    for pixels in (_pictures(1, size, size), _pictures(5, size, size + 43 if model.any_size else size)):
        by_output = []
        for name, ours in model(pixels).items():
            theirs = torch.from_numpy(session.run([name], {"pixels": pixels.numpy()})[0])
            by_output.append((ours - theirs).flatten(1).norm(dim=1) / ours.flatten(1).norm(dim=1).clamp_min(1e-6))
        differences.append(torch.stack(by_output).nan_to_num(nan=1.0).amax(dim=0))
    return torch.cat(differences).sort().values.tolist()


def _pictures(count: int, height: int, width: int) -> Tensor:
    """Patches of colour with some grain, so that tokens differ enough to reach different experts."""
    generator = torch.Generator().manual_seed(count)
    patches = F.interpolate(torch.rand(count, 3, 6, 6, generator=generator), (height, width), mode="bilinear")
    return 0.8 * patches + 0.2 * torch.rand(count, 3, height, width, generator=generator)


# Running and timing a file, which is given as its path or its content


def open_session(file: Path | bytes, threads: int | None = None) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or torch.get_num_threads(), 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle threads would slow other work
    return onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])


def milliseconds(file: Path | bytes, pixels: Tensor) -> float:
    """On one thread, so that the figure depends neither on the number of cores nor on that of processes."""
    session, inputs = open_session(file, threads=1), {"pixels": pixels.numpy()}
    return median_milliseconds(lambda: session.run(None, inputs))


def median_milliseconds(call: Callable[[], object]) -> float:
    times: list[float] = []
    while len(times) < 3 or (len(times) < _MOST_TIMINGS and sum(times) < _TIMING_SECONDS):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)
