"""--gradient_checkpointing keeps less for the backward pass, and changes no result."""

import pytest
import torch
from helpers import TINY_CNN, fork, rows
from recognisers import save_whisper

from common.checkpoint import read_weights


def assert_same_run(a, b):
    assert rows(a) == rows(b)
    torch.testing.assert_close(read_weights(a), read_weights(b), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("recipe", ["--drop_path", 0.3, "--grad_accum", 2]),
        ("contrast", ["--method", "pirl"]),
        ("asr", []),
        pytest.param("asr", ["--model", save_whisper, "--pack", "false"], marks=pytest.mark.long),
        pytest.param("recipe", TINY_CNN, marks=pytest.mark.long),
        pytest.param("contrast", ["--method", "mocov2"], marks=pytest.mark.long),
        pytest.param("av", ["--video_model", "r2plus1d_18", "--audio_model", "resnet9"], marks=pytest.mark.long),
        pytest.param("finetune", [], marks=pytest.mark.long),
        pytest.param("segment", [], marks=pytest.mark.long),
    ],
)
def test_it_keeps_less_for_the_same_result(request, tmp_path, name, flags):
    recipe, kept = request.getfixturevalue(name), {}
    flags = [flag(tmp_path / "model") if callable(flag) else flag for flag in flags]
    for switch in ("false", "true"):
        saved = kept[switch] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x, saved=saved: saved.append(x.numel()) or x, lambda x: x):
            recipe.run(tmp_path / switch, *flags, "--max_steps", 2, "--gradient_checkpointing", switch)
    assert sum(kept["true"]) < 0.9 * sum(kept["false"])
    assert_same_run(tmp_path / "false", tmp_path / "true")


def test_experts_on_two_processes(moe, tmp_path):
    for switch in ("false", "true"):
        flags = ["--max_steps", 3, "--experts", 3, "--top_k", 2, "--gradient_checkpointing", switch]
        output = fork(moe.flags(tmp_path / switch, *flags), 2, script=moe.script)
    assert "4 blocks are computed twice" in output
    assert_same_run(tmp_path / "false", tmp_path / "true")
