"""`probe.py FOLDER`: ranks fit FOLDER/rows.pt together. Each leaves its weights, and the most rows that it took."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from recipes.vision import evaluation

folder, logits, sizes = Path(sys.argv[1]), evaluation.logits, []
evaluation.logits, evaluation._WORTH_SHARING = lambda x, weights: sizes.append(len(x)) or logits(x, weights), 0
dist.init_process_group("gloo")
x, y = torch.load(folder / "rows.pt")
weights = evaluation.fit_logistic(x, y, 0.5, torch.zeros(65, 10), 2000, shared=True)
assert (evaluation.fit_probe(x, y, together=True).predict(x) == y).float().mean() > 0.95
torch.save((weights, max(size for size in sizes if size < len(x))), folder / f"{dist.get_rank()}.pt")
dist.barrier()
