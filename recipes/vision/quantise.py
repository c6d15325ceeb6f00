"""From a float ONNX graph to one in 8 bits. Plain rounding ruins a MobileNet, so:

- Each channel of an activation has its own step. Kernels take one for all, so the steps go into the weights before and
  after it, as in cross-layer equalisation and SmoothQuant. Residual sums, whose channels differ most, stay in float.
- Each weight is rounded so as to make up for those already rounded, as in GPTQ.
- Each bias is corrected by the mean error that remains.

Importing this needs the `onnx` extra.
"""

from collections import Counter, defaultdict
from copy import deepcopy
from typing import Any, NamedTuple

import onnx
import torch
import torch.nn.functional as F
from onnx import ModelProto, NodeProto, helper, numpy_helper
from torch import Tensor

from recipes.vision.onnx import open_session

# Without VNNI, x86 adds two products in 16 bits, and saturates. 2 * 255 * 64 still fits.
_LARGEST_WEIGHT = 64
_LEAST_RANGE = 0.02  # as a share of the widest channel's: one that was quiet so far may not stay so
_DAMPING = 0.01  # as a share of the inputs' mean variance
_MOST_PATCHES = 36  # of each picture, for the covariance of a layer's inputs
# An integer kernel can include only a ReLU. Going to floats and back for these costs more time than integers save.
_OTHER_ACTIVATIONS = ("Clip", "Erf", "Gelu", "HardSigmoid", "HardSwish", "Sigmoid")


class _Grid(NamedTuple):
    """An activation is `step * (byte - zero)`."""

    step: Tensor  # [channels]
    zero: int


@torch.no_grad()
def quantise(model: ModelProto, pixels: Tensor) -> ModelProto:
    """The same inputs, outputs and metadata, calibrated on uint8 `pixels`.

    In a network of ReLUs, convolutions and the embedding's layer compute in integers. Others are only stored in them.
    """
    graph = _Graph(model)
    ranges, moments = _observe(model, graph, pixels)
    grids = {name: _grid(low, high, graph.mixes_channels(name)) for name, (low, high) in ranges.items()}
    ends = {graph.end(layer) for layer in graph.layers if layer.op_type == "Conv"}
    for original in model.graph.node:
        node, output = deepcopy(original), original.output[0]
        if original in graph.layers:
            _compute_in_integers(graph, node, grids, moments[output])
        elif node.op_type in ("Conv", "Gemm", "MatMul") and node.input[1] in graph.weights:
            _store_in_integers(graph, node)
        graph.nodes.append(node)
        if output in ends:
            node.output[0] = f"{output}/steps"
            graph.rounded[output] = graph.round(node.output[0], grids[output].zero)
            graph.add("Mul", [graph.rounded[output], grids[output].step[:, None, None]], output)
    return graph.finish()


