"""--compile, traced for real but without generating code: what gets compiled, and how often."""

from functools import partial

import pytest
import torch
from helpers import rows
from recognisers import save_whisper


@pytest.fixture
def graphs(monkeypatch):
    """Each traced graph's operations, and whether gradients were on in each call of it."""
    found = []

    def backend(graph, _inputs):
        found.append(([str(node.target) for node in graph.graph.nodes if node.op == "call_function"], calls := []))
        return lambda *args: calls.append(torch.is_grad_enabled()) or graph(*args)

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, recompile_limit=8):
        yield found
    torch.compiler.reset()


def losses(out):
    return [row["loss"] for row in rows(out)[1:]]


def save_conformer(folder):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 16}
    transformers.AutoModel.from_config(transformers.Wav2Vec2BertConfig(**sizes)).save_pretrained(folder)
    transformers.SeamlessM4TFeatureExtractor().save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("save", "most"), [(None, 2), (save_whisper, 4), pytest.param(save_conformer, 16, marks=pytest.mark.long)]
)
def test_speech_compiles_for_all_lengths_at_once(asr, tmp_path, graphs, save, most):
    flags = ["--max_steps", 10, "--save_every", 0, *(["--model", save(tmp_path / "model")] if save else [])]
    compiled, plain = asr.run(tmp_path / "compiled", *flags, "--compile"), asr.run(tmp_path / "plain", *flags)
    assert losses(compiled) == pytest.approx(losses(plain), rel=1e-4)
    assert 1 <= len(graphs) <= most, "a batch of one utterance may have graphs of its own"
    assert all(all(calls) for _, calls in graphs), "evaluation is not compiled"
    assert not [op for operations, _ in graphs for op in operations if "conv1d" in op], "Inductor would fix its length"


def test_every_block_of_a_deep_mixture_is_compiled(moe, tmp_path, graphs):
    """Expert layers cut the graph, and each block's own drop-path rate then makes it a variant of one function."""
    model = ["--model", "test_vit", "--model_args", "patch_size=8", "embed_dim=8", "depth=10", "num_heads=1"]
    flags = [*model, "--drop_path", 0.3, "--max_steps", 2]
    compiled, plain = moe.run(tmp_path / "compiled", *flags, "--compile"), moe.run(tmp_path / "plain", *flags)
    assert losses(compiled) == pytest.approx(losses(plain), rel=1e-4)
    attention = [len(calls) * sum("scaled_dot_product" in op for op in operations) for operations, calls in graphs]
    assert sum(attention) == 2 * 10


@pytest.mark.long
@pytest.mark.parametrize("name", ["contrast", "moe", "asr", "segment"])
def test_blocks_that_are_computed_twice_are_compiled_too(request, tmp_path, graphs, name):
    recipe, flags = request.getfixturevalue(name), ["--max_steps", 3]
    compiled = recipe.run(tmp_path / "compiled", *flags, "--compile", "--gradient_checkpointing")
    assert losses(compiled) == pytest.approx(losses(recipe.run(tmp_path / "plain", *flags)), rel=1e-4)
    inside = {"moe": "gelu", "asr": "gelu"}.get(name, "batch_norm")
    assert sum(len(calls) for operations, calls in graphs if inside in " ".join(operations)) >= 2 * 3
