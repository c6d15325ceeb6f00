"""Tiny models and pictures, and ways to run the recipes on them: in this process or for real."""

import csv
import importlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from forking import Forked
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file

ROOT = Path(__file__).parent.parent
SOURCE = [
    *ROOT.glob("*.py"),
    *(path for name in ("common", "readers", "recipes") for path in (ROOT / name).rglob("*.py")),
]
# A toy run may well be no better than its start, and equal exports of step 0 would show nothing.
LAST = ("--export", "last")
SCRIPT = ROOT / "train_distill.py"
TINY_VIT = ["--student", "test_vit", "--student_args", "patch_size=8", "embed_dim=32", "depth=2", "qkv_bias=false"]
TINY_CNN = ["--student", "test_resnet", "--student_args"]


def picture(path, seed=0, size=(48, 40), colour=(200, 40, 40)):
    rng = np.random.RandomState(seed)
    image = Image.fromarray(rng.randint(0, 255, (5, 5, 3), dtype=np.uint8)).resize(size, Image.Resampling.BILINEAR)
    x, y = rng.randint(0, 12, 2)
    ImageDraw.Draw(image).ellipse([x, y, x + 30, y + 28], fill=colour)
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return path


def make_photos(root, per_class, seed=0):
    for k, (name, colour) in enumerate({"red": (220, 30, 30), "green": (30, 200, 30), "blue": (30, 30, 220)}.items()):
        for i in range(per_class):
            picture(root / name / f"{i}.jpg", seed * 1000 + k * 100 + i, colour=colour)
    return root


def scene(seed, size=(60, 40)):
    """A picture and its mask: dark (0), a red box (1) and a green disc (2), under a white row that is ignored."""
    x, y, other = np.random.RandomState(seed).randint(2, min(size) // 2, 3)
    image, mask = Image.new("RGB", size, (30, 30, 60)), Image.new("L", size)
    for canvas, fills in [(image, [(220, 30, 30), (30, 200, 30), "white"]), (mask, [1, 2, 255])]:
        draw = ImageDraw.Draw(canvas)
        draw.rectangle([x, y, x + 16, y + 18], fill=fills[0])
        draw.ellipse([size[0] - other - 20, other, size[0] - other, other + 20], fill=fills[1])
        draw.line([0, 0, size[0], 0], fill=fills[2])
    return image, mask


def make_scenes(root, count, seed=0):
    """Every third picture is upright."""
    for i in range(count):
        for folder, image in zip(("images", "masks"), scene(seed + i, (60, 40) if i % 3 else (44, 56)), strict=True):
            (root / folder).mkdir(parents=True, exist_ok=True)
            image.save(root / folder / f"{i}.png")
    return root


def save_timm(folder, architecture, size, std=0.5, **model_args):
    import timm

    model = timm.create_model(architecture, num_classes=0, **model_args)
    with torch.no_grad():  # fresh norms and zeroed residual branches would hide mistakes
        for parameter in model.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))
    pixels = {"input_size": [3, size, size], "mean": [0.5, 0.4, 0.3], "std": [std] * 3, "crop_pct": 1.0}
    config = {"architecture": architecture, "num_classes": 0, "model_args": model_args, "pretrained_cfg": pixels}
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(model.state_dict(), folder / "model.safetensors", metadata={"format": "pt"})
    return str(folder)


class Recipe:
    """train_distill.py at toy size: 60 pictures, 5 steps an epoch. Later flags override earlier ones."""

    script = SCRIPT

    def __init__(self, photos, teachers):
        self.photos, self.teachers = photos, teachers

    def flags(self, out, *extra):
        flags = ["--data", self.photos, "--output_dir", out, "--teachers", *self.teachers, *TINY_VIT]
        flags += ["--image_size", 32, "--batch_size", 12, "--max_steps", 6, "--lr", 1e-3, "--workers", 0]
        flags += ["--calibration_samples", 30, "--log_every", 1, "--save_every", 2, "--eval_every", 0, *LAST, *extra]
        return [str(flag) for flag in flags]

    def run(self, out, *extra):
        call(*self.flags(out, *extra), script=self.script)
        return out


