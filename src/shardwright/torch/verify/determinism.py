"""Turns off randomness and TF32 for a comparison. The model stays in its mode, so batch norm still trains."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardwright.torch.program import LossFunction

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_RATE_ARGUMENT = {
    **{getattr(functional, name): (1, "p") for name in _DROPOUTS},
    torch.dropout: (1, "p"),
    functional.scaled_dot_product_attention: (4, "dropout_p"),
    functional.multi_head_attention_forward: (10, "dropout_p"),
    **dict.fromkeys((torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu), (5, "dropout")),
}
_FIXED_DRAW = {
    **dict.fromkeys(("rand", "rand_like", "uniform_"), 0.75),
    **dict.fromkeys(("randn", "randn_like", "normal", "normal_", "exponential_"), 0.5),
    **dict.fromkeys(("bernoulli", "bernoulli_"), 1),
}


class _FixedRandomness(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _RATE_ARGUMENT:
            position, keyword = _RATE_ARGUMENT[func]
            if len(args) > position:
                return func(*args[:position], 0.0, *args[position + 1 :], **kwargs)
            return func(*args, **kwargs | {keyword: 0.0})
        if name in _FIXED_DRAW and name.endswith("_"):
            return args[0].fill_(_FIXED_DRAW[name])
        result = func(*args, **kwargs)
        if func is torch.rand and not result.ndim and not kwargs:
            return result  # layer drop: capture settles a rate of zero, and refuses any other
        if name in _FIXED_DRAW:
            return torch.full_like(result, _FIXED_DRAW[name])
        if name == "randperm":
            return torch.arange(len(result), dtype=result.dtype, device=result.device).flip(0)
        if name in ("randint", "randint_like"):
            high = kwargs.get("high") or [argument for argument in args if isinstance(argument, int)][-1]
            return torch.full_like(result, high - 1)
        return result


def without_randomness(loss: LossFunction) -> LossFunction:
    """The same loss with dropout off, and with other random draws replaced by fixed values."""

    def deterministic_loss(model: nn.Module, /, **batch: Any) -> torch.Tensor:
        with _FixedRandomness():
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
