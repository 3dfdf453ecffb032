"""The products of linear layers, through oneDNN on the CPUs where torch's own choice is slow.

Torch gives fp32 products to MKL, which uses AVX-512 on Intel's processors only. On AMD's that have it, oneDNN is
twice as fast. The choice goes by the processor and the shapes, never by timing, so that all ranks round alike.
`torch.backends.mkldnn.enabled = False` turns it off.
"""

from functools import cache
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardwright.torch.internals import onednn_linear

FEWEST_MULTIPLICATIONS = 2**24  # oneDNN takes half a millisecond to prepare for each new number of tokens
FEWEST_TOKENS = 32  # with fewer, a product waits for the weight's memory whatever the kernel
NARROW = 64  # MKL takes as long for a narrower matrix, such as an adapter's
PRODUCT_BYTES = 2**24  # oneDNN cannot add to a tensor, so a large gradient is made in parts, which no plan need count


def linear(x: Tensor, matrix: Tensor, bias: Tensor | None = None, like_torch: bool = False) -> Tensor:
    """Outside autograd. With `like_torch`, the result must be rounded as torch's own would be."""
    if like_torch or not _suits_onednn(x, matrix, x.shape[:-1].numel()):
        return functional.linear(x, matrix, bias)
    return onednn_linear(x, matrix, bias)


def add_product(total: Tensor, left: Tensor, right: Tensor, overwrite: bool = False) -> Tensor:
    """Adds `left @ right`, which sums over tokens, to the total, or writes it there."""
    if not _suits_onednn(left, right.t(), len(right)):
        return total.addmm_(left, right, beta=0 if overwrite else 1)
    rows = max(PRODUCT_BYTES // total[0].nbytes, NARROW)
    for own_total, own_left in zip(total.split(rows), left.split(rows), strict=True):
        if right.shape[1] <= NARROW < len(own_left):  # oneDNN would copy the left operand, which is far larger
            product = onednn_linear(right.t(), own_left, None).t()
        else:
            product = onednn_linear(own_left, right.t(), None)
        (own_total.copy_ if overwrite else own_total.add_)(product)
    return total


def frozen_linear(x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, like_torch: bool) -> Tensor:
    """A linear layer that may need a gradient for its input, and seldom for anything else."""
    matrix = weight.t() if transposed else weight
    trains = torch.is_grad_enabled() and (weight.requires_grad or (bias is not None and bias.requires_grad))
    if trains or not _suits_onednn(x, matrix, x.shape[:-1].numel()):
        return functional.linear(x, matrix, bias)
    return _FrozenLinear.apply(x, matrix, bias, like_torch)


@cache
def prefers_onednn() -> bool:
    features = torch.cpu.get_capabilities()
    is_amd, backends = features.get("sse4a"), torch.backends  # no other maker has that extension
    return bool(is_amd and features.get("avx512_f") and backends.mkl.is_available() and backends.mkldnn.is_available())


def is_large(tokens: int, *sides: int) -> bool:
    """Whether a product of these three sides is worth giving to oneDNN."""
    return prod(max(side, NARROW) for side in sides) >= FEWEST_MULTIPLICATIONS and tokens >= FEWEST_TOKENS


def _suits_onednn(x: Tensor, matrix: Tensor, tokens: int) -> bool:
    if not (x.is_cpu and x.dtype == matrix.dtype == torch.float32 and prefers_onednn()):
        return False
    is_plain = {type(x), type(matrix)} <= {Tensor, torch.nn.Parameter} and not torch.is_autocast_enabled("cpu")
    return is_large(tokens, *matrix.shape, x.shape[:-1].numel()) and is_plain and bool(torch.backends.mkldnn.enabled)


class _FrozenLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: Tensor, bias: Tensor | None, like_torch: bool) -> Tensor:
        ctx.save_for_backward(matrix)
        return linear(x, matrix, bias, like_torch)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return linear(gradient, ctx.saved_tensors[0].t()), None, None, None
