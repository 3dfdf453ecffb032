"""Gives a batch's positional inputs their keywords, by which a batch is known everywhere else."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.report.text import counted
from shardwright.torch.program import LossFunction

_ADVICE = (
    "A loss takes the model, and then each of the batch's inputs under a name of its own, as in "
    "`loss=lambda model, x, y: criterion(model(x), y)`."
)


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
        taker, parameters = "after the model, the loss", _parameters(loss)[1:]
    names = [p.name for p in parameters if p.kind == p.POSITIONAL_OR_KEYWORD]
    if len(values) > len(names) or any(p.kind == p.POSITIONAL_ONLY for p in parameters):
        inputs = counted(len(values), "positional input")
        raise InputError(f"The batch has {inputs}, but {taker} takes {_listed(parameters)}. {_ADVICE}")
    return dict(zip(names, values, strict=False))


def require_takes(loss: LossFunction, keywords: Mapping[str, Any]) -> None:
    try:
        inspect.signature(_function(loss), follow_wrapped=False).bind(None, **keywords)
    except TypeError:
        packed = len(keywords) == 1 and isinstance(next(iter(keywords.values())), Mapping | tuple | list)
        advice = "Unpack the batch, as in forward_backward(*batch) or (**batch)." if packed else _ADVICE
        raise InputError(
            f"The batch has {_listed(keywords)}, but the loss takes {_listed(_parameters(loss))}. {advice}"
        ) from None


def _function(loss: Any) -> Callable[..., Any]:
    if not callable(loss) or inspect.isbuiltin(loss):
        raise InputError(f"The loss is a {type(loss).__name__}. {_ADVICE}")
    if getattr(loss, "__module__", "") == nn.functional.__name__:
        raise InputError(f"{loss.__name__} compares two tensors. {_ADVICE}")
    return loss.forward if isinstance(loss, nn.Module) else loss


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    parameters = inspect.signature(_function(function)).parameters.values()
    return [p.replace(annotation=p.empty, default=p.empty) for p in parameters]


def _listed(items: Iterable[object]) -> str:
    return f"({', '.join(map(str, items))})"
