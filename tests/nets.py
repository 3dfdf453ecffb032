"""Models as users write them, for `file.py:function`."""

import torch
from torch import nn
from torch.nn import functional as F

ODD_NAMES = ["</script><b>", "[red]", 'say "a" or \'b\'\n"""\nraise SystemExit # coding: rot13\\', "\x1b[2J"]


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({name: nn.Linear(4, 4) for name in ODD_NAMES})

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x).tanh()
        return x.square().mean()


def odd():
    return Odd(), {"x": torch.randn(4, 4)}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.drop = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4), nn.Dropout(0.2)
        self.gain = torch.rand(4, 1)  # neither a parameter nor a buffer

    def forward(self, x):
        hidden = self.drop(self.norm(self.conv(x)).relu_()) * self.gain
        with torch.no_grad():
            scale = hidden.abs().amax(1, keepdim=True) + 1
        hidden[:, :2] += x[:, 2:].masked_fill(x[:, 2:] > 9, float("-inf"))
        return hidden / scale + torch.tensor([0.5, 1, 2, 3], device=x.device).unsqueeze(1)


class Busy(nn.Module):
    """State, constants, in-place writes, a skip, an unused layer, and an input that is first read late."""

    def __init__(self):
        super().__init__()
        self.blocks, self.unused = nn.ModuleList(Block() for _ in range(3)), nn.Linear(2, 2)
        self.blocks[1].norm.eval()

    def forward(self, x, extras):
        first = self.blocks[0](x)
        last = self.blocks[2](self.blocks[1](first) + extras["in"]) + first
        return F.mse_loss(last, x.flip(-1)) / x.shape[0] ** 0.5


def busy_batch(rows):
    return {"x": torch.randn(rows, 4, 5), "extras": {"in": torch.randn(rows, 4, 1)}}


def busy():
    return Busy(), busy_batch(4)
