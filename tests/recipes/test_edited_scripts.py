"""A script that was copied and edited, and the one of docs/your-own.md: nothing is silently frozen, lost or ignored."""

import importlib.util
import re
import sys

import pytest
import torch
from helpers import ROOT, assert_same_weights, fork, results, snapshot
from safetensors.torch import load_file

from common.errors import UsageError


def edited(source, path, monkeypatch, *changes):
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, path.stem, module)
    spec.loader.exec_module(module)
    return lambda *flags: module.main(list(map(str, flags)))


BLOCKS = "        self._no_split_modules = parameters.block_names(self)\n"
WEIGHT = "        self.log_weight = nn.Parameter(torch.zeros(()))\n"
# Where each script's loss goes backward. The weight is used there, and not in the model's forward pass.
BACKWARD = {
    "recipe": "kept_loss * passes / cfg.batch_size",
    "contrast": "loss * passes",
    "finetune": "loss * passes",
    "av": "loss * passes",
    "moe": "(both[0] + cfg.balance_weight * both[1]) * passes",
}


def with_a_loss_weight(name, recipe, tmp_path, monkeypatch):
    loss = BACKWARD[name]
    weighted = f"backward((-network.log_weight).exp() * {loss} + 1e-3 * network.log_weight)"
    changes = BLOCKS, BLOCKS + WEIGHT, f"backward({loss})", weighted
    return edited(recipe.script.read_text(), tmp_path / "weighted.py", monkeypatch, *changes)


@pytest.mark.parametrize("name", BACKWARD)
def test_a_learned_loss_weight_trains_and_is_stored(name, request, tmp_path, monkeypatch):
    recipe, run = request.getfixturevalue(name), tmp_path / "run"
    main = with_a_loss_weight(name, recipe, tmp_path, monkeypatch)
    assert main(*recipe.flags(run, "--max_steps", 2))["finished"]
    learned = load_file(run / "checkpoints/step-2/model.safetensors")["log_weight"]
    assert learned != 0
    if name != "contrast":  # whose export is its backbone alone
        stored = [load_file(file).get("log_weight") for file in run.glob("model/*.safetensors")]
        assert [x for x in stored if x is not None] == [learned]
    main("--output_dir", run, "--eval_only")
    plain = recipe.run(tmp_path / "plain", "--max_steps", 1)
    for number, (source, start) in enumerate([(plain, 0), (run / "checkpoints/step-2", learned)]):
        main(*recipe.flags(tmp_path / f"next-{number}", "--max_steps", 1, "--lr", 0, "--init_from", source))
        assert load_file(tmp_path / f"next-{number}/checkpoints/step-1/model.safetensors")["log_weight"] == start


@pytest.mark.parametrize("processes", [2, 3])
def test_it_trains_alike_on_several_processes(processes, recipe, tmp_path, monkeypatch):
    with_a_loss_weight("recipe", recipe, tmp_path, monkeypatch)(*recipe.flags(tmp_path / "one", "--max_steps", 2))
    fork(recipe.flags(tmp_path / "more", "--max_steps", 2), processes, script=tmp_path / "weighted.py")
    one, more = (load_file(tmp_path / name / "model/projectors.safetensors")["log_weight"] for name in ("one", "more"))
    torch.testing.assert_close(one, more, atol=1e-5, rtol=0)


@pytest.fixture
def own(tmp_path, monkeypatch):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs/your-own.md").read_text(), re.DOTALL)[1]
    return lambda *changes: edited(source, tmp_path / "own.py", monkeypatch, *changes)


@pytest.mark.parametrize("flags", [["--eval_only"], ["--predict", "photos"], ["--predict", "x", "--predict_to", "out"]])
def test_an_action_that_the_script_lacks_changes_nothing(flags, own, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    main = own()
    main("--output_dir", "run", "--max_steps", 4, "--save_every", 2)
    before = snapshot(tmp_path)
    with pytest.raises(UsageError, match=f"does not offer {flags[0]}"):
        main("--output_dir", "run", *flags)
    assert snapshot(tmp_path) == before and not (tmp_path / "out").exists()


def test_a_start_or_a_freeze_that_the_script_passes_over_is_refused(own, tmp_path):
    main = own()
    main("--output_dir", tmp_path / "run", "--max_steps", 4)
    for flag, value in {"--init_from": tmp_path / "run", "--freeze": "0"}.items():
        with pytest.raises(UsageError, match=f"does not offer {flag}"):
            main("--output_dir", tmp_path / "next", "--max_steps", 4, flag, value)
    prepare = "    model, optimizer = accelerator.prepare("
    start = (
        "    from common.exports import starting_weights\n    model.load_state_dict(starting_weights(cfg.init_from))\n"
    )
    own(prepare, start + prepare)("--output_dir", tmp_path / "next", "--max_steps", 1, "--init_from", tmp_path / "run")
    assert results(tmp_path / "next")["initial"] == results(tmp_path / "run")["final"]


def test_a_parameter_outside_the_model_is_refused_before_it_trains(own, tmp_path):
    main = own("AdamW(model.parameters(),", "AdamW([*model.parameters(), torch.nn.Parameter(torch.ones(3))],")
    with pytest.raises(UsageError, match=r"shape \[3\] that no checkpoint would hold"):
        main("--output_dir", tmp_path / "run", "--max_steps", 2)


def test_a_scripts_own_predictions_arrive_when_the_run_is_left(own, tmp_path):
    own()("--output_dir", tmp_path / "run", "--max_steps", 1)
    main = own("        train(cfg, run)\n", '        (run.predictions_dir / "sine.txt").write_text(cfg.predict)\n')
    for source in ("a", "b"):
        main("--output_dir", tmp_path / "run", "--predict", source, "--predict_to", tmp_path / "out")
    assert [path.read_text() for path in sorted(tmp_path.glob("out/**/sine.txt"))] == ["a", "b"]


def test_a_resume_on_three_processes_is_exact(recipe, tmp_path):
    """From three on, the order of the gradients' sum depends on how DDP has grouped them."""
    for name, stop in [("whole", []), ("broken", ["--stop_at", 2]), ("broken", [])]:
        fork(recipe.flags(tmp_path / name, "--max_steps", 4, *stop), 3)
    assert_same_weights(tmp_path / "broken", tmp_path / "whole")
