"""--onnx: an export as one file that onnxruntime serves, checked against PyTorch before it is kept."""

import importlib.util
import logging
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.errors import RunError, UsageError, first_line, raise_if_out_of_memory
from common.exports import read_config
from common.files import sync
from common.logs import say
from common.ranks import on_main
from common.run import Run, outputs
from common.run.folder import PRODUCER
from recipes.vision.export import load_encoder

_FILE = "model.onnx"
_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
# Of one picture's output, as a share of its norm. In one picture, rounding may send a token to another expert.
_TOLERANCE, _TOLERANCE_ONCE = 1e-3, 5e-2


def check_onnx(wanted: bool) -> None:
    """Before training, rather than after."""
    if wanted and (missing := [name for name in _PACKAGES if not importlib.util.find_spec(name)]):
        raise UsageError(f"--onnx needs {', '.join(missing)}. Install the extra: pip install {' '.join(_PACKAGES)}")


def export_onnx(run: Run, load: Callable[[Path], nn.Module] | None = None, output: str = "embedding") -> None:
    """Add model.onnx to the run's export. It takes pixels from 0 to 1, and calls its result `output`.

    `load` opens the export as a module that takes pixels from 0 to 255. By default it is an encoder. The
    module's first output is kept. If it has a true `any_size`, the height and the width are left free.
    """
    folder = run.dir / "model"
    on_main(lambda: _export(folder, _FromUnitPixels(load(folder) if load else load_encoder(folder)[0]), output))
    outputs.upload(run.cfg, run.dir)


class _FromUnitPixels(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.any_size = model, getattr(model, "any_size", False)

    def forward(self, pixels: Tensor) -> Tensor:
        output = self.model(255 * pixels)
        return output if isinstance(output, Tensor) else output[0]


def _export(folder: Path, model: _FromUnitPixels, output: str) -> None:
    size = read_config(folder)["pretrained_cfg"]["input_size"][-1]
    say("exporting to ONNX")
    with tempfile.TemporaryDirectory(prefix=".onnx-", dir=folder) as scratch:
        try:
            _write(Path(scratch, _FILE), model.eval().requires_grad_(False), size, output)
            differences, seconds = _try_out(Path(scratch, _FILE), model, size)
        except Exception as error:  # the exporter and the runtime have many kinds
            raise_if_out_of_memory(error)
            if isinstance(error, OSError):
                raise
            cause = first_line(error.__cause__ or error).rstrip(".")
            raise RunError(f"this model does not go through ONNX: {cause}. The rest of {folder} is intact.") from None
        if not (differences[-1] <= _TOLERANCE_ONCE and differences[-2] <= _TOLERANCE):
            raise RunError(
                f"in onnxruntime the model differs from PyTorch's by {differences[-1]:.1%}, so {_FILE} was not kept. "
                f"The rest of {folder} is intact."
            )
        for file in sorted(Path(scratch).iterdir(), reverse=True):  # above 2 GB, the weights lie beside the graph
            sync(file)
            file.replace(folder / file.name)
    say(
        f"wrote {folder / _FILE}: its largest difference from PyTorch is {differences[-1]:.1e}, and onnxruntime takes "
        f"{1000 * seconds:.1f} ms for a picture of {size} px on this CPU"
    )


def _write(path: Path, model: _FromUnitPixels, size: int, output: str) -> None:
    free = {0: "batch", 2: "height", 3: "width"} if model.any_size else {0: "batch"}
    # The exporter takes a size of 1 for a constant, and equal sizes for one and the same.
    example = _pictures(2, size + 200, size + 300) if model.any_size else _pictures(2, size, size)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        names: Any = {"input_names": ["pixels"], "output_names": [output], "dynamic_shapes": (free,)}
        program: Any = torch.onnx.export(model, (example,), dynamo=True, verbose=False, **names)
    program.model.producer_name = PRODUCER
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with this machine's paths
    program.save(path)


@torch.no_grad()
def _try_out(path: Path, model: _FromUnitPixels, size: int) -> tuple[list[float], float]:
    """Each picture's difference, sorted, and the seconds for one picture. No batch has the example's shape."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    one, several = _pictures(1, size, size), _pictures(5, size, size + 43 if model.any_size else size)
    differences = []
    for pixels in (one, several):
        ours, theirs = model(pixels).flatten(1), torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])
        differences.append((ours - theirs.flatten(1)).norm(dim=1) / ours.norm(dim=1).clamp_min(1e-6))
    times = []
    for _ in range(5):
        began = time.perf_counter()
        session.run(None, {"pixels": one.numpy()})
        times.append(time.perf_counter() - began)
    return torch.cat(differences).nan_to_num(nan=1.0).sort().values.tolist(), statistics.median(times)


def _pictures(count: int, height: int, width: int) -> Tensor:
    """Patches of colour with some grain, so that tokens differ enough to reach different experts."""
    generator = torch.Generator().manual_seed(count)
    patches = F.interpolate(torch.rand(count, 3, 6, 6, generator=generator), (height, width), mode="bilinear")
    return 0.8 * patches + 0.2 * torch.rand(count, 3, height, width, generator=generator)
