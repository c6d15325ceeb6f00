"""What the docs show is promised: their examples run, and their names, flags and links exist."""

import dataclasses
import importlib
import os
import re
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import launch_command_parser
from helpers import ROOT, SOURCE, TINY_CNN, assert_same_weights, call, fork, results, rows, table
from PIL import Image

from common.checkpoint import read_weights
from common.config import RunConfig, parse, read_settings
from common.run import Run
from readers import speech

PAGES = [*sorted(ROOT.glob("docs/*.md")), ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "benchmarks/README.md"]
RECIPES = ("distill", "contrast", "moe", "av", "asr", "finetune")
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))

# A release's docs have shown these, so they keep their paths.
SHOWN = {
    "common.config": "RunConfig parse setting",
    "common.errors": "exit_on_error UsageError Unreadable",
    "common.hardware": "make_accelerator",
    "common.ranks": "on_main sum_over_ranks",
    "common.run": "Run Shuffled Bucketed Reused Reuse",
    "common.run.outputs": "write_export check_export",
    "common.run.speed": "send",
    "common.schedules": "set_lr warmup_cosine",
    "common.state": "weights",
    "train_moe": "load_classifier",
    "train_av": "load_model",
    "train_finetune": "load_model",
}


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def examples(page):
    return re.findall(r"```python\n(.*?)```", text_of(f"docs/{page}.md"), re.DOTALL)


def config_of(recipe):
    return importlib.import_module(f"train_{recipe}").Config


# The script of your-own.md


def sine_script(folder, *changes):
    text = examples("your-own")[0]
    for old, new in changes:
        assert text.count(old) == 1
        text = text.replace(old, new)
    (folder / "train_sine.py").write_text(text)
    return folder / "train_sine.py"


def test_the_least_recipe_learns_and_resumes_on_two_processes(tmp_path):
    script = sine_script(tmp_path)
    flags = ["--max_steps", 120, "--lr", 0.05, "--eval_every", 40, "--average_best", 2, "--workers", 0]
    flags += ["--grad_accum", 3]
    for name, extra in [("whole", []), ("broken", ["--stop_at", 50]), ("broken", []), ("broken", [])]:
        fork([*flags, "--output_dir", tmp_path / name, *extra], 2, script=script)
    assert results(tmp_path / "whole")["final"]["error"] < 0.3 * results(tmp_path / "whole")["initial"]["error"]
    assert results(tmp_path / "whole")["verdict"]["outcome"] == "better"
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")


