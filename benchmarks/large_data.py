"""Ten million samples in tars, and shards on a slow S3 server."""

import io
import json
import os
import subprocess
import sys
import tarfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import mean, median
from typing import Any

import psutil
from PIL import Image

from . import inputs
from .harness import ROOT, Comparison, Setup, interleave, peer

EACH, SHARDS = 10_000, 1000
FLAGS = ["--config", ROOT / "configs/contrast/cpu.yaml", "--probe_samples", 500, "--eval_every", 0]
FLAGS += ["--hold_out", "files"]  # the shards are links to one


def write_tar(path: Path, files: Mapping[str, bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(data)
            archive.addfile(info, io.BytesIO(data))


def linked_shards(scratch: Path, count: int) -> Path:
    """Links to one tar of tiny pictures, each with a .cls."""
    one, files = scratch / "one.tar", dict[str, bytes]()
    for number in range(0 if one.exists() else EACH):
        Image.new("RGB", (8, 8), (number % 256, number // 256, 0)).save(picture := io.BytesIO(), "BMP")
        files |= {f"{number:07}.bmp": picture.getvalue(), f"{number:07}.cls": str(number % 100).encode()}
    if files:
        write_tar(one, files)
    (scratch / f"{count} shards").mkdir()
    for number in range(count):
        os.link(one, scratch / f"{count} shards/{number:04}.tar")
    return scratch / f"{count} shards"


def launch(flags: Sequence[object], processes: int = 1, variables: Mapping[str, str] = {}) -> list[dict[str, float]]:
    """What each rank has measured: see `_measure`."""
    ranks = ["-m", "torch.distributed.run", "--nproc_per_node", processes, "--master_addr", "127.0.0.1"]
    command = [sys.executable, *(ranks if processes > 1 else []), "-m", "benchmarks.large_data", *FLAGS, *flags]
    output = subprocess.check_output(list(map(str, command)), cwd=ROOT, env=os.environ | variables, text=True)
    found = [json.loads(line.removeprefix("measured ")) for line in output.splitlines() if line.startswith("measured ")]
    return sorted(found, key=lambda each: each["rank"])


def index(setup: Setup) -> Iterator[Comparison]:
    few, many = (linked_shards(setup.scratch, count) for count in (1, SHARDS))

    def flags(data: Path, steps: int) -> list[object]:
        return ["--data", data, "--output_dir", data.with_name(f"{data.name} run"), "--stop_at", steps]

    (first,), _ = launch(flags(many, 1)), launch(flags(few, 1))
    notes = {"launch to first update": f"{first['start']:.0f} s", "peak memory": f"{first['peak'] / 1e9:.1f} GB"}
    yield Comparison("Indexing ten million samples", "the limit", 1, [first["index"]], [180], True, notes)

    def resume(data: Path) -> Any:
        return lambda number: launch(flags(data, 2 + number))[0]["start"]

    small, large = interleave(setup.rounds or 3, resume(few), resume(many))
    notes = {"launch to first update": f"{median(large):.1f} s against {median(small):.1f} s"}
    longer = [a - b for a, b in zip(large, small, strict=True)]
    yield Comparison(
        "Resuming with ten million, less ten thousand", "the limit", 1, longer, [10] * len(large), True, notes
    )

    small_rank, large_rank = (launch([*flags(data, 60), "--workers", 1], 2)[1] for data in (few, many))
    for who in ("own", "worker"):
        more = (large_rank[who] - small_rank[who]) / 1e6
        yield Comparison(f"Further memory in a second rank: {who}", "the limit", 1, [more], [50], True, unit="MB")


def remote(setup: Setup) -> Iterator[Comparison]:
    peer("s3fs"), peer("moto")
    from .s3_server import S3Server

    photos, shards, epochs = sorted(inputs.cut_photos(setup.scratch / "cuts", 9600, (96, 72)).glob("*/*")), 48, 5
    for number in range(shards):
        files = {path.name: path.read_bytes() for path in photos[number::shards]}
        files |= {f"{path.stem}.cls": path.parent.name.encode() for path in photos[number::shards]}
        write_tar(setup.scratch / f"shards/{number:03}.tar", files)
    size = sum(path.stat().st_size for path in (setup.scratch / "shards").iterdir())
    server, cache, most, done = S3Server(delay=0.02), setup.scratch / "cache", [0], threading.Event()
    address, limit = server.upload(setup.scratch / "shards", "bench") + f"/{{000..{shards - 1}}}.tar", size / 4

    def watch() -> None:
        while not done.wait(0.1):
            with suppress(FileNotFoundError):
                most.append(sum(path.stat().st_size for path in cache.glob("plainloop-*/*/*")))

    def data_wait(data: object, out: Path) -> float:
        flags = ["--data", data, "--output_dir", out, "--max_steps", "none", "--epochs", epochs, "--log_every", 1]
        launch([*flags, "--cache_gb", limit / 1e9, "--workers", 1], variables=variables)
        rows = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        steps = [(1 / row["samples_per_s"], row["data_wait"]) for row in rows if "data_wait" in row]
        return mean(seconds * share for seconds, share in steps) / mean(seconds for seconds, _ in steps)

    cache.mkdir()
    variables = server.variables | {"TMPDIR": str(cache), "OMP_NUM_THREADS": "1"}
    on_disk = data_wait(setup.scratch / "shards", setup.scratch / "on disk")
    threading.Thread(target=watch, daemon=True).start()
    waited = data_wait(address, setup.scratch / "on the server")
    done.set()
    server.stop()
    notes = {"from a disk": f"{on_disk:.1%}"}
    yield Comparison("Waiting for data", "the limit", 1, [100 * waited], [5], True, notes, "%")
    whole = sum(each.sent for each in server.requests if each.method == "GET" and not each.ranged) / size
    notes = {"in parts, for evaluation": f"{server.bytes_sent() / size - whole:.2f} times the data"}
    yield Comparison(
        "Downloads of each shard", "the epochs and the index", 1, [whole], [epochs + 1], True, notes, "times"
    )
    yield Comparison("The cache at its fullest", "the limit", 1, [max(most) / 1e6], [limit / 1e6], True, unit="MB")


def _private(process: psutil.Process) -> int:
    """Bytes that no other process shares, apart from files that it has only read."""
    return sum(each.private_dirty for each in process.memory_maps())


def _measure() -> None:
    import resource

    import train_contrast
    from common.run import Run

    advance, load, start, process = Run.advance, train_contrast.load_data, Run.start, psutil.Process()
    found = {"rank": int(os.environ.get("RANK", 0)), "index": 0.0}

    def timed(function: Any) -> Any:
        def call(*args: Any, **options: Any) -> Any:
            began, result = time.perf_counter(), function(*args, **options)
            found["index"] += time.perf_counter() - began
            return result

        return call

    def noted(run: Run, *args: Any, **values: Any) -> None:
        advance(run, *args, **values)
        found.setdefault("start", time.time() - process.create_time())
        if run.step == run.cfg.stop_at:
            found["own"], found["worker"] = _private(process), max(map(_private, process.children()), default=0)
            found["peak"] = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            print(f"\nmeasured {json.dumps(found)}\n", end="", flush=True)

    # `start` counts, because it works out the data's digests and writes its ledger.
    Run.advance, Run.start, train_contrast.load_data = noted, timed(start), timed(load)  # type: ignore[assignment, method-assign]
    train_contrast.main(sys.argv[1:])


if __name__ == "__main__":
    _measure()
