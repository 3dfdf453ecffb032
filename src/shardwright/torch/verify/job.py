"""Turns TF32 off while gradients are compared."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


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