class ContrastRecipe(Recipe):
    """train_contrast.py at the same size."""

    script = ROOT / "train_contrast.py"
    VIT = ("--backbone", "test_vit", "--backbone_args", "patch_size=8", "embed_dim=32", "depth=1", "qkv_bias=false")

    def flags(self, out, *extra):
        flags = ["--data", self.photos, "--output_dir", out, "--backbone", "test_resnet", "--small_stem", "false"]
        flags += ["--image_size", 32, "--batch_size", 12, "--max_steps", 6, "--negatives", 25, "--head_width", 48]
        flags += [
            "--distortions",
            2,
            "--workers",
            0,
            "--log_every",
            1,
            "--save_every",
            2,
            "--eval_every",
            0,
            *LAST,
            *extra,
        ]
        return [str(flag) for flag in flags]


class MoeRecipe(Recipe):
    """train_moe.py at the same size: a two-stage Swin with four experts in two blocks."""

    script = ROOT / "train_moe.py"
    SWIN = ("--model_args", "embed_dim=8", "depths=[2,2]", "num_heads=[1,2]", "window_size=2", "mlp_ratio=2")
    SWIN += ("qkv_bias=false",)  # a key's bias has no true gradient, and Adam would amplify its rounding noise
    # Nothing that depends on how the batch is divided.
    EXACT = ("--noise", 0, "--capacity_factor", 0, "--balance", "off", "--drop_path", 0, "--expert_dropout", 0)
    EXACT += ("--mixup", 0, "--cutmix", 0, "--erasing", 0)

    def flags(self, out, *extra):
        flags = ["--data", self.photos, "--output_dir", out, *self.SWIN, "--image_size", 16, "--experts", 4]
        flags += ["--batch_size", 12, "--max_steps", 6, "--lr", 1e-3, "--init_std", 0.2, "--workers", 0]
        flags += ["--log_every", 1, "--save_every", 2, "--eval_every", 0, *LAST, *extra]
        return [str(flag) for flag in flags]


class AvRecipe(Recipe):
    """train_av.py on 21 videos. It relabels before steps 0, 2 and 4."""

    script = ROOT / "train_av.py"

    def flags(self, out, *extra):
        flags = ["--data", self.photos, "--output_dir", out, "--video_model", "small", "--audio_model", "small"]
        flags += ["--width", 16, "--frames", 4, "--fps", 10, "--image_size", 16, "--audio_seconds", 0.3]
        flags += ["--sample_rate", 8000, "--mel_bands", 16]
        if "--supervised" not in extra:
            flags += ["--clusters", 3, "--heads", 2, "--rounds", 4, "--round_power", 1, "--retrieval_clips", 2]
        flags += ["--bn_warmup", 3, "--batch_size", 7, "--max_steps", 6, "--optimizer", "adamw"]
        flags += ["--warmup_epochs", 1, "--audio_mask", 0.1, "--motion_only", "--workers", 0]
        flags += ["--log_every", 1, "--save_every", 2, "--eval_every", 0, *LAST, *extra]
        return [str(flag) for flag in flags]


class AsrRecipe(Recipe):
    """train_asr.py with a tiny model on 24 generated utterances."""

    script = ROOT / "train_asr.py"

    def flags(self, out, *extra):
        flags = ["--data", self.photos, "--output_dir", out, "--model", self.teachers[0], "--batch_seconds", 3]
        flags += ["--max_steps", 6, "--lr", 1e-3, "--workers", 0, "--log_every", 1, "--save_every", 2]
        return [str(flag) for flag in [*flags, "--eval_every", 0, *LAST, *extra]]


class FinetuneRecipe(Recipe):
    """train_finetune.py on a tiny CNN. `teachers` are a ViT and that CNN."""

    script = ROOT / "train_finetune.py"
    TASK = ()

    def flags(self, out, *extra):
        flags = ["--data", self.photos, "--output_dir", out, "--model", self.teachers[1], "--image_size", 32]
        flags += ["--batch_size", 12, "--max_steps", 6, "--probe_samples", 60, "--workers", 0, *self.TASK]
        return [str(flag) for flag in [*flags, "--log_every", 1, "--save_every", 2, "--eval_every", 0, *LAST, *extra]]


class SegmentRecipe(FinetuneRecipe):
    TASK = ("--task", "segment", "--decoder_width", 16, "--image_size", 64, "--batch_size", 6)


def call(*flags, script=SCRIPT):
    return importlib.import_module(script.stem).main([str(flag) for flag in flags])


