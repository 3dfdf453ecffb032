"""The gradients of 16-bit weights add up in fp32, so that the number of their terms costs no accuracy."""

import torch
from torch import Tensor

HALVES = torch.bfloat16, torch.float16


def summing_dtype(weight: Tensor) -> torch.dtype:
    return torch.float32 if weight.dtype in HALVES else weight.dtype


def keep_gradient_in(weight: Tensor, dtype: torch.dtype) -> None:
    """Converts a leaf's gradient, and has autograd convert all that it adds to it."""
    if weight.grad_dtype != dtype:
        gradient, weight.grad = weight.grad, None
        weight.grad_dtype = dtype
        weight.grad = None if gradient is None else gradient.to(dtype)
