"""transformers' encoder-decoder recognisers, such as Moonshine."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._tensors import send
from ._family import Family, Heard, Inputs, Items


class EncoderDecoder(Family):
    objective = "next token"

    def __init__(self, model: Any, extractor: Any, tokenizer: Any, flag: str | None) -> None:
        super().__init__(model, extractor, tokenizer, flag)
        settings = [model.generation_config, model.config, tokenizer]
        self.start, ends = (_first(settings, name) for name in ("decoder_start_token_id", "eos_token_id"))
        self.end = ends[0] if isinstance(ends, list) else ends
        self.most = _first([self.config], "max_target_positions") or getattr(
            self.config, "max_position_embeddings", 448
        )

    def labels(self, text: str, length: int, language: str | None) -> list[int]:
        ids = self.tokenizer(text, add_special_tokens=False).input_ids
        if self.tokenizer.unk_token_id in ids:
            raise ValueError("the model's vocabulary cannot spell its transcript")
        return self._fitting([*ids, self.end])

    def _fitting(self, ids: list[int]) -> list[int]:
        if len(ids) > self.most:
            raise ValueError(f"its transcript has {len(ids)} tokens, over the limit of {self.most}")
        return ids

    def given(self, model: Any, inputs: Inputs, labels: Tensor) -> Tensor:
        """The decoder's input for `labels`, which are on the CPU and have -100 for padding."""
        return send(F.pad(labels[:, :-1].clamp(min=0), [1, 0], value=self.start), inputs[self.input_name].device)

    def outputs(self, network: Any, inputs: Inputs) -> Tensor:
        """The logits of the first token."""
        x = inputs[self.input_name]
        start = torch.full((len(x), 1), self.start, device=x.device)
        return network(**inputs, decoder_input_ids=start, use_cache=False).logits

    def decode(self, network: Any, inputs: Inputs, items: Items, timed: bool) -> list[Heard]:
        ids = network.generate(**inputs, num_beams=1, do_sample=False, max_length=self.most)
        return list(map(Heard, self.tokenizer.batch_decode(ids, skip_special_tokens=True)))

    def save(self, folder: Path, model: Any, weights: Mapping[str, Tensor]) -> None:
        """So that `pipeline` writes what was scored. Its own beam search can end in long repetitions."""
        model.generation_config.num_beams = 1
        super().save(folder, model, weights)


def _first(settings: list[Any], name: str) -> Any:
    return next((value for each in settings if (value := getattr(each, name, None)) is not None), None)
