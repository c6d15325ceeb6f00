"""--grad_accum through Accelerate's own accumulation, and Accelerate's setting as its default."""

import pytest
import torch
import yaml
from accelerate import Accelerator
from helpers import ROOT, launch

import train_contrast
import train_moe
from common.checkpoint import read_weights
from common.config import RunConfig, parse
from common.errors import UsageError
from common.hardware import make_accelerator

VARIABLE = "ACCELERATE_GRADIENT_ACCUMULATION_STEPS"


def gradients(out):
    """After one update, Adam's first moment and SGD's momentum are multiples of the gradient."""
    state = read_weights(out, "optimizer")
    return {name: x for name, x in state.items() if name.endswith(("exp_avg", "momentum_buffer"))}


@pytest.mark.parametrize("name", ["recipe", "contrast", "moe", "asr", "segment"])
def test_uneven_parts_give_the_gradient_of_the_whole_batch(name, request, tmp_path):
    recipe = request.getfixturevalue(name)
    flags = {
        "recipe": [],
        "contrast": getattr(recipe, "VIT", ()),
        "moe": [*getattr(recipe, "EXACT", ()), "--clip_grad", 0],
        "asr": ["--masks", 0, "--clip_grad", 0],
        "segment": ["--fixed_batch_norm", "--class_weights", 1, "--clip_grad", 0],
    }[name]
    whole, parts = (recipe.run(tmp_path / str(n), *flags, "--max_steps", 1, "--grad_accum", n) for n in (1, 5))
    expected, found = (torch.cat([x.flatten() for x in gradients(out).values()]) for out in (whole, parts))
    # Without an attention mask, speech hears the padding, which differs between the parts.
    assert (found - expected).norm() < (0.1 if name == "asr" else 1e-4) * expected.norm()


@pytest.mark.parametrize("name", ["recipe", "contrast", "moe", "av"])
def test_accelerate_counts_the_passes(name, request, tmp_path, monkeypatch):
    backward, seen = Accelerator.backward, []

    def noted(accelerator, loss):
        seen.append((accelerator.gradient_accumulation_steps, accelerator.sync_gradients))
        backward(accelerator, loss)

    monkeypatch.setattr(Accelerator, "backward", noted)
    request.getfixturevalue(name).run(tmp_path, "--max_steps", 2, "--grad_accum", 3)
    assert seen == [(3, False), (3, False), (3, True)] * 2


def test_video_gradients_do_not_depend_on_who_accumulates(av, tmp_path, monkeypatch):
    """Its batch norm rules out a comparison with the whole batch."""
    flags = "--max_steps", 1, "--grad_accum", 3
    by_accelerate = av.run(tmp_path / "accelerate", *flags)
    monkeypatch.setattr("train_av.make_accelerator", lambda cfg, accumulate: make_accelerator(cfg))
    torch.testing.assert_close(gradients(by_accelerate), gradients(av.run(tmp_path / "plain", *flags)))


def test_accelerates_setting_is_only_the_default(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv(VARIABLE, "4")
    (tmp_path / "c.yaml").write_text("grad_accum: 2")
    for flags, expected, note in [
        ([], 4, "gives --grad_accum 4. It splits --batch_size 64"),
        (["--config", str(tmp_path / "c.yaml")], 2, "is 4, but --grad_accum 2 applies"),
        (["--grad_accum", "1"], 1, "is 4, but --grad_accum 1 applies"),
    ]:
        cfg = parse(RunConfig, flags)
        assert cfg.grad_accum == make_accelerator(cfg, accumulate=True).gradient_accumulation_steps == expected
        assert note in capsys.readouterr().out
    assert make_accelerator(parse(RunConfig, [])).gradient_accumulation_steps == 1


def test_it_gives_way_to_settings_that_cannot_accumulate(monkeypatch, capsys):
    monkeypatch.setenv(VARIABLE, "4")
    assert parse(train_contrast.Config, ["--method", "simclr"]).grad_accum == 1
    assert "does not suit this run: --memory batch" in capsys.readouterr().out
    monkeypatch.setenv(VARIABLE, "auto")
    with pytest.raises(UsageError, match="gradient_accumulation_steps is 'auto'"):
        parse(train_moe.Config, [])


@pytest.mark.parametrize(("source", "processes"), [("flag", 2), ("file", 1)])
def test_the_real_launcher_is_heard(moe, tmp_path, source, processes):
    """It passes this setting on only under DeepSpeed."""
    options = ["--gradient_accumulation_steps", "3"]
    if source == "file":
        config = {"distributed_type": "NO", "deepspeed_config": {"gradient_accumulation_steps": 3}}
        (tmp_path / "accelerate.yaml").write_text(yaml.safe_dump(config | {"compute_environment": "LOCAL_MACHINE"}))
        options = ["--config_file", str(tmp_path / "accelerate.yaml")]
    flags = moe.flags(tmp_path / "run", "--max_steps", 1)
    output = launch(flags, processes, script=ROOT / "train_moe.py", launcher_flags=options)
    assert output.count("gives --grad_accum 3") == 1
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["grad_accum"] == 3
