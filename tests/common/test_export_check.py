"""An export is the model that was trained, also after someone has edited a copy of the script."""

import json

import pytest
import torch
from helpers import call, fork, results, saved_steps, table

import train_av
import train_moe
from common.errors import RunError, UsageError

BIAS = "    if not cfg.mlp_out_bias:"


def edited(recipe, folder, *changes):
    text = recipe.script.read_text()
    for old, new in changes:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    for part in ("common", "readers", "recipes", "configs"):
        (folder / part).symlink_to(recipe.script.with_name(part))
    (folder / "mine.py").write_text(text)
    return folder / "mine.py"


def new_setting(after):
    return f"    {after}: ", f'    gain: float = setting(1.0, "Added in a copy")\n    {after}: '


@pytest.mark.parametrize(
    ("name", "changes", "flags"),
    [
        ("moe", [new_setting("top_k"), ("= self.router(tokens)", "= cfg.gain * self.router(tokens)")], []),
        ("moe", [new_setting("top_k"), (BIAS, f"    net.norm.eps = cfg.gain**2\n{BIAS}")], ["--experts", 1]),
        ("av", [new_setting("heads"), ("x = (video / 255", "x = (self.cfg.gain * video / 255")], []),
    ],
    ids=["router", "dense", "video"],
)
def test_a_setting_added_to_a_copy_comes_back_with_the_model(name, changes, flags, request, tmp_path):
    recipe, out = request.getfixturevalue(name), tmp_path / "run"
    script = edited(recipe, tmp_path, *changes)
    fork(recipe.flags(out, *flags, "--gain", -3, "--average_best", 1), script=script)
    live = json.loads((out / "metrics.jsonl").read_text().splitlines()[-1])  # the last step, scored before the export
    metric = "val_loss" if name == "moe" else "agreement"
    assert results(out)["final"][metric] == pytest.approx(live[metric], abs=1e-6)

    def confidence():
        fork(["--output_dir", out, "--predict", recipe.photos / "val"], script=script)
        return [row["confidence"] for row in table(out / "predictions.csv")]

    config, trained = json.loads((out / "model/config.json").read_text()), confidence()
    assert config["plainloop_settings"]["gain"] == -3 and str(recipe.photos) not in json.dumps(config)
    with pytest.raises(UsageError, match="trained with --gain, which this script does not have"):
        (train_moe.load_classifier if name == "moe" else train_av.load_model)(out / "model")
    config["plainloop_settings"]["gain"] = 1
    (out / "model/config.json").write_text(json.dumps(config))
    assert confidence() != trained


@pytest.mark.parametrize("name", ["recipe", "contrast", "moe", "av", "asr", "segment"])
def test_a_change_that_loading_does_not_repeat_ends_the_run(name, request, tmp_path, monkeypatch):
    """The change is to one layer of the live model, and leaves no trace in its weights."""
    recipe = request.getfixturevalue(name)
    module = __import__(recipe.script.stem)
    build = module.build_model

    def changed(*args):
        built = build(*args)
        model = built[0] if name in ("asr", "av") else built
        layers = [m for m in model.modules() if isinstance(m, torch.nn.Conv1d | torch.nn.Conv2d | torch.nn.Conv3d)]
        layers[0].register_forward_hook(lambda layer, inputs, output: -output)
        return built

    with monkeypatch.context() as patch, pytest.raises(RunError, match="differs from the trained model"):
        patch.setattr(module, "build_model", changed)
        recipe.run(tmp_path, "--max_steps", 2)
    assert not results(tmp_path)["finished"] and saved_steps(tmp_path) == [2]
    with pytest.raises(UsageError, match="no export yet"):
        call("--output_dir", tmp_path, "--predict", recipe.photos, script=recipe.script)
    assert results(recipe.run(tmp_path, "--max_steps", 2))["finished"]


def test_mixed_precision_raises_no_false_alarm_on_two_processes(moe, tmp_path):
    flags = moe.flags(tmp_path, "--max_steps", 3, "--average_best", 2, "--eval_every", 1)
    assert "bf16" in fork(flags, 2, script=moe.script, env={"ACCELERATE_MIXED_PRECISION": "bf16"})
    assert results(tmp_path)["finished"]
