"""A job that cannot use the GPUs or the network that it was given."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ROOT, launch

from common import hardware
from common.errors import UsageError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="about Linux clusters")


@pytest.fixture
def job(monkeypatch, tmp_path):
    """Sets a job's variables, on a machine whose driver is too old for this PyTorch."""
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho '535.104.05, Tesla V100'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    for name in (*hardware._GRANTS, "ACCELERATE_USE_CPU"):
        monkeypatch.delenv(name, raising=False)
    return lambda variables: [monkeypatch.setenv(*pair.split("=")) for pair in variables.split()]


@pytest.mark.parametrize(
    "variables",
    ["SLURM_GPUS_ON_NODE=4", "SLURM_JOB_GPUS=0", "CUDA_VISIBLE_DEVICES=0", "NVIDIA_VISIBLE_DEVICES=GPU-1a2b"],
)
def test_a_job_that_was_given_gpus_stops(job, moe, tmp_path, variables):
    job(variables)
    with pytest.raises(UsageError) as refused:
        moe.run(tmp_path / "run")
    assert all(part in str(refused.value) for part in (variables, "535.104.05, Tesla V100", torch.__version__))
    assert (torch.version.cuda or "without CUDA") in str(refused.value) and not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("variables", "warned"),
    [
        ("", True),
        ("SLURM_GPUS_ON_NODE=0 CUDA_VISIBLE_DEVICES=NoDevFiles", True),
        ("NVIDIA_VISIBLE_DEVICES=all", True),
        ("SLURM_GPUS_ON_NODE=4 CUDA_VISIBLE_DEVICES=", False),
        ("SLURM_GPUS_ON_NODE=4 ACCELERATE_USE_CPU=1", False),
    ],
)
def test_other_launches_use_the_cpu(job, capsys, variables, warned):
    job(variables)
    assert hardware.use_cpu(1)
    assert ("cannot use this machine's GPU" in capsys.readouterr().out) == warned


def test_the_remedy_survives_the_launcher_which_overwrites_it(moe, tmp_path):
    env = {"CUDA_VISIBLE_DEVICES": "0", "ACCELERATE_USE_CPU": "1"}
    assert "1 process on cpu" in launch(moe.flags(tmp_path, "--max_steps", 1), script=moe.script, env=env)


def test_a_card_that_this_build_has_no_kernels_for(job, monkeypatch):
    def ones(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nSearch for...")

    monkeypatch.setattr(torch, "ones", ones)
    with pytest.raises(UsageError, match=r"no kernel image .* Tesla V100\. PyTorch: "):
        hardware.try_out(torch.device("cuda"))


# Two machines, each in a network of its own, joined by a cable. Each one's name resolves to its own loopback.
TWO_MACHINES = """
set -e
hostname localhost
unshare --net sh -c 'touch "$0/up"; until ip link show second >/dev/null 2>&1; do sleep 0.05; done
    ip address add 10.9.0.2/24 dev second; ip link set second up; ip link set lo up; RANK=1 exec "$@"' "$0" "$@" &
until [ -e "$0/up" ]; do sleep 0.05; done
ip link add first type veth peer name second netns $!
ip address add 10.9.0.1/24 dev first; ip link set first up; ip link set lo up
RANK=0 "$@"
wait $!
"""
MEETS = """
from common.config import RunConfig
from common.hardware import make_accelerator
from common.ranks import gather_objects

ranks = gather_objects(make_accelerator(RunConfig(data="none", output_dir="none")).process_index)
print(f"met {ranks}")  # in one piece, as both write to the same pipe
"""


def test_machines_whose_names_resolve_to_loopback_meet(tmp_path):
    confined = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]
    trial = [*confined, "ip", "link", "add", "first", "type", "veth", "peer", "name", "second"]
    if not shutil.which("unshare") or subprocess.run(trial, capture_output=True).returncode:
        pytest.skip("needs network namespaces and iproute2")
    env = {"MASTER_ADDR": "10.9.0.1", "MASTER_PORT": "29500", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1"}
    env |= {"LOCAL_RANK": "0", "ACCELERATE_USE_CPU": "1"}
    command = [*confined, "sh", "-c", TWO_MACHINES, tmp_path, sys.executable, "-c", MEETS]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True, timeout=120)
    assert done.stdout.count("met [0, 1]") == 2, done.stdout + done.stderr
