import importlib

import pytest
import yaml
from helpers import ROOT, launch
from hypothesis import given, settings
from hypothesis import strategies as st

from common.config import differences, parse, seconds, to_dict
from common.errors import UsageError
from train_distill import DEMO, Config

CLEAN = "lr: 0.002\nbatch_size: 16\nteachers: [a/b, c/d]\nprojector: linear\nflip: false\ndata: café\n"


def from_yaml(tmp_path, content, *flags):
    path = tmp_path / "settings.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return parse(Config, ["--config", str(path), *flags], demo=DEMO)


def test_flags_beat_the_file_which_beats_the_defaults(tmp_path):
    cfg = from_yaml(tmp_path, CLEAN, "--batch-size", "8", "--teachers", "x/y", "--flip", "--max_steps=3")
    assert (cfg.lr, cfg.batch_size, cfg.teachers, cfg.flip, cfg.max_steps) == (0.002, 8, ["x/y"], True, 3)
    assert cfg.image_size == 224


def test_settings_that_are_not_unicode_are_refused(tmp_path):
    with pytest.raises(
        UsageError, match=r"settings\.yaml is not text in utf-8, near .*caf.*Save the whole file as UTF-8"
    ):
        from_yaml(tmp_path, CLEAN.encode("cp1252"))


def test_using_an_export_needs_no_demo_file(tmp_path):
    """A script may have been copied without configs/."""
    (tmp_path / "config.yaml").write_text("image_size: 48")
    assert parse(Config, ["--output_dir", str(tmp_path), "--predict", "x"], demo=tmp_path / "absent").image_size == 48


def test_demo_settings_apply_only_without_data():
    assert (
        parse(Config, ["--epochs", "1"], demo=DEMO).image_size == yaml.safe_load(DEMO.read_text())["image_size"] != 224
    )
    assert parse(Config, ["--epochs", "1"], demo=DEMO).epochs == 1
    assert parse(Config, ["--data", "x"], demo=DEMO).image_size == 224


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\n\n"),
        CLEAN.replace("0.002", "0,002"),
        CLEAN.replace("0.002", "2e-3"),
        CLEAN.replace("batch_size", "Batch-Size").replace("linear", "Linear").replace("false", "No"),
        CLEAN.replace(": ", ":\t"),
        CLEAN.replace(": ", " = "),
        CLEAN.replace("[a/b, c/d]", "a/b; c/d"),
        CLEAN.replace("[a/b, c/d]", "[a/b; c/d]"),
        CLEAN.replace(" [a/b, c/d]", "\n\t- a/b\n\t- c/d"),
        "My flower settings\n\n" + CLEAN,
        "Experiment 3\n" + CLEAN,
        "batch size = 16\n" + CLEAN.replace("batch_size: 16\n", ""),
    ],
)
def test_yaml_as_people_save_it(tmp_path, content):
    expected = Config(lr=0.002, batch_size=16, teachers=["a/b", "c/d"], projector="linear", flip=False, data="café")
    assert from_yaml(tmp_path, content) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("lr: fast", "must be a number"),
        ("lr: .nan", "must be a number"),
        ("lr: -1", "at least 0"),
        ("lr: [1, 2]", "a single value"),
        ("epochs: 1.5", "whole number"),
        ("epochs: 1,000", "thousands separator"),
        ("projector: mlp", "one of ladder, transformer, linear"),
        ("flip: perhaps", "true or false"),
        ("batchsize: 4", "Did you mean --batch_size"),
        ("lr: 1\nLR: 2", "twice"),
        ("lr:\n  peak: 1", "nested"),
        ("lr 0.1\nepochs: 2", "not valid YAML"),
        ("learning_rate 0.1\nepochs: 2", "lacks a colon"),
        ("Batch size 256\nepochs: 2", "lacks a colon"),
        ("pretraned\nepochs: 2", "lacks a colon"),
        ("steps 300\nepochs: 2", "lacks a colon"),
        ("learning rate = 0.1\nepochs: 2", "unknown setting learning_rate"),
        ("student_args: depths=[1,2", "brackets are all closed"),
        ("- lr", "holds no settings"),
        ("seed: !!python/object/apply:os.getpid []", "a single value"),
        ("time_limit: 90", "not a duration"),
        ("teacher_sizes: [64, 64, 64]", "one size for each"),
    ],
)
def test_wrong_settings_are_named(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        from_yaml(tmp_path, content)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.floats(0, 10), st.integers(0, 2**63), st.none() | st.integers(1, 10**6), st.text("ab :#'é-[1,", min_size=1))
def test_saved_settings_read_back_the_same(tmp_path_factory, lr, seed, max_steps, name):
    cfg = Config(lr=lr, seed=seed, max_steps=max_steps, data=f"x{name}", student_args=["depths=[1,2]"])
    assert from_yaml(tmp_path_factory.mktemp("config"), yaml.safe_dump(to_dict(cfg))) == cfg


@pytest.mark.parametrize(
    "value", ["depths=[1,2] dim=8", "depths=[1, 2], dim=8", "['depths=[1,2]', dim=8]", "\n- depths=[1,2]\n- dim=8"]
)
def test_a_list_is_not_split_inside_brackets(tmp_path, value):
    assert from_yaml(tmp_path, f"student_args: {value}").student_args == ["depths=[1,2]", "dim=8"]


def test_a_models_name_is_a_folder_only_if_that_holds_a_model(tmp_path, monkeypatch):
    import train_asr
    from recipes.hub import check_model_names

    monkeypatch.chdir(tmp_path)
    for name in ("scratch", "resnet18", "mine"):
        (tmp_path / name).mkdir()
    for name in ("scratch", "mine"):
        (tmp_path / name / "config.json").write_text("{}")
    models = [parse(train_asr.Config, ["--model", name]).model for name in ("scratch", "./scratch", "mine")]
    assert models == ["scratch", str(tmp_path / "scratch"), str(tmp_path / "mine")]
    assert parse(Config, ["--student", "resnet18"]).student == "resnet18"
    check_model_names("resnet18")


def test_only_changes_that_matter_count():
    saved = to_dict(Config())
    assert differences(Config(workers=3, save_every=1, epochs=500, grad_accum=2), saved) == {}
    assert differences(Config(seed=1), saved) == {"seed": "--seed was 0, now 1"}
    del saved["warmup"]
    assert differences(Config(), saved) == {}


def test_durations():
    assert [seconds(text) for text in ("45s", "90m", "1h30m", "1,5h", "1:30:00", "1d")] == [45, *[5400] * 4, 86400]


SHIPPED = sorted(path for path in ROOT.glob("configs/*/*.yaml") if path.parent.name != "accelerate")


@pytest.mark.parametrize("path", SHIPPED, ids=lambda p: f"{p.parent.name}/{p.name}")
def test_shipped_configs_parse(path):
    cls = importlib.import_module(f"train_{path.parent.name}").Config
    cfg, written = parse(cls, ["--config", str(path)]), yaml.safe_load(path.read_text())
    assert all(getattr(cfg, name) == (None if value == "none" else value) for name, value in written.items())


def test_a_mistake_is_one_line_and_exit_2():
    output = launch(["--bach_size", "4"], processes=None, status=2)
    assert output == "error: unknown argument --bach_size. Did you mean --batch_size?\n"
