"""Turns off randomness and TF32 for a comparison. The model stays in its mode, so batch norm still trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from shardwright.torch.program import LossFunction
from shardwright.torch.randomness import FixedRandomness


def without_randomness(loss: LossFunction) -> LossFunction:
    """The same loss with dropout off, and with other random draws replaced by fixed values."""

    def deterministic_loss(model: nn.Module, /, **batch: Any) -> torch.Tensor:
        with FixedRandomness():
            return loss(model, **batch)

    return deterministic_loss


@contextmanager
def full_precision() -> Iterator[None]:
    """TF32 is coarser than our tolerance. cuDNN rounds to it by default, and a model's file may ask products to."""
    products = torch.backends.cuda.matmul
    # Of torch's two switches, the new one can always be read, and setting the old one sets both.
    before, products.allow_tf32 = products.fp32_precision == "tf32", False
    try:
        with torch.backends.cudnn.flags(enabled=torch.backends.cudnn.enabled, allow_tf32=False):
            yield
    finally:
        products.allow_tf32 = before
