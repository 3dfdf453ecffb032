"""Measures how far the unsplit model's own loss and gradients are from exact.

In 16 bits that is around a percent. In fp32, a convolution's bias sums so many terms that it can pass the tolerance.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from shardwright.core.verification import Rounding, relative_error
from shardwright.torch.program import LossFunction
from shardwright.torch.verify.compare import WeightedBatches, gradient_errors, roundoff, run_unsplit
from shardwright.torch.verify.determinism import full_precision

REDRAWS = 8
_NARROWER = {torch.float32: (torch.bfloat16, torch.float16), torch.float64: (torch.float32,)}
_PRODUCTS = "linear", "addmm", "mm", "bmm", "matmul", "conv1d", "conv2d", "conv3d"


class _Widening(TorchFunctionMode):
    """Widens what is not the model's own: the batch, a loss's class weights, and what the forward pass makes.

    With `noise`, the operands of products are rounded at random, to that relative spacing.
    """

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.dtype, self.device, self.noise = dtype, device, 0.0
        self.generator = torch.Generator(device).manual_seed(0)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        args = tuple(map(self._widened, args))
        if self.noise and getattr(func, "__name__", "") in _PRODUCTS:
            args = tuple(map(self._jittered, args))
        with torch.autocast(self.device.type, enabled=False):
            return func(*args, **{key: self._widened(value) for key, value in (kwargs or {}).items()})

    def _widened(self, value: Any) -> Any:
        if isinstance(value, torch.dtype) and value in _NARROWER[self.dtype]:
            return self.dtype
        return value.to(self.dtype) if torch.is_tensor(value) and value.dtype in _NARROWER[self.dtype] else value

    def _jittered(self, value: Any) -> Any:
        if not (torch.is_tensor(value) and value.is_floating_point()):
            return value
        low, high = 1 - self.noise / 2, 1 + self.noise / 2
        return value * torch.empty_like(value).uniform_(low, high, generator=self.generator)


def own_roundings(
    model: nn.Module,
    loss: LossFunction,
    parts: WeightedBatches,
    device: torch.device,
    precision: str,
    reference: tuple[float, Mapping[str, torch.Tensor]],
    redraws: bool = False,
) -> Iterator[Rounding]:
    """The errors of what `run_unsplit` gave, against the same model in a wider dtype, to which it is converted.

    One ReLU whose input rounds across zero can move a gradient by tens of percents, and a split that rounds its
    forward pass differently meets other such cases. For it, `redraws` goes on with random roundings of a 16-bit
    model, and yields the largest errors so far after each such jump.
    """
    spacing = roundoff(model, precision)
    has_16_bits = spacing > torch.finfo(torch.float32).eps
    widening = _Widening(torch.float32 if has_16_bits else torch.float64, device)
    model.to(device, widening.dtype)
    buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}

    def run() -> tuple[float, dict[str, torch.Tensor]]:
        for name, buffer in model.named_buffers():
            buffer.data = buffers[name].clone()
        with full_precision(), widening:
            return run_unsplit(model, loss, parts, device, "fp32")

    try:
        value, exact = run()
    except Exception:  # not every model runs in another dtype, and then nothing is put down to rounding
        return
    errors = gradient_errors(model.named_parameters(), reference[1])
    errors = {name: error for name, error in errors.items() if name in exact and error < float("inf")}
    dtype, loss_error = str(widening.dtype).removeprefix("torch."), relative_error(value, reference[0])
    if not errors or loss_error == float("inf"):
        return
    yield (first := Rounding(dtype, loss_error, errors))
    widening.noise = spacing
    for _ in range(REDRAWS if redraws and has_16_bits else 0):
        run()
        drawn = gradient_errors(model.named_parameters(), exact)
        # Only a jump counts. The largest of many usual errors would merely loosen the comparison.
        jumps = any(drawn[name] > 2 * (error + first.typical) for name, error in first.gradients.items())
        if jumps and max(drawn.values()) < float("inf"):
            errors = {name: max(error, drawn[name]) for name, error in errors.items()}
            yield Rounding(dtype, loss_error, errors)
