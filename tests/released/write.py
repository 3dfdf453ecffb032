"""The model of the stored files in this folder, and the script that wrote its plans and checkpoints.

Commit 5a4abaf wrote them, and they must not be written again: the test is that later code opens them as they are.

    PYTHONPATH=OLD_CHECKOUT/src torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 write.py

That commit's `check -o` wrote `rules.json`, and its `calibrate` wrote `cluster.json`. `plan-1.json` and `checkpoint-1`
are of other models, which tests/test_released.py describes.
"""

import torch
from torch import nn

import shardwright.torch as swt

VOCABULARY, WIDTH = 12, 4
PLANS = {
    "pipeline": {"pp": 2, "stages_per_device": 2, "split": "mixed", "schedule": "zero-bubble", "recompute": "full"},
    "tensor-parallel": {"tp": 2, "rules": "rules.json"},
    "zero-1": {"dp": 2, "state": "sharded"},
    "async": {"pp": 2, "schedule": "async"},
}
CHECKPOINTS = ("pipeline", "tensor-parallel")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_up = nn.Linear(WIDTH, 4 * WIDTH, bias=False)
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x):
        gate, up = self.gate_up(x).chunk(2, -1)
        return x + self.down(nn.functional.silu(gate) * up)


class Model(nn.Module):
    """A language model with fused weights and a tied head, whose first values depend on no random generator."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.embed.weight
        with torch.no_grad():
            for number, weight in enumerate(self.parameters(), 1):
                weight.copy_(torch.arange(weight.numel()).mul(number).sin().view_as(weight) / 2)

    def forward(self, tokens):
        logits = self.head(self.blocks(self.embed(tokens[:, :-1])))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())


def batch(step):
    return {"tokens": (torch.arange(8 * 6).view(8, 6) * (5 + 2 * step) // 3) % VOCABULARY}


def example():
    return Model(), batch(0)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.05, eps=1e-4)


if __name__ == "__main__":
    for name, options in PLANS.items():
        model = Model()
        plan = swt.plan(model, batch(0), devices="2xcpu", microbatch=2, **{"pp": 1, "tp": 1, "dp": 1} | options)
        split = swt.parallelize(model, plan)
        if split.rank == 0:
            plan.save(f"plan-{name}.json")
        if name in CHECKPOINTS:
            optimizer = adamw(split)
            split.forward_backward(**batch(0))
            optimizer.step()
            split.save_checkpoint(f"checkpoint-{name}", optimizer, extra={"step": 1})
