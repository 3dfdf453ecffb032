"""A small training job that saves often and resumes by itself: `job.py FOLDER STEPS [TIMEOUT_S]`.

It is a pipeline or, if the environment has a `STATE` such as fully-sharded, two replicas with that.
"""

import os
import sys
from pathlib import Path

import torch
from torch import nn

import shardwright.torch as swt


def loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.roll(1, 1).flatten())


def batch():
    return {"tokens": torch.randint(500, (4, 16))}


folder, steps = Path(sys.argv[1]), int(sys.argv[2])
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(500, 256), nn.Dropout(0.1), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 500))
model[-1].weight = model[0].weight
layout = {"dp": 2, "state": os.environ["STATE"]} if "STATE" in os.environ else {"pp": 2, "split": "even"}
plan = swt.plan(model, batch(), devices="2xcpu", loss=loss, microbatch=1, **layout)
split = swt.parallelize(model, plan, loss=loss, timeout_s=float(sys.argv[3]) if sys.argv[3:] else 1800)
optimizer = torch.optim.AdamW(split.parameters())
start = split.load_checkpoint(folder / "state", optimizer) if (folder / "state").exists() else 0
for step in range(start, steps):
    if step > start:  # the first step is mostly its capture
        (folder / f"doing-{split.rank}").write_text(f"{os.getpid()} step")
    split.forward_backward(**batch())
    optimizer.step()
    optimizer.zero_grad()
    if step % 8 == 7 and not sys.argv[3:]:
        (folder / f"doing-{split.rank}").write_text(f"{os.getpid()} save")
        split.save_checkpoint(folder / "state", optimizer, step + 1)
split.save_pretrained(folder / "model")
