"""--init_from means one thing in all six scripts."""

import shutil

import pytest
import torch
from helpers import results
from safetensors.torch import load_file, save_file

# A tensor of each script's model that no head and no calibration touches: the first weight under this name.
TRUNKS = {
    "recipe": "student.",
    "contrast": "backbone.",
    "moe": "net.",
    "finetune": "net.",
    "av": "video.",
    "asr": "wav",
}
STILL = ("--max_steps", 1, "--lr", 0, "--weight_decay", 0)


def trunk(name, run, step):
    stored = load_file(run / f"checkpoints/step-{step}/model.safetensors")
    key = max(key for key, x in stored.items() if key.startswith(TRUNKS[name]) and x.ndim > 1 and "head" not in key)
    return key, stored[key]


@pytest.mark.parametrize("name", TRUNKS)
def test_an_unfinished_run_is_its_last_checkpoint_and_a_finished_one_its_export(name, request, tmp_path):
    recipe = request.getfixturevalue(name)
    run = recipe.run(tmp_path / "run", "--max_steps", 2)
    key, trained = trunk(name, run, 2)
    export = load_file(run / "model/model.safetensors")  # it is made to differ from the last checkpoint
    export[key if key in export else key.removeprefix(TRUNKS[name])] = 0.5 * trained
    save_file({name: x.clone() for name, x in export.items()}, run / "model/model.safetensors", {"format": "pt"})
    started = recipe.run(tmp_path / "from finished", "--init_from", run, *STILL)
    torch.testing.assert_close(trunk(name, started, 1)[1], 0.5 * trained)

    recipe.run(run, "--max_steps", 6, "--stop_at", 3)
    started = recipe.run(tmp_path / "from unfinished", "--init_from", run, *STILL)
    torch.testing.assert_close(trunk(name, started, 1)[1], trunk(name, run, 3)[1])


@pytest.mark.parametrize("stop", [["--stop_at", 2], []])
@pytest.mark.parametrize("name", ["finetune", "moe"])
def test_a_head_for_other_classes_is_not_kept(name, stop, request, tmp_path):
    recipe, other = request.getfixturevalue(name), tmp_path / "other"
    for split in ("train", "val"):
        for old, new in {"red": "a", "green": "b", "blue": "c"}.items():  # in the reverse order
            shutil.copytree(recipe.photos / split / old, other / split / new)
    run = recipe.run(tmp_path / "run", "--max_steps", 3, *stop)
    started = recipe.run(tmp_path / "next", "--data", other, "--init_from", run, *STILL)
    if name == "finetune":
        assert results(started)["initial"]["top1"] > 0.8, "a probe takes its place"
    else:
        assert not load_file(started / "checkpoints/step-1/model.safetensors")["net.head.fc.weight"].any()


def test_a_stopped_contrastive_run_starts_the_other_image_scripts(contrast, recipe, finetune, tmp_path):
    run = contrast.run(tmp_path / "run", "--stop_at", 2)
    wanted = trunk("contrast", run, 2)[1]
    student = recipe.run(tmp_path / "a", "--student", "test_resnet", "--student_args", "--init_from", run, *STILL)
    torch.testing.assert_close(trunk("recipe", student, 1)[1], wanted)
    torch.testing.assert_close(
        trunk("finetune", finetune.run(tmp_path / "b", "--init_from", run, *STILL), 1)[1], wanted
    )


def test_a_stopped_lora_run_gives_its_merged_weights(asr, tmp_path):
    pytest.importorskip("peft")
    run = asr.run(tmp_path / "run", "--lora", 2, "--lr", 0.05, "--stop_at", 3)
    adapters, base = (
        load_file(run / "checkpoints/step-3/model.safetensors"),
        load_file(f"{asr.teachers[0]}/model.safetensors"),
    )
    layer = "wav2vec2.encoder.layers.0.attention.q_proj"
    update = 2 * adapters[f"{layer}.lora_B.default.weight"] @ adapters[f"{layer}.lora_A.default.weight"]
    started = load_file(asr.run(tmp_path / "next", "--init_from", run, *STILL) / "model/model.safetensors")
    assert update.abs().max() > 1e-3
    torch.testing.assert_close(started[f"{layer}.weight"], base[f"{layer}.weight"] + update)
