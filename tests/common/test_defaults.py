"""Defaults can change, and be chosen by the data, without changing a run that has begun."""

import json
from dataclasses import dataclass

import pytest
import torch
import yaml
from helpers import results

from common.checkpoint import json_digest
from common.config import RunConfig, choose, parse, setting
from common.errors import UsageError
from common.hardware import make_accelerator
from common.run import Run
from common.run.outputs import restore_settings, write_export
from common.state import weights


@dataclass
class Earlier(RunConfig):
    width: int = setting(8, "Hidden units")


@dataclass
class Later(RunConfig):
    width: int = setting(32, "Hidden units")
    gentle: bool = setting(True, "A setting that is new", was=False)


class Numbers:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {}


def train(cls, out, *flags, chosen=None):
    """Every step scores lower than the one before."""
    cfg = parse(cls, [str(flag) for flag in ("--data", "d", "--output_dir", out, "--workers", 0, *flags)])
    with Run(cfg, make_accelerator(cfg)) as run:
        choose(cfg, chosen or {}, "eight numbers")
        model = torch.nn.Linear(1, cfg.width)
        run.plan(Numbers(), metric="score")
        run.restore(model=model)
        if run.finished:
            return cfg
        if run.needs_evaluation:
            run.report({"score": -run.step})
        for _ in run.steps():
            run.advance(lr=0)
            if run.needs_evaluation:
                run.report({"score": -run.step})
            run.checkpoint()
        run.load_best()
        write_export(run.dir / "model", {}, weights(model))
        run.finish({"score": -run.exported_step})
    return cfg


def forget(out, *names):
    """Make the run one of a release that lacked those settings."""
    settings = yaml.safe_load((out / "config.yaml").read_text())
    (out / "config.yaml").write_text(yaml.safe_dump({k: v for k, v in settings.items() if k not in names}))
    (out / "results.json").write_text(json.dumps(results(out) | {"export_settings": {}}))
    for file in out.glob("checkpoints/*/manifest.json"):
        manifest = json.loads(file.read_text())
        del manifest["sha256"]
        manifest["settings"] = {k: v for k, v in manifest["settings"].items() if k not in names}
        file.write_text(json.dumps(manifest | {"sha256": json_digest(manifest)}))


def test_the_same_command_resumes_with_the_defaults_that_the_run_began_with(tmp_path):
    train(Earlier, tmp_path, "--max_steps", 4, "--stop_at", 2, "--lr", 0.5, "--compile")
    cfg = train(Later, tmp_path, "--max_steps", 4, chosen={"width": 64, "batch_size": 2})
    assert (cfg.width, cfg.gentle, cfg.lr, cfg.batch_size, cfg.compile) == (8, False, 0.5, 64, False)
    assert results(tmp_path)["finished"]
    with pytest.raises(UsageError, match="--gentle was False, now True"):
        train(Later, tmp_path, "--gentle")


def test_what_a_stored_config_or_export_lacks_has_its_earlier_value(tmp_path):
    train(Earlier, tmp_path, "--max_steps", 1)
    assert not parse(Later, ["--output_dir", str(tmp_path), "--predict", "x"]).gentle
    assert not parse(Later, ["--config", str(tmp_path / "config.yaml"), "--output_dir", str(tmp_path / "new")]).gentle
    assert not restore_settings(Later, {"width": 8}, tmp_path).gentle
    assert parse(Later, ["--data", "d", "--output_dir", str(tmp_path / "new")]).gentle


def test_choices_give_way_to_the_user_and_are_said_and_stored(tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text("lr: 0.25")
    chosen = {"width": 4, "lr": 0.5, "batch_size": 2, "max_steps": 50, "gentle": False}
    train(Later, tmp_path / "run", "--config", tmp_path / "mine.yaml", "--width", 32, "--epochs", 1, chosen=chosen)
    assert "chosen for eight numbers: --batch_size 2 --gentle false\n" in capsys.readouterr().out
    stored = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert [stored[name] for name in chosen] == [32, 0.25, 2, None, False]
    assert results(tmp_path / "run")["total_steps"] == 4


def test_a_chosen_batch_is_large_enough_to_be_split(tmp_path):
    assert train(Later, tmp_path, "--grad_accum", 4, "--max_steps", 1, chosen={"batch_size": 2}).batch_size == 4


def test_epochs_replace_a_length_in_steps_from_a_config_or_a_stored_run(tmp_path):
    (tmp_path / "mine.yaml").write_text("max_steps: 3\nbatch_size: 4")
    for epochs, steps in [([], 3), (["--epochs", 3], 6), (["--epochs", 9, "--max_steps", 7], 7)]:
        train(Later, tmp_path / "run", "--config", tmp_path / "mine.yaml", *epochs)
        assert results(tmp_path / "run")["total_steps"] == steps


def test_another_way_of_exporting_a_finished_run_is_remembered(tmp_path):
    train(Later, tmp_path, "--max_steps", 5, "--export", "last")
    for flags in (["--export", "best"], []):
        train(Later, tmp_path, "--max_steps", 5, *flags)
        assert results(tmp_path)["exported_step"] == 1  # the best of the checkpoints


def test_a_users_config_may_lie_in_the_runs_folder(tmp_path):
    (tmp_path / "mine.yaml").write_text("max_steps: 4")
    for flags in (["--stop_at", 2], []):
        assert train(Later, tmp_path, "--config", tmp_path / "mine.yaml", *flags).gentle


def test_a_listing_takes_nothing_from_a_run_that_it_does_not_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(Later, Later().output_dir, "--max_steps", 1, "--val_data", "v")
    assert parse(Later, ["--data", "other", "--list_data", "list.csv"]).val_data is None


def test_a_run_of_a_release_ends_as_it_would_have_until_it_is_made_longer(tmp_path):
    (tmp_path / "mine.yaml").write_text("max_steps: 4\nbatch_size: 4")
    command, out = ["--config", tmp_path / "mine.yaml", "--epochs", 9], tmp_path / "run"
    train(Later, out, *command, "--max_steps", 4, "--export", "last", "--stop_at", 2)
    forget(out, "export")
    train(Later, out, *command, "--stop_at", 3)
    train(Later, out, *command)  # from a checkpoint that today's code wrote
    assert (results(out)["total_steps"], results(out)["exported_step"]) == (4, 4)
    train(Later, out, "--config", out / "config.yaml", "--max_steps", 8)
    assert results(out)["total_steps"] == 8 and results(out)["exported_step"] <= 4
