"""Launches on a pretended CUDA device, whose loader workers inherit their data sets: `[[script, *flags]]`."""

import importlib
import json
import sys

import torch
from pretending import pretend

import common.loader

common.loader._LARGE_SAMPLES = 1
pretend("cuda")
for script, *flags in json.loads(sys.argv[1]):
    importlib.import_module(script).main(flags)


class Shifted:
    def __init__(self):
        self.shift = torch.ones((), device="cuda")
        self.twice = lambda x: 2 * x  # which cannot be pickled

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return {"x": index + self.twice(self.shift.item())}


workers = common.loader.Workers(1, pin=False)
for batch, _ in workers.load(Shifted(), [[(0, 0), (1, 0)]], substitute=False):
    print("own data set:", batch["x"].tolist())
workers.close()
