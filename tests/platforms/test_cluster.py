"""Stop requests, two "machines" on loopback, dying processes, and the SLURM template with stand-ins for its tools."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack

import pytest
from helpers import ROOT, Launch, _free_port, assert_same_weights, fork, results, rows, saved_steps

import train_moe
from readers.images import ImageSet

STEPS = 60


@pytest.mark.parametrize("request_", ["STOP", "SIGUSR1"])
@pytest.mark.parametrize("during", ["training", "evaluation"])
def test_a_stop_request_saves_and_the_same_command_goes_on(moe, tmp_path, monkeypatch, request_, during):
    flags, out = ["--eval_every", 3, "--save_every", 0, "--batch_size", 2], tmp_path / "run"
    whole, read, finish, calls = (
        moe.run(tmp_path / "whole", *flags),
        ImageSet.__getitem__,
        train_moe.finish_gradients,
        [],
    )

    def ask(now):
        if now:
            (out / "STOP").touch() if request_ == "STOP" else signal.raise_signal(signal.SIGUSR1)

    def reading(pictures, index):
        calls.append(len(pictures))
        ask(during == "evaluation" and calls[-1] == 9 and calls.count(9) == 9 + 3)
        return read(pictures, index)

    with monkeypatch.context() as patch:
        patch.setattr(ImageSet, "__getitem__", reading)
        patch.setattr(train_moe, "finish_gradients", lambda *args: ask(during == "training") or finish(*args))
        moe.run(out, *flags)
    assert saved_steps(out) == [1 if during == "training" else 3] and calls.count(9) < 18
    assert results(out)["stopped_by"] == ("the STOP file" if request_ == "STOP" else "a signal")
    moe.run(out, *flags)
    assert_same_weights(whole, out)
    assert rows(out) == rows(whole) and results(out) == results(whole) and not (out / "STOP").exists()


def test_a_stop_file_left_for_a_queued_job_is_obeyed(moe, tmp_path):
    (moe.run(tmp_path, "--stop_at", 2) / "STOP").touch()
    assert results(moe.run(tmp_path))["step"] == 2 and (tmp_path / "STOP").exists()


def test_two_machines_survive_whatever_dies(moe, tmp_path):
    def flags(out):
        return moe.flags(out, "--max_steps", STEPS, "--save_every", 1, "--keep", 1, "--workers", 1, "--eval_every", 7)

    def machines(stack):
        shared = ["--num_machines", "2", "--main_process_ip", "127.0.0.1"]
        options = {"script": moe.script, "port": _free_port(), "forked": True}
        start = max(saved_steps(out), default=0)
        jobs = [
            stack.enter_context(Launch(flags(out), 2, launcher_flags=[*shared, "--machine_rank", rank], **options))
            for rank in "01"
        ]
        jobs[0].until(lambda: max(saved_steps(out), default=0) > start + 1)
        assert all(len(job.family()) >= 3 for job in jobs), "each machine has a launcher, a rank and a loader worker"
        return jobs, [job.process.children()[0] for job in jobs]

    whole, out = tmp_path / "whole", tmp_path / "run"
    fork(flags(whole), 2, script=moe.script)
    events = {
        "another process of this run has died": lambda ranks: ranks[0].kill(),
        "a loader worker has died": lambda ranks: ranks[1].children()[0].kill(),
        "stopped by a signal": lambda ranks: [p.send_signal(signal.SIGUSR1) for p in (ranks[1], *ranks[1].children())],
        "stopped by the STOP file": lambda ranks: (out / "STOP").touch(),
    }
    for message, event in events.items():
        with ExitStack() as stack:
            jobs, ranks = machines(stack)
            began = time.monotonic()
            event(ranks)
            statuses = [job.wait(timeout=90) for job in jobs]
        output = "".join(job.output for job in jobs)
        assert message in output and time.monotonic() - began < 90, output
        assert statuses == ([0, 0] if "stopped" in message else [1, 1]), output
        assert 1 <= len(saved_steps(out)) <= 3 and not results(out)["finished"]
    fork(flags(out), 2, script=moe.script)
    assert_same_weights(whole, out)
    assert rows(out) == rows(whole)


SRUN = """
while [[ $1 == --* ]]; do shift; done
SLURM_NODEID=1 "$@" & other=$!
SLURM_NODEID=0 "$@" && wait $other
"""
SCONTROL = 'if [[ $1 == show ]]; then printf "127.0.0.1\\nother\\n"; else echo "$@" >> "$LOG"; fi'


def sbatch(folder, out, *command, seconds=1000, variables=None, **tools):
    """Returns the status, the output, and whether the job was requeued."""
    folder.mkdir(exist_ok=True)
    for name, body in {"srun": SRUN, "scontrol": SCONTROL, **tools}.items():
        (folder / name).write_text(f"#!/bin/bash\n{body}\n")
        (folder / name).chmod(0o755)
    log = folder / "log"
    log.write_text("")
    env = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_NODELIST": "n[1-2]", "LOG": str(log)}
    env |= {"SLURM_JOB_END_TIME": str(int(time.time()) + seconds), "MIXED_PRECISION": "no", "OMP_NUM_THREADS": "1"}
    env |= {"PATH": f"{folder}:{os.path.dirname(sys.executable)}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": ""}
    env |= {"MAIN_PORT": str(_free_port()), **(variables or {})}
    command = ["bash", ROOT / "configs/slurm/train.sbatch", out, *command]
    done = subprocess.run(command, env=os.environ | env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return done.returncode, done.stdout, log.read_text() == "requeue 7\n"


def test_the_slurm_template_trains_offline_and_requeues_until_the_end(recipe, tmp_path):
    from recipes.vision.teachers import load_teacher

    load_teacher(teacher := "timm/resnet18.a1_in1k", 32)  # fills the cache
    out = tmp_path / "run"
    command = [recipe.script, *recipe.flags(out, "--teachers", teacher, "--stop_at", 3)]
    one_node = {"variables": {"SLURM_JOB_NUM_NODES": "1"}, "srun": 'while [[ $1 == --* ]]; do shift; done; "$@"'}
    status, output, requeued = sbatch(tmp_path / "bin", out, *command)
    assert (status, requeued, results(out)["step"], results(out)["processes"]) == (0, True, 3, 2), output
    status, output, requeued = sbatch(tmp_path / "bin", out, *command, **one_node)
    assert (status, requeued, results(out)["step"], results(out)["processes"]) == (0, False, 6, 1), output
    assert f"base_model:\n- {teacher}" in (out / "model/README.md").read_text()


@pytest.mark.parametrize(("data", "offline"), [("photos", 1), ("hf://datasets/owner/name/*.tar", 0)])
def test_the_slurm_template_is_online_only_for_what_needs_the_hub(data, offline, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    _, output, _ = sbatch(tmp_path / "bin", tmp_path, "x.py", "--data", data, srun='echo "offline $HF_HUB_OFFLINE"')
    assert f"offline {offline}" in output


SAVES = 'echo \'{"finished": false, "step": 5}\' > "$OUT/results.json"'


@pytest.mark.parametrize(
    ("job", "status", "requeued"),
    [
        (SAVES, 0, True),
        (f"{SAVES}; exit 1", 0, True),
        (f'{SAVES}; touch "$OUT/STOP"', 0, False),
        (f"{SAVES}; kill -TERM $PPID; exit 143", 143, False),
        ("exit 1", 1, False),
    ],
    ids=["out of time", "a crash after progress", "STOP", "scancel", "a crash at the start"],
)
def test_when_the_slurm_template_requeues(tmp_path, job, status, requeued):
    found = sbatch(tmp_path / "bin", tmp_path, "x.py", srun=f'OUT="{tmp_path}"; echo "$@"; {job}')
    assert (found[0], found[2]) == (status, requeued)
    assert 690 <= int(found[1].partition("--time_limit ")[2].partition("s")[0]) <= 700


@pytest.mark.parametrize(("reason", "requeued"), [("TimeLimit", True), ("None", False)])
def test_sigterm_at_the_time_limit_requeues_without_waiting_for_the_run_to_end(tmp_path, reason, requeued):
    """SLURM would kill the job's script together with a run that hangs."""
    scontrol = SCONTROL.replace(
        'printf "', f'[[ $2 == job ]] && echo "   JobState=COMPLETING Reason={reason}" || printf "'
    )
    waits = 'for _ in {1..20}; do [[ -s $LOG ]] && echo "requeued while alive" && break; sleep 0.1; done'
    srun = f'OUT="{tmp_path}"; sleep 0.2; {SAVES}; kill -TERM $PPID; {waits}'
    _, output, again = sbatch(tmp_path / "bin", tmp_path, "x.py", srun=srun, scontrol=scontrol)
    assert again == ("requeued while alive" in output) == requeued


@pytest.mark.parametrize(
    ("nodes", "config", "wanted", "unwanted"),
    [
        (1, None, "python x.py", "accelerate launch"),  # which would kill it 5 s after SIGTERM
        (2, None, "--multi_gpu", "--config_file"),
        (2, "ddp", "--multi_gpu", "FSDP"),
        (2, "fsdp", "--config_file", "--multi_gpu"),
    ],
)
def test_how_the_slurm_template_launches(tmp_path, nodes, config, wanted, unwanted):
    if config:
        (tmp_path / "accelerate").mkdir()
        shutil.copy(ROOT / f"configs/accelerate/{config}.yaml", tmp_path / "accelerate/default_config.yaml")
    variables = {"SLURM_JOB_NUM_NODES": str(nodes), "HF_HOME": str(tmp_path)}
    _, output, _ = sbatch(tmp_path / "bin", tmp_path, "x.py", variables=variables, srun='echo "$@"')
    assert wanted in output and unwanted not in output
