"""python -m benchmarks [NAME ...]: run the comparisons, print each median ratio with its range, and save JSON."""

import argparse
import importlib
import os
import tempfile
from dataclasses import asdict
from pathlib import Path
from statistics import median

BENCHMARKS = {
    "views": "augmentation.two_views",
    "reiqa": "augmentation.quality_pairs",
    "moco": "moco.moco",
    "experts": "experts.expert_layer",
    "sinkhorn": "video.labelling",
    "clips": "video.clips",
    "speech": "speech.fine_tuning",
    "bookkeeping": "bookkeeping.bookkeeping",
    "saving": "saving.saving",
    "growth": "growth.growth",
    "index": "large_data.index",
    "remote": "large_data.remote",
    "distill": "distillation.distillation",
    "race": "race.race",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {' '.join(BENCHMARKS)}")
    parser.add_argument("--data", type=Path, default=os.environ.get("PLAINLOOP_TEST_DATA"), help="real data sets")
    parser.add_argument("--rounds", type=int, help="in place of each benchmark's own number")
    parser.add_argument("--json", type=Path, default=Path("runs/bench.json"), help="default: %(default)s")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from {' '.join(BENCHMARKS)}")

    import torch

    from common.files import write_json

    from .harness import Setup, Unavailable, cpu_name

    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    machine = {"gpu": gpu, "cpu": cpu_name(), "threads": torch.get_num_threads(), "torch": torch.__version__}
    print(machine, flush=True)
    results: list[dict[str, object]] = []
    args.json.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        setup = Setup(args.data and args.data.resolve(), Path(scratch), args.rounds)
        for name in args.names or BENCHMARKS:
            module, function = BENCHMARKS[name].split(".")
            try:
                for result in getattr(importlib.import_module(f"benchmarks.{module}"), function)(setup):
                    print(result, flush=True)
                    results.append({"name": name, "ratio": median(result.ratios), "met": result.met} | asdict(result))
            except Unavailable as reason:
                print(f"{name}: skipped, because {reason}", flush=True)
                results.append({"name": name, "skipped": str(reason)})
            write_json(args.json, {"machine": machine, "results": results})
    print(f"saved {args.json}")


if __name__ == "__main__":
    main()
