"""The GPU check's whole logic, on a CPU."""

import json
import os
import time
from functools import partial

import pytest
from helpers import ROOT, fork

from benchmarks import check_gpu
from benchmarks.check_gpu import Case, Results, run_cases


def test_from_the_command_line_to_the_results(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(check_gpu.NEEDS, "av", ["av", "no_such_package"])
    monkeypatch.setenv("HF_HOME", str(tmp_path / "an empty cache"))
    with pytest.raises(SystemExit) as ended:
        check_gpu.main(["distill", "moe", "av", "--toy", "--modes", "bf16", "--json", str(tmp_path / "found.json")])
    assert ended.value.code == 0, capsys.readouterr().out
    found = json.loads((tmp_path / "found.json").read_text())["results"]
    correctness, speed = ["distill bf16", "moe bf16", "av bf16"], ["bf16 rate", "distill speed", "expert layer"]
    assert sorted(list(found)[:3]) == sorted(correctness) and list(found)[3:] == [*speed, "moe speed", "av speed"]
    assert found["distill bf16"] == found["moe bf16"] == {}
    assert found["av bf16"] == found["av speed"] == {"skipped": "needs no_such_package: pip install it"}
    assert found["distill speed"]["goals_met"].keys() == {"data_wait", "share_of_bf16_rate"}
    # By hand, for 16 pictures. The teacher: 5 tokens, 6 blocks. The student: 17 tokens, 2 blocks, forward and backward.
    blocks = 16 * 2 * 10 * 64**2 * (5 * 6 + 3 * 17 * 2) / 1e12
    assert blocks < found["distill speed"]["tflop_per_step"] < 2 * blocks  # the projectors come on top
    assert found["expert layer"]["times_dense"] > 1 and found["moe speed"]["samples_per_s"] > 0


@pytest.mark.long
def test_the_cases_for_workers_and_for_two_gpus(tmp_path):
    results = Results(tmp_path / "found.json", "a CPU")
    run_cases(check_gpu.correctness_cases(check_gpu.RECIPES, ["workers", "ddp"]), 1, time.monotonic() + 900, results)
    assert list(results.found.values()) == [{}] * 8


def test_the_share_of_the_cards_rate_and_the_goals(tmp_path):
    results = Results(tmp_path / "found.json", "a card")
    results.add("bf16 rate", {"tflops": 600.0})
    results.add("distill speed", {"tflop_per_step": 24.0, "step_ms": 100.0, "data_wait": 0.04})
    results.add("distill speed, compiled", {"step_ms": 80.0, "data_wait": 0.06})
    results.add("expert layer", {"times_dense": 1.3})
    _, plain, compiled, experts = results.found.values()
    assert [plain["share_of_bf16_rate"], compiled["share_of_bf16_rate"]] == pytest.approx([0.4, 0.5])
    assert plain["goals_met"] == {"data_wait": True, "share_of_bf16_rate": False}
    assert compiled["goals_met"] == {"data_wait": False, "share_of_bf16_rate": True}
    assert experts["goals_met"] == {"times_dense": False}


def misbehave(how, file, _folder):
    if how == "raises":
        raise ValueError("no good")
    if how == "dies":
        os._exit(9)
    if how == "hangs":
        time.sleep(600)
    return {"saved_before": list(json.loads(file.read_text())["results"])}


def test_it_goes_on_past_failures_saves_at_once_and_keeps_its_time(tmp_path):
    results = Results(file := tmp_path / "found.json", "a card")
    cases = [Case(how, partial(misbehave, how, file)) for how in ("raises", "dies", "works", "hangs", "comes late")]
    run_cases(cases[:3], 1, time.monotonic() + 300, results)
    run_cases(cases[3:], 1, time.monotonic() + 1, results)
    assert json.loads(file.read_text())["results"] == {
        "raises": {"error": "ValueError: no good"},
        "dies": {"error": "died with status 9"},
        "works": {"saved_before": ["raises", "dies"]},
        "hangs": {"error": "not done when the time was up"},
        "comes late": {"skipped": "out of time: raise --minutes, or name fewer recipes"},
    }


ONE_CASE = """
import pathlib, sys
sys.path.append({programs!r})
from sharding import shard_on_a_cpu_mesh
from accelerate import Accelerator
from benchmarks._gpu_cases import correctness
from common.run.saver import Saver

shard_on_a_cpu_mesh()
def check(name):
    print(name, correctness("moe", "fsdp", pathlib.Path(sys.argv[1], name)))
check("sound")
Saver.restore = lambda *_: None
Accelerator.autocast = lambda *_: __import__("torch").autocast("cpu", enabled=False)
check("broken")
"""


def test_the_fsdp_case_notices_a_wrong_precision_and_a_broken_resume(tmp_path):
    (tmp_path / "case.py").write_text(ONE_CASE.format(programs=str(ROOT / "tests/programs")))
    output = fork([tmp_path], script=tmp_path / "case.py")
    assert "sound {}" in output
    assert """broken {'error': "layers compute in ['torch.float32']; the resumed run ends elsewhere"}""" in output
