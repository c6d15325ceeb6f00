"""Making FSDP2 treat a model as DDP does. Accelerate's own preparation is made for language models."""

import warnings
from types import MethodType
from typing import Any

import accelerate
from accelerate.utils import convert_outputs_to_fp32
from torch import nn


class Accelerator(accelerate.Accelerator):
    def prepare(self, *things: Any, **options: Any) -> Any:
        model = next((thing for thing in things if isinstance(thing, nn.Module)), None)
        if model is None or not self.is_fsdp2:
            return super().prepare(*things, **options)
        from torch.distributed.fsdp import MixedPrecisionPolicy

        # Autocast sets the precision. Casting whole parameters instead breaks batch norm.
        self.state.fsdp_plugin.mixed_precision_policy = MixedPrecisionPolicy()
        if self.native_amp and "forward" not in vars(model):  # in the form that `unwrap_model` can undo
            casting = convert_outputs_to_fp32(self.autocast()(type(model).forward))
            vars(model).update(_original_forward=model.forward, forward=MethodType(casting, model))
        warnings.filterwarnings("ignore", r"FSDP2-wrapped module \(FSDPSwin")  # timm changes no block's output in place
        # Accelerate would shard the token embeddings and the final "Norm" apart from the rest. A CTC model raises when
        # asked for the first, and it mistakes our `Normalize` for the second. So it is shown neither.
        hidden: dict[str, Any] = dict.fromkeys(["get_input_embeddings", "get_output_embeddings"], lambda: None)
        hidden["base_model_prefix"] = "no such part"
        before = {name: vars(model)[name] for name in hidden if name in vars(model)}
        vars(model).update(hidden)
        try:
            return super().prepare(*things, **options)
        finally:
            for name in hidden:
                del vars(model)[name]
            vars(model).update(before)
