"""A small run whose steps, saves and end the checks control, by leaving files beside its folder.

With `slow_save` there, a save takes 10 s. With `stuck`, a step lasts until a signal arrives; with `deaf`, for ever.
With `hurry`, the run finishes at once. Rank 0 keeps the step that it is in, in `step`.
"""

import os
import sys
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[2]))

import torch

from common.config import RunConfig, parse
from common.errors import exit_on_error
from common.hardware import make_accelerator
from common.ranks import on_main
from common.run import Run, Shuffled
from common.run.outputs import write_export
from common.state import weights


class SlowToSave:
    def state_dict(self):
        time.sleep(10 * (controls / "slow_save").exists())
        return {}

    def load_state_dict(self, _):
        pass


with exit_on_error():
    cfg = parse(RunConfig, sys.argv[1:])
    controls = Path(cfg.output_dir).parent
    print("FSDP" if os.environ.get("ACCELERATE_USE_FSDP") == "true" else "no FSDP", "was asked for", flush=True)
    with Run(cfg, accelerator := make_accelerator(cfg)) as run:
        network = torch.nn.Linear(1, 1)
        model, optimizer = accelerator.prepare(network, torch.optim.SGD(network.parameters(), 0.01, 0.9))
        points = [{"x": torch.tensor([i / 64]), "y": torch.tensor([i % 3.0])} for i in range(64)]
        run.start(Shuffled(points), metric="loss", state={"model": model, "optimizer": optimizer, "slow": SlowToSave()})
        for (batch,) in run.steps():
            on_main(lambda: (controls / "step").write_text(str(run.step)))
            time.sleep(0 if (controls / "hurry").exists() else 0.5)
            while (controls / "deaf").exists() or ((controls / "stuck").exists() and run._feed._requests.reason() < 3):
                time.sleep(0.1)
            loss = (model(batch["x"]) - batch["y"]).square().mean()
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            run.advance(loss=loss, lr=0.01)
            run.checkpoint()
        trained = weights(model)
        on_main(lambda: write_export(run.dir / "model", {}, trained))
        run.finish({"loss": 0.0})