def table(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


class Launch:
    """Real processes under `accelerate launch`; with `processes=None`, under plain `python`.

    `forked` ones start many seconds sooner: see forking.py. The first process calls `prepare` before anything else.
    """

    def __init__(
        self,
        flags,
        processes=1,
        script=SCRIPT,
        launcher_flags=(),
        gpu=False,
        env=None,
        port=None,
        forked=False,
        prepare=None,
    ):
        _skip_on_windows()
        arguments = []
        if processes:
            arguments += ["-m", "accelerate.commands.launch", "--num_processes", str(processes), *launcher_flags]
            arguments += ["--main_process_port", str(port or _free_port()), *(["--multi_gpu"] if processes > 1 else [])]
        arguments += [str(script), *map(str, flags)]
        cpu = {} if gpu else {"CUDA_VISIBLE_DEVICES": ""}
        environment = _environment({"PYTHONPATH": _python_path()} | cpu | (env or {}))
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        if forked:
            self.process = Forked(arguments, environment, self._log.name, prepare)
        else:
            self.process = psutil.Popen(
                [sys.executable, *arguments],
                env=environment,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=prepare,
            )
        self._family = {self.process}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.send(signal.SIGKILL)
        self.process.wait()

    @property
    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def family(self):
        """The launcher, its ranks and their loader workers. Orphans count only if an earlier call has seen them."""
        with suppress(psutil.NoSuchProcess):
            self._family.update(self.process.children(recursive=True))
        return [process for process in self._family if _alive(process)]

    def send(self, number):
        for process in self.family():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def until(self, condition, timeout=300):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.process.poll() is None, f"ended too soon:\n{self.output}"
            assert time.monotonic() < deadline, f"timed out:\n{self.output}"
            time.sleep(0.001)

    def wait(self, timeout=500):
        """The exit status, once no process is left."""
        self.family()
        status, deadline = self.process.wait(timeout), time.monotonic() + 60
        while self.family():
            assert time.monotonic() < deadline, f"left processes behind:\n{self.output}"
            time.sleep(0.05)
        return status


def launch(flags, processes=1, status=0, **options):
    with Launch(flags, processes, **options) as job:
        assert job.wait() == status, job.output
        return job.output


def fork(flags, processes=1, status=0, script=SCRIPT, env=None):
    """Real ranks without a launcher, which start in no time: see forking.py."""
    _skip_on_windows()
    shared = {"CUDA_VISIBLE_DEVICES": ""} | (env or {})
    if processes > 1:
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(_free_port())}
        shared |= {"WORLD_SIZE": str(processes), "LOCAL_WORLD_SIZE": str(processes)}
    with tempfile.NamedTemporaryFile("r", errors="replace") as log:
        ranks = []
        for rank in range(processes):
            own = {"RANK": str(rank), "LOCAL_RANK": str(rank)} if processes > 1 else {}
            ranks.append(Forked([str(script), *map(str, flags)], _environment(shared | own), log.name))
        deadline = time.monotonic() + 500
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes) and time.monotonic() < deadline:
            time.sleep(0.02)
        for rank in ranks:  # as a launcher does once one rank has failed
            with suppress(psutil.NoSuchProcess):
                rank.kill()
            rank.wait()
        output = log.read()
    assert next(filter(None, codes), None if None in codes else 0) == status, output
    return output


def kill_and_resume(flags, out, after, script):
    """On two processes: kill the run in `out` once it has saved step `after`, then run it to its end."""
    with Launch(flags, 2, script=script, forked=True) as job:
        job.until(lambda: max(saved_steps(out), default=0) >= after)
        job.send(signal.SIGKILL)
        job.wait()
    assert not results(out)["finished"]
    assert "resuming from step" in fork(flags, 2, script=script)


def _environment(changes):
    """A change to None removes the variable."""
    variables = os.environ | {"OMP_NUM_THREADS": "1"} | changes
    return {name: value for name, value in variables.items() if value is not None}


def _skip_on_windows():
    if sys.platform == "win32":
        pytest.skip("needs forks and signals")


def _python_path():
    return os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))


def _alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def results(out):
    return json.loads((out / "results.json").read_text())


def rows(out):
    """metrics.jsonl without the timings."""
    parsed = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in row.items() if k not in ("samples_per_s", "data_wait")} for row in parsed]


def saved_steps(out):
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/step-*") if path.name[5:].isdigit())


def exported(out):
    files = [out / "model/model.safetensors", *out.glob("model/projectors.*"), *out.glob("model/segmenter.*")]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def assert_same_weights(a, b, atol=0.0):
    torch.testing.assert_close(exported(a), exported(b), atol=atol, rtol=atol)


def snapshot(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.suffix != ".lock"
    }
