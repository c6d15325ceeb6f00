"""configs/slurm/train.sbatch under real SLURM, on one node and on two. Only `make check-slurm` runs this."""

import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import ROOT, assert_same_weights, fork, results, saved_steps

SLOW = Path(__file__).with_name("slow.py")
FLAGS = ["--data", "unused", "--max_steps", "400", "--batch_size", "8", "--workers", "0", "--save_every", "0"]
on_one_node_and_two = pytest.mark.parametrize("nodes", [1, 2])


def slurm(*command, **options):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True, **options).stdout.strip()


class Job:
    def __init__(self, folder, nodes, *flags, minutes=10, margin=20, **env):
        self.folder, self.out, self.nodes = folder, folder / "run", nodes
        env = {"ACCELERATE_USE_CPU": "1", "MIXED_PRECISION": "no", "MARGIN_SECONDS": str(margin)} | env
        env |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HF_HOME": str(folder)}
        asked = ["--nodes", nodes, "--gpus-per-node", 1, "--cpus-per-task", 2, "--time", minutes]
        command = [ROOT / "configs/slurm/train.sbatch", self.out, SLOW, *FLAGS, *flags]
        self.id = slurm("sbatch", "--parsable", "--output", folder / "log", *asked, *command, env=os.environ | env)

    def __getitem__(self, field):
        return re.search(rf"\b{field}=(\S+)", slurm("scontrol", "show", "job", self.id))[1]

    @property
    def log(self):
        return (self.folder / "log").read_text() if (self.folder / "log").exists() else ""

    @property
    def step(self):
        return int((self.folder / "step").read_text() or 0) if (self.folder / "step").exists() else 0

    def set(self, *controls):
        for name in ("slow_save", "stuck", "deaf", "hurry"):
            (self.folder / name).touch() if name in controls else (self.folder / name).unlink(missing_ok=True)

    def until(self, condition, timeout=300):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"{self['JobState']}:\n{self.log}"
            time.sleep(0.5)

    def training(self):
        self.until(lambda: self.step >= 3)
        return self

    def ends(self, state, restarts=0):
        self.until(lambda: self["JobState"] not in ("PENDING", "RUNNING", "COMPLETING"))
        time.sleep(3)  # a late requeue would show
        assert (self["JobState"], int(self["Restarts"])) == (state, restarts), self.log

    def is_requeued_and_ends_as_if_unbroken(self):
        self.until(lambda: self["Restarts"] == "1" and self["JobState"] == "RUNNING")
        (saved, *_) = reversed(saved_steps(self.out))
        self.set("hurry")
        self.ends("COMPLETED", restarts=1)
        assert saved > 0 and f"resuming from step {saved}" in self.log
        (self.folder / "whole").mkdir()
        (self.folder / "whole/hurry").touch()
        fork([*FLAGS, "--output_dir", self.folder / "whole/run"], self.nodes, script=SLOW)
        assert_same_weights(self.folder / "whole/run", self.out)


@pytest.fixture(autouse=True)
def submit(tmp_path):
    if not os.environ.get("SLURM_CONF") or "127.0.0.1" not in slurm("sinfo", "--noheader", "--Node"):
        pytest.fail("these checks cancel and preempt jobs, so they run only on a private SLURM: make check-slurm")
    jobs = []
    yield lambda *args, **options: jobs.append(Job(tmp_path, *args, **options)) or jobs[-1]
    for job in jobs:
        subprocess.run(["scancel", "--quiet", job.id])


@on_one_node_and_two
def test_the_time_limit(submit, nodes):
    job = submit(nodes, minutes=2, margin=50)
    job.is_requeued_and_ends_as_if_unbroken()
    assert "stopped by the time limit" in job.log and "DUE TO TIME LIMIT" not in job.log


@on_one_node_and_two
def test_an_overrun(submit, nodes):
    job = submit(nodes, minutes=2).training()
    job.set("stuck")
    job.is_requeued_and_ends_as_if_unbroken()
    assert "DUE TO TIME LIMIT" in job.log


@on_one_node_and_two
def test_an_overrun_that_has_to_be_killed(submit, nodes):
    job = submit(nodes, "--save_every", 2, minutes=2).training()
    job.set("deaf")
    job.is_requeued_and_ends_as_if_unbroken()


@on_one_node_and_two
def test_scancel_during_a_slow_save(submit, nodes):
    job = submit(nodes, "--save_every", 6).training()
    job.set("slow_save")
    job.until(lambda: job.step == 5)
    time.sleep(1)
    assert saved_steps(job.out) == []
    slurm("scancel", job.id)
    job.ends("CANCELLED")
    assert saved_steps(job.out) == [6] and results(job.out)["stopped_by"] == "a signal"


@on_one_node_and_two
def test_the_stop_file(submit, nodes):
    job = submit(nodes).training()
    (job.out / "STOP").touch()
    job.ends("COMPLETED")
    assert results(job.out)["stopped_by"] == "the STOP file" and results(job.out)["step"] >= 3


@on_one_node_and_two
@pytest.mark.parametrize("whom", [[], ["--batch"]], ids=["the tasks", "the job script"])
def test_sigusr1(submit, nodes, whom):
    job = submit(nodes).training()
    slurm("scancel", "--signal", "USR1", *whom, job.id)
    job.is_requeued_and_ends_as_if_unbroken()
    assert "stopped by a signal" in job.log


@on_one_node_and_two
def test_preemption(submit, nodes):
    """Where SLURM has no partition that preempts, `scontrol requeue` does to the job what preemption would."""
    job = submit(nodes).training()
    if "urgent" in slurm("sinfo", "--noheader"):
        slurm("srun", "--partition", "urgent", "--nodes", 2, "--exclusive", "true")
        assert "PREEMPTION" in job.log
    else:
        slurm("scontrol", "requeue", job.id)
    job.is_requeued_and_ends_as_if_unbroken()
    assert "stopped by a signal" in job.log


@on_one_node_and_two
def test_gpus_that_cannot_be_used_fail_the_job(submit, nodes):
    job = submit(nodes, ACCELERATE_USE_CPU="0")
    job.ends("FAILED")
    assert "this job was given GPUs" in job.log and not job.out.exists()


@on_one_node_and_two
def test_an_fsdp_configuration_is_kept(submit, nodes):
    job = submit(nodes, ACCELERATE_CONFIG=str(ROOT / "configs/accelerate/fsdp.yaml"))
    job.set("hurry")
    job.ends("COMPLETED")
    assert job.log.count("\nFSDP was asked for") == nodes and results(job.out)["processes"] == nodes
