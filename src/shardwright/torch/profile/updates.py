"""Times the optimizer's update of one parameter."""

from collections.abc import Callable
from functools import partial
from math import prod

import torch
from torch import nn

from shardwright.core.workload import Optimizer
from shardwright.torch.profile.clock import Clock

OPTIMIZERS: dict[Optimizer, Callable[..., torch.optim.Optimizer]] = {
    "adamw": torch.optim.AdamW,
    "adamw-fused": partial(torch.optim.AdamW, fused=True),
    "adafactor": torch.optim.Adafactor,
    "sgd": torch.optim.SGD,
}


def time_update(shape: tuple[int, ...], dtype: torch.dtype, optimizer: Optimizer, clock: Clock) -> list[float]:
    """Small parameters are updated in company, as they really are, so that they share the step's fixed cost."""
    count = min(max(2**24 // max(prod(shape) * dtype.itemsize, 1), 1), 16)
    parameters = [nn.Parameter(torch.rand(shape, dtype=dtype, device=clock.device)) for _ in range(count)]
    for parameter in parameters:
        parameter.grad = torch.rand_like(parameter)
    [time_s] = clock.means_s([OPTIMIZERS[optimizer](parameters).step])
    return [time_s / count, 0.0, 0.0]
