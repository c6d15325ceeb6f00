"""Each precision and wrapper on a real GPU: it learns, and with --deterministic it resumes bit for bit."""

import shutil

import pytest
import torch
from helpers import ROOT, TINY_CNN, TINY_VIT, assert_same_weights, launch, results

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")

FSDP = ["--config_file", str(ROOT / "configs/accelerate/fsdp.yaml")]
MODES = {
    "fp32": (["--mixed_precision", "no"], []),
    "bf16": (["--mixed_precision", "bf16"], ["--standardize", "phi_s"]),
    "fp16": (["--mixed_precision", "fp16"], ["--clip_grad", 1, "--grad_accum", 2]),
    "compile": (["--mixed_precision", "bf16"], ["--compile"]),
    "fsdp-bf16": (FSDP, ["--clip_grad", 1, "--grad_accum", 2]),
    "fsdp-fp16": ([*FSDP, "--mixed_precision", "fp16"], ["--projector", "transformer"]),
}


@pytest.mark.parametrize("student", [TINY_VIT, TINY_CNN], ids=["vit", "cnn"])
@pytest.mark.parametrize("mode", MODES)
def test_learns_and_resumes(recipe, tmp_path, mode, student):
    launcher, extra = MODES[mode]

    def train(out, *more):
        flags = [*student, *extra, "--max_steps", 40, "--eval_every", 15, "--workers", 2, "--deterministic", *more]
        return launch(recipe.flags(out, *flags), launcher_flags=launcher, gpu=True)

    whole, broken = tmp_path / "whole", tmp_path / "broken"
    output = train(whole)
    assert torch.cuda.get_device_name() in output
    assert ("FSDP2" in output) == mode.startswith("fsdp")
    assert results(whole)["final"]["similarity"] > results(whole)["initial"]["similarity"] + 0.1

    train(broken, "--stop_at", 17)
    moved = shutil.copytree(broken, tmp_path / "moved")
    assert "resuming from step 17" in train(broken)
    assert_same_weights(whole, broken)

    # The same checkpoint goes on in float32 on a CPU, and ends in much the same place.
    launch(recipe.flags(moved, *student, *extra, "--compile", "false", "--max_steps", 40), processes=None)
    assert results(moved)["final"]["val_loss"] == pytest.approx(results(whole)["final"]["val_loss"], abs=0.03)
