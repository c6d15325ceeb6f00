"""Each precision and wrapper on a real GPU: it learns, and with --deterministic it resumes bit for bit."""

import shutil

import pytest
import torch
from helpers import ROOT, TINY_CNN, TINY_VIT, ContrastRecipe, assert_same_weights, launch, results, rows

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

FSDP = ["--config_file", str(ROOT / "configs/accelerate/fsdp.yaml")]
LAUNCHER = {
    "bf16": ["--mixed_precision", "bf16"],
    "fp16": ["--mixed_precision", "fp16"],
    "compile": ["--mixed_precision", "bf16"],
    "fsdp-bf16": FSDP,
    "fsdp-fp16": [*FSDP, "--mixed_precision", "fp16"],
}


def whole_and_resumed(recipe, folder, mode, extra):
    """Train once without a stop and once with. Returns the first run, and a copy of the second as it stopped."""

    def train(out, *more):
        flags = [*extra, "--max_steps", 40, "--eval_every", 15, "--workers", 1, "--deterministic", *more]
        flags += ["--compile"] if mode == "compile" else []
        return launch(recipe.flags(out, *flags), script=recipe.script, launcher_flags=LAUNCHER[mode], gpu=True)

    whole, broken = folder / "whole", folder / "broken"
    output = train(whole)
    assert torch.cuda.get_device_name() in output and ("FSDP2" in output) == mode.startswith("fsdp")
    train(broken, "--stop_at", 17)
    stopped = shutil.copytree(broken, folder / "stopped")
    assert "resuming from step 17" in train(broken)
    assert_same_weights(whole, broken)
    return whole, stopped


@pytest.mark.parametrize(
    ("mode", "extra"),
    [
        ("compile", TINY_VIT),
        ("bf16", [*TINY_CNN, "--standardize", "phi_s", "--reuse", 2]),
        ("fp16", [*TINY_VIT, "--clip_grad", 1, "--grad_accum", 2]),
        ("fsdp-bf16", [*TINY_CNN, "--clip_grad", 1, "--grad_accum", 2]),
        ("fsdp-fp16", [*TINY_VIT, "--projector", "transformer"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_distill(recipe, tmp_path, mode, extra):
    whole, stopped = whole_and_resumed(recipe, tmp_path, mode, extra)
    assert results(whole)["final"]["similarity"] > results(whole)["initial"]["similarity"] + 0.1
    # The same checkpoint goes on in float32 on a CPU, and ends in much the same place.
    launch(recipe.flags(stopped, *extra, "--max_steps", 40), processes=None)
    assert results(stopped)["final"]["val_loss"] == pytest.approx(results(whole)["final"]["val_loss"], abs=0.03)


@pytest.mark.parametrize(
    ("mode", "extra"),
    [
        ("compile", ["--method", "mocov2", *ContrastRecipe.VIT]),
        ("bf16", ["--method", "infomin"]),
        ("bf16", ["--method", "simclr"]),
        ("fsdp-bf16", ["--method", "mocov2"]),
        ("fp16", ["--method", "cmc", "--jigsaw"]),
        ("fp16", ["--method", "reiqa", "--optimizer", "lars"]),
        ("fsdp-bf16", ["--method", "mocov3", "--optimizer", "lars"]),
        ("fsdp-fp16", ["--method", "moco", "--grad_accum", 2, "--optimizer", "adamw", "--lr", 1e-3]),
    ],
    ids=lambda value: value if isinstance(value, str) else value[1],
)
def test_contrast(contrast, tmp_path, mode, extra):
    whole, _ = whole_and_resumed(contrast, tmp_path, mode, extra)
    assert all(row["loss"] is not None for row in rows(whole)[1:])
    assert results(whole)["final"]["knn_top1"] > 0.6


@pytest.mark.parametrize(
    ("mode", "extra"),
    [
        ("compile", []),
        ("bf16", ["--top_k", 2, "--router", "cosine", "--position_bias", "mlp"]),
        ("fp16", ["--balance", "bias", "--grad_accum", 2]),
        ("fsdp-bf16", ["--experts", 1]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_moe(moe, tmp_path, mode, extra):
    whole, _ = whole_and_resumed(moe, tmp_path, mode, [*extra, "--lr", 1e-2, "--rand_augment", "none"])
    assert results(whole)["final"]["val_loss"] < results(whole)["initial"]["val_loss"] - 0.1


@pytest.mark.parametrize("mode", LAUNCHER)
def test_finetune(segment, tmp_path, mode):
    whole, _ = whole_and_resumed(segment, tmp_path, mode, ["--lr", 1e-2])
    assert results(whole)["final"]["miou"] > results(whole)["initial"]["miou"] + 0.1


@pytest.mark.parametrize("mode", LAUNCHER)
def test_av(av, tmp_path, mode):
    whole, _ = whole_and_resumed(av, tmp_path, mode, ["--rounds", 10])
    assert results(whole)["final"]["nmi"] > 0.6


@pytest.mark.parametrize("mode", LAUNCHER)
def test_asr(asr, tmp_path, mode):
    pytest.importorskip("evaluate")
    whole, _ = whole_and_resumed(asr, tmp_path, mode, ["--average_best", 2])
    assert rows(whole)[-1]["loss"] < 0.7 * rows(whole)[1]["loss"]
