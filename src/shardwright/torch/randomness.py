"""Makes a run repeatable: by seeding the generators, or by turning randomness off."""

import random
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from shardwright.torch.internals import has_values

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


class FixedRandomness(TorchFunctionMode):
    """Dropout is off, and torch's other draws are fixed values."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if func in _RATE_ARGUMENT:
            position, keyword = _RATE_ARGUMENT[func]
            if len(args) > position:
                return func(*args[:position], 0.0, *args[position + 1 :], **kwargs)
            return func(*args, **kwargs | {keyword: 0.0})
        if name in _FIXED_DRAW and name.endswith("_"):
            return (args[0] if args else kwargs["tensor"]).fill_(_FIXED_DRAW[name])
        result = func(*args, **kwargs)
        if func is torch.rand and not result.ndim and not has_values(result):
            return result  # layer drop, which a trace settles if its rate is zero
        if name in _FIXED_DRAW:
            return torch.full_like(result, _FIXED_DRAW[name])
        if name == "randperm":
            return torch.arange(len(result), dtype=result.dtype, device=result.device).flip(0)
        if name in ("randint", "randint_like"):
            high = kwargs.get("high") or [argument for argument in args if isinstance(argument, int)][-1]
            return torch.full_like(result, high - 1)
        return result


@contextmanager
def seeded(cuda: bool, seed: int = 0) -> Iterator[None]:
    """Python's, NumPy's and torch's generators start from the seed, and afterwards go on where they were.

    With `cuda` so do those of all the cards. Reading them starts CUDA, so it is for code that may use one.
    """
    cards = range(torch.cuda.device_count() if cuda else 0)
    with ExitStack() as undo, torch.random.fork_rng(cards):
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state(legacy=False))
        random.seed(seed)
        np.random.seed(seed)
        torch.default_generator.manual_seed(seed)  # `torch.manual_seed` would reach every kind of device
        if cuda:
            torch.cuda.manual_seed_all(seed)
        yield
