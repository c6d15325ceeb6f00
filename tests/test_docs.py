"""What the docs tell people to copy."""

import re

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from helpers import ROOT, assert_same_weights, fork, results


def test_the_least_recipe_learns_and_resumes_on_two_processes(tmp_path):
    script = tmp_path / "train_sine.py"
    script.write_text(re.search(r"```python\n(.*?)```", (ROOT / "docs/your-own.md").read_text(), re.DOTALL)[1])
    flags = ["--max_steps", 120, "--lr", 0.05, "--eval_every", 40, "--average_best", 2, "--workers", 0]
    flags += ["--grad_accum", 3]
    for name, extra in [("whole", []), ("broken", ["--stop_at", 50]), ("broken", []), ("broken", [])]:
        fork([*flags, "--output_dir", tmp_path / name, *extra], 2, script=script)
    assert results(tmp_path / "whole")["final"]["error"] < 0.3 * results(tmp_path / "whole")["initial"]["error"]
    assert results(tmp_path / "whole")["verdict"]["outcome"] == "better"
    assert_same_weights(tmp_path / "whole", tmp_path / "broken")


@pytest.mark.parametrize(
    ("name", "kind"), [("one_gpu", "NO"), ("ddp", "MULTI_GPU"), ("fsdp", "FSDP"), ("machines", "MULTI_GPU")]
)
def test_accelerate_reads_the_example_files(name, kind):
    assert load_config_from_file(str(ROOT / f"configs/accelerate/{name}.yaml")).distributed_type == kind


def test_fsdp_on_a_cpu_says_that_it_does_not_shard(moe, tmp_path):
    env = {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"}
    assert "does not use FSDP" in fork(moe.flags(tmp_path, "--max_steps", 1), 2, script=moe.script, env=env)