class _Graph:
    """What the float graph holds, and the `nodes` of the new one."""

    def __init__(self, model: ModelProto) -> None:
        self._model = model
        self.weights = {x.name: torch.tensor(numpy_helper.to_array(x)) for x in model.graph.initializer}
        self._outputs = {output.name for output in model.graph.output}
        self._makers = {node.output[0]: node for node in model.graph.node}
        self._readers = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                self._readers[name].append(node)
        kinds = Counter(node.op_type for node in model.graph.node)
        gains_time = kinds["Relu"] > sum(kinds[kind] for kind in _OTHER_ACTIVATIONS)
        self.layers = [node for node in model.graph.node if gains_time and self._suits_integers(node)]
        self.nodes: list[NodeProto] = []
        self.rounded: dict[str, str] = {}  # by a convolution's `end`: the same in whole steps

    def _suits_integers(self, node: NodeProto) -> bool:
        if node.op_type not in ("Conv", "Gemm") or not all(name in self.weights for name in node.input[1:]):
            return False
        if node.op_type == "Gemm":
            return node.output[0] == "embedding" and _attributes(node).get("transB") == 1
        return self.weights[node.input[1]].ndim == 4 and self.end(node) not in self._outputs

    def end(self, layer: NodeProto) -> str:
        """Its output, or that of its ReLU, which the integer kernel includes."""
        readers = self._readers[layer.output[0]]
        return readers[0].output[0] if [node.op_type for node in readers] == ["Relu"] else layer.output[0]

    def mixes_channels(self, name: str) -> bool:
        """Whether a layer other than a depthwise one reads that activation."""
        return any(node in self.layers and self.weights[node.input[1]].shape[1] > 1 for node in self._readers[name])

    def add(self, kind: str, inputs: list[str | Tensor], output: str = "", **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [output or f"/{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, value: Tensor) -> str:
        name = f"#{len(self.weights)}"
        self.weights[name] = value
        return name

    def multiply(self, name: str, factor: Tensor) -> str:
        """Joined with the constants last applied to it, as normalising the pixels would cost as much as a layer."""
        shift = torch.zeros(())
        while (node := self._makers.get(name)) and node.op_type in ("Mul", "Sub") and node.input[1] in self.weights:
            constant = self.weights[node.input[1]]
            if constant.ndim and (constant == constant[..., :1]).all():  # broadcasting a row is slower
                constant = constant[..., :1]
            if node.op_type == "Mul":
                factor = factor * constant
            else:
                shift = shift - factor * constant
            name = node.input[0]
        product = self.add("Mul", [name, factor])
        return self.add("Add", [product, shift]) if shift.any() else product

    def round(self, in_steps: str, zero: int, add_channel: bool = False) -> str:
        """Between such pairs of nodes, a runtime computes in integers."""
        grid = [self.constant(torch.tensor(1.0)), self.constant(torch.tensor(zero, dtype=torch.uint8))]
        byte = self.add("QuantizeLinear", [in_steps, *grid])
        if add_channel:
            byte = self.add("Pad", [byte, torch.tensor([0, 0, 0, 0, 0, 1, 0, 0])])
        return self.add("DequantizeLinear", [byte, *grid])

    def finish(self) -> ModelProto:
        """Without what the outputs no longer need."""
        needed, nodes = set(self._outputs), []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        model = deepcopy(self._model)
        for field in ("node", "initializer", "value_info"):
            model.graph.ClearField(field)
        model.graph.node.extend(reversed(nodes))
        kept = {name: x for name, x in self.weights.items() if name in needed}
        model.graph.initializer.extend(numpy_helper.from_array(x.numpy(), name) for name, x in kept.items())
        return model


def _attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


# Calibration


def _observe(model: ModelProto, graph: _Graph, pixels: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """By activation, each channel's least and greatest value. By layer, the sums of products of its `_patches`."""
    names = sorted({name for layer in graph.layers for name in (layer.input[0], graph.end(layer))})
    if not names:
        return {}, {}
    tapped = deepcopy(model)
    tapped.graph.ClearField("output")
    tapped.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session, generator = open_session(tapped.SerializeToString()), torch.Generator().manual_seed(0)
    ranges: dict[str, Tensor] = {}
    moments: dict[str, Any] = defaultdict(float)
    for batch in pixels.split(8):
        arrays = session.run(names, {"pixels": (batch / 255).numpy()})
        values = dict(zip(names, map(torch.from_numpy, arrays), strict=True))
        for name, x in values.items():
            x = x.reshape(*x.shape[:2], -1)
            low, high = ranges.get(name, torch.zeros(2, x.shape[1]))
            ranges[name] = torch.stack([low.minimum(x.amin(dim=(0, 2))), high.maximum(x.amax(dim=(0, 2)))])
        for layer in graph.layers:
            patches = _patches(layer, graph.weights[layer.input[1]], values[layer.input[0]], generator)
            moments[layer.output[0]] += patches.mT @ patches
    return ranges, moments


def _patches(layer: NodeProto, weight: Tensor, x: Tensor, generator: torch.Generator) -> Tensor:
    """Some of what the layer multiplies by its weights, and a 1: [groups, patches, inputs + 1]."""
    if layer.op_type == "Conv":
        attributes = _attributes(layer)
        top, left, bottom, right = attributes["pads"]
        x = F.pad(x, [left, right, top, bottom])
        for dim, stride, dilation in zip((2, 3), attributes["strides"], attributes["dilations"], strict=True):
            x = x.unfold(dim, (weight.shape[dim] - 1) * dilation + 1, stride)[..., ::dilation]
        x = x.movedim(1, 3)  # [pictures, rows, columns, channels, kernel rows, kernel columns]
        shuffled = torch.randperm(x.shape[:3].numel(), generator=generator)
        count = len(x) * min(_MOST_PATCHES, weight[0].numel() // 4 + 1)
        x = x[torch.unravel_index(shuffled[:count], x.shape[:3])]
    return F.pad(x.reshape(len(x), -1, weight[0].numel()).transpose(0, 1), [0, 1], value=1)


def _grid(low: Tensor, high: Tensor, mixed: bool) -> _Grid:
    """Narrow channels get finer steps, but keep room for new pictures.

    Where they are `mixed`, a finer step also means coarser weights, so those two share the gain.
    """
    widths = high.maximum(-low).clamp_min(1e-6)
    shares = (widths / widths.max()).clamp_min(_LEAST_RANGE) ** (0.5 if mixed else 0.75)
    least, greatest = (low / shares).min().item(), (high / shares).max().item()
    step = max(greatest - least, 1e-6) / 255
    return _Grid(shares * step, round(-least / step))


# Weights


def _compute_in_integers(graph: _Graph, layer: NodeProto, grids: dict[str, _Grid], moments: Tensor) -> None:
    """Make the layer read whole steps. A convolution also writes steps, and a linear layer plain values."""
    source, weight = layer.input[0], graph.weights[layer.input[1]]
    bias = graph.weights[layer.input[2]] if len(layer.input) > 2 else torch.zeros(len(weight))
    step, zero = grids[source]
    groups = len(moments)
    steps = step.reshape(groups, 1, -1).repeat_interleave(weight[0, 0].numel(), dim=2)
    with_one = F.pad(steps, [0, 1], value=1)
    rows = weight.reshape(groups, len(weight) // groups, -1) * steps
    scale = rows.abs().amax(dim=2).flatten() / _LARGEST_WEIGHT
    scale = scale.maximum(bias.abs() / 2**24).clamp_min(1e-12)  # the bias must fit 32 bits, also in a dead channel
    whole, lost = _round_weights(rows / scale.reshape(groups, -1, 1), moments.double() / with_one / with_one.mT)
    whole, whole_bias = whole.reshape(weight.shape), (bias / scale + lost.flatten()).round()

    rounded = graph.rounded.get(source)
    if not rounded:
        in_steps = graph.multiply(source, 1 / step.reshape(-1, *[1] * (weight.ndim - 2)))
        is_rgb = weight.ndim == 4 and weight.shape[1] == len(step) == 3  # the fast kernels take channels in fours
        rounded = graph.round(in_steps, zero, add_channel=is_rgb)
        if is_rgb:
            whole = F.pad(whole, [0, 0, 0, 0, 0, 1])
    if layer.op_type == "Conv":
        scale = scale / grids[graph.end(layer)].step
    shared = graph.constant(scale)
    zeros = torch.zeros(len(scale), dtype=torch.int8)  # optional in ONNX, but a linear layer is slow without
    layer.input[:] = [
        rounded,
        graph.add("DequantizeLinear", [whole.char(), shared, zeros], axis=0),
        graph.add("DequantizeLinear", [whole_bias.int(), shared], axis=0),
    ]


def _round_weights(weights: Tensor, moments: Tensor) -> tuple[Tensor, Tensor]:
    """[groups, outputs, inputs] in whole numbers, and what each output loses by that on average."""
    moments = moments / moments[:, -1:, -1:]
    mean = moments[:, -1:, :-1]
    covariance = moments[:, :-1, :-1] - mean.mT * mean
    # The second term outweighs the sums' own rounding, which can make the variance of a constant input negative.
    damping = _DAMPING * covariance.diagonal(0, 1, 2).mean(dim=1) + 1e-5 * mean.square().sum(dim=(1, 2)) + 1e-6
    factor = torch.linalg.cholesky(covariance + damping[:, None, None] * torch.eye(covariance.shape[1]))
    # Row i says how much of each later input's error the weight of input i can make up for.
    shares = (factor / factor.diagonal(0, 1, 2)[:, None]).mT.float().contiguous()
    exact = weights.mT.contiguous()
    whole, errors = torch.zeros_like(exact), torch.zeros_like(exact)
    for i in reversed(range(exact.shape[1])):
        wanted = exact[:, i] + (shares[:, i, None, i + 1 :] @ errors[:, i + 1 :])[:, 0]
        whole[:, i] = wanted.round().clamp(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
        errors[:, i] = exact[:, i] - whole[:, i]
    return whole.mT, (mean.float() @ errors)[:, 0]


def _store_in_integers(graph: _Graph, layer: NodeProto) -> None:
    """A runtime turns these back into floats once, as it loads the file. It would not after DequantizeLinear."""
    weight = graph.weights[layer.input[1]]
    if weight.ndim < 2 or not weight.is_floating_point():
        return
    outputs_first = layer.op_type == "Conv" or _attributes(layer).get("transB")
    inputs = list(range(1, weight.ndim)) if outputs_first else [-2]
    scale = weight.abs().amax(dim=inputs, keepdim=True).clamp_min(1e-12) / 127
    whole = graph.add("Cast", [(weight / scale).round().char()], to=onnx.TensorProto.FLOAT)
    layer.input[1] = graph.add("Mul", [whole, scale])
