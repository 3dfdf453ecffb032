"""A batch is known by its keywords everywhere. This gives positional inputs theirs."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.torch.program import LossFunction


def as_keywords(model: nn.Module, loss: LossFunction | None, example: Any) -> dict[str, Any]:
    """A tensor, a tuple or a list stands for the arguments that follow the model in `loss`.

    Where there is no loss, or it only passes `**batch` on, it stands for the first arguments of `forward`.
    """
    if isinstance(example, Mapping):
        return dict(example)
    values = example if isinstance(example, tuple | list) else (example,)
    if not any(torch.is_tensor(value) or isinstance(value, Mapping | tuple | list) for value in values):
        raise InputError(f"A batch is a dict or a tuple of tensors, and this {type(example).__name__} holds none.")
    taker, parameters = f"{type(model).__name__}.forward", _parameters(model.forward)
    if loss is not None and any(p.kind != p.VAR_KEYWORD for p in _parameters(loss)[1:]):
        taker, parameters = "the loss, after the model,", _parameters(loss)[1:]
    names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    if len(values) > len(names) or any(p.kind == p.POSITIONAL_ONLY for p in parameters):
        raise InputError(
            f"The batch has {len(values)} positional inputs, but {taker} takes ({', '.join(map(str, parameters))}). "
            "Pass a loss that takes the model and names each input, as in "
            "`loss=lambda model, x, y: cross_entropy(model(x), y)`."
        )
    return dict(zip(names, values, strict=False))


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    return [p.replace(annotation=p.empty, default=p.empty) for p in signature.parameters.values()]