def test_the_least_recipe_needs_only_common(tmp_path):
    shutil.copytree(ROOT / "common", tmp_path / "common")
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [sys.executable, sine_script(tmp_path), "--max_steps", "2", "--workers", "0"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert results(tmp_path / "runs/run")["finished"]


def test_a_loop_that_weights_its_own_passes_keeps_the_size_of_its_gradients(tmp_path):
    """Without `accumulate`, Accelerate must not divide them again, whatever it is set to."""
    script = sine_script(tmp_path, (", accumulate=True", ""), (" * accelerator.gradient_accumulation_steps", ""))
    flags = ["--max_steps", 3, "--lr", 0.05, "--workers", 0]
    fork([*flags, "--output_dir", tmp_path / "whole"], script=script)
    env = {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4"}
    assert "--grad_accum 4" in fork([*flags, "--output_dir", tmp_path / "parts"], 2, script=script, env=env)
    # Adam's update hides the gradient's scale, and its moments do not.
    moments = [read_weights(tmp_path / name, "optimizer") for name in ("whole", "parts")]
    torch.testing.assert_close(*moments, atol=1e-6, rtol=1e-4)


def test_a_loop_that_asks_whether_to_update(tmp_path):
    """Its loss is not finite in the third update."""
    guard = "run.guard(optimizer, total, accelerator.clip_grad_norm_(model.parameters(), 1.0))\n"
    asking = """total = total * (float("nan") if run.step == 2 else 1)
        if run.should_update(total, accelerator.clip_grad_norm_(model.parameters(), 1.0)):\n    """
    flags = ["--output_dir", tmp_path / "run", "--max_steps", 5, "--log_every", 1, "--save_every", 1, "--keep", 9]
    assert "not finite at step 3" in fork([*flags, "--workers", 0], script=sine_script(tmp_path, (guard, asking)))
    assert [row["loss"] is not None for row in rows(tmp_path / "run")[1:]] == [True, True, False, True, True]
    states = [read_weights(tmp_path / f"run/checkpoints/step-{step}", "optimizer") for step in (2, 4, 5)]
    assert [int(state["model.0.weight/step"]) for state in states] == [2, 3, 4]  # Adam's own count


# The other examples, each on a toy run in the place that it names


@pytest.fixture
def photo(photos, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "new").mkdir()
    shutil.copy(photos / "val/red/0.jpg", tmp_path / "photo.jpg")
    return shutil.copy(tmp_path / "photo.jpg", tmp_path / "new")


def trained_and_predicted(recipe, out, *flags):
    recipe.run(out, *flags)
    call("--output_dir", out, "--predict", "new", script=recipe.script)
    return table(out / "predictions.csv")[0], np.load(out / "embeddings.npy")


def test_a_student_in_timm(recipe, photo, tmp_path):
    _, embeddings = trained_and_predicted(recipe, tmp_path / "runs/flowers")
    exec(examples("distill")[0], names := {})
    np.testing.assert_allclose(names["embedding"].detach(), embeddings, atol=0.02)


def test_a_classifier_in_a_pipeline_and_in_onnxruntime(finetune, photo, tmp_path):
    pytest.importorskip("onnxruntime")
    row, embeddings = trained_and_predicted(finetune, tmp_path / "runs/photos", "--image_size", 128, "--onnx")
    exec(examples("finetune")[0], names := {"folder": "runs/photos/model", "photo": photo})
    assert names["label"] == row["label"] == "red"
    exec(examples("deploy")[0], names := {})
    assert names["label"] == "red"
    np.testing.assert_allclose(names["embedding"], embeddings, atol=1e-4)


def test_a_students_file_classifies_and_finds_neighbours(recipe, photo, tmp_path):
    pytest.importorskip("onnxruntime")
    out = recipe.run(tmp_path / "runs/photos", *TINY_CNN, "--max_steps", 1)
    call("--output_dir", out, "--predict", recipe.photos / "val", "--onnx")
    predicted = table(out / "predictions.csv")
    for row in predicted[::4]:
        shutil.copy(row["file"], "photo.jpg")
        exec("".join(examples("deploy")[:2]), names := {})
        confidence = torch.tensor(names["logits"]).softmax(dim=1).max().item()
        assert (names["label"], confidence) == (row["label"], pytest.approx(float(row["confidence"]), abs=1e-3))
        assert names["neighbours"][0] == (row["file"], pytest.approx(1)) and len(names["neighbours"]) == 5


def test_a_picture_of_16_bits_is_prepared_from_the_file_alone(finetune, photo, tmp_path):
    pytest.importorskip("onnxruntime")
    for i in range(12):
        values = np.random.RandomState(i).randint(3000, 9000 + 3000 * (i % 2), (50, 37)).astype(np.uint16)
        (folder := tmp_path / "scans" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(folder / f"{i}.png")
    shutil.rmtree("new")
    os.mkdir("new")
    Image.fromarray(values + 1000).save("new/scan.png")  # partly beyond white
    flags = "--data", "scans", "--max_steps", 1, "--onnx"
    _, embeddings = trained_and_predicted(finetune, tmp_path / "runs/photos", *flags)
    exec(examples("deploy")[0].replace("photo.jpg", "new/scan.png"), names := {})
    np.testing.assert_allclose(names["embedding"], embeddings, atol=1e-3)


def test_a_mixture_through_its_script(moe, photo, tmp_path):
    row, _ = trained_and_predicted(moe, tmp_path / "runs/moe")
    exec(examples("moe")[0], names := {})
    assert names["label"] == row["label"]
    exec(examples("deploy")[2].replace("224", "16"), names := {})
    x = torch.randn(3, 3, 16, 16)
    torch.testing.assert_close(names["program"].module()(x)[0], names["model"](x)[0])


def test_a_ctc_model_in_onnxruntime(asr, tmp_path, monkeypatch):
    out = asr.run(tmp_path / "run", "--max_steps", 1)
    call("--output_dir", out, "--predict", asr.photos / "val", script=asr.script)
    wave = speech.index_corpus(RunConfig(), str(asr.photos / "val"), None).wave(0, 16_000, 60).astype("float32")
    monkeypatch.chdir(tmp_path)
    exec(examples("deploy")[-1], names := {"folder": out / "model", "wave": wave})
    letters = re.sub(r"<.*?>", "", names["text"])  # so young a model also writes <unk>, which --predict leaves out
    assert letters == table(out / "predictions.csv")[0]["text"] != ""


def test_a_sweep(moe, photo, capsys):
    toy = moe.flags("unused", "--max_steps", 2)
    exec(examples("your-own")[1].replace('main(["--lr"', 'main([*toy, "--lr"'), {"toy": toy})
    assert re.findall(r"(?m)^([13]e-3) [\d.]+$", capsys.readouterr().out) == ["1e-3", "3e-3"]


# Names, commands and links


def test_the_names_that_releases_have_shown():
    shown = [(module, name) for module, names in SHOWN.items() for name in names.split()]
    shown += [(f"train_{recipe}", "main") for recipe in RECIPES]
    assert [(module, name) for module, name in shown if not hasattr(importlib.import_module(module), name)] == []


@every_page
def test_a_page_names_only_what_exists(page):
    text = text_of(page)
    for name, module in re.findall(r"`(\w+)` from `((?:common|readers|recipes)[\w.]*)`", text):
        assert hasattr(importlib.import_module(module), name)
    of_a_run = {*dir(Run), *re.findall(r"self\.(\w+)", text_of("common/run/run.py"))}
    assert set(re.findall(r"(?<![\w./-])run\.(?!py\b)([a-z_]+)", text)) <= of_a_run
    paths = re.findall(r"(?<![\w/.-])((?:configs|common|readers|recipes|tests|docs)/[a-z_/.-]*[a-z/])(?![\w/])", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


@pytest.mark.parametrize("page", [page for page in PAGES if page.parent.name != "benchmarks"], ids=lambda p: p.name)
def test_a_page_names_only_flags_that_exist(page):
    known = {field.name for recipe in RECIPES for field in dataclasses.fields(config_of(recipe))}
    known |= {flag.lstrip("-") for flag in launch_command_parser()._option_string_actions} | {"config", "as", "nodes"}
    assert set(re.findall(r"(?<![\w-])--([a-z]\w*)", text_of(page))) - known == set()


def test_the_commands_are_accepted(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    blocks = [block for page in PAGES for block in re.findall(r"```sh\n(.*?)```", text_of(page), re.DOTALL)]
    commands = re.findall(r"train_(\w+)\.py(.*)", "".join(blocks).replace("\\\n", ""))
    assert len(commands) > 20
    for recipe, line in commands:
        for run in re.findall(r"runs/\w+", line):
            (tmp_path / run / "model").mkdir(parents=True, exist_ok=True)
            (tmp_path / run / "config.yaml").touch()
        parse(config_of(recipe), shlex.split(line, comments=True))


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_packaged_configs_are_accepted(recipe):
    paths = list(ROOT.glob(f"configs/{recipe}/*.yaml"))
    assert ROOT / f"configs/{recipe}/demo.yaml" in paths
    for path in paths:
        config_of(recipe)(**read_settings(config_of(recipe), path)).check()


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"```.*?```", "", text_of(page), flags=re.DOTALL))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_the_map_has_every_file():
    named = set(re.findall(r"\w+\.py", text_of("docs/code.md")))
    files = {path.name for path in SOURCE if not path.name.startswith(("train_", "__"))}
    assert named - {path.name for path in SOURCE} == files - named == set()


@pytest.mark.parametrize(
    ("name", "kind"), [("one_gpu", "NO"), ("ddp", "MULTI_GPU"), ("fsdp", "FSDP"), ("machines", "MULTI_GPU")]
)
def test_accelerate_reads_the_example_files(name, kind):
    assert load_config_from_file(str(ROOT / f"configs/accelerate/{name}.yaml")).distributed_type == kind


def test_fsdp_on_a_cpu_says_that_it_does_not_shard(moe, tmp_path):
    env = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
    assert "does not use FSDP" in fork(moe.flags(tmp_path, "--max_steps", 1), 2, script=moe.script, env=env)
