"""The losses that we use when the user gives none."""

from collections.abc import Mapping
from functools import wraps
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import CaptureError, InputError
from shardwright.torch.internals import tree_leaves
from shardwright.torch.program import LossFunction, with_metrics


class NoLossError(CaptureError):
    """The model returns no loss of its own."""


def loss_of_kind(kind: str, given: LossFunction | None) -> LossFunction:
    """The loss that a plan of this kind was made with, without its metrics."""
    if kind == "custom" and given is None:
        raise InputError("The plan was made with loss=fn. Return it from your function: (model, example, loss).")
    if given is None:
        return stand_in_loss if kind == "stand-in" else own_loss

    @wraps(given)
    def loss_alone(model: nn.Module, /, **batch: Any) -> torch.Tensor:
        return with_metrics(given(model, **batch))[0]

    return loss_alone


def own_loss(model: nn.Module, /, **batch: Any) -> torch.Tensor:
    """The scalar that the model returns: by itself, as `loss`, or first in a tuple."""
    output = model(**batch)
    loss = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    first = output[0] if isinstance(output, tuple | list) and output else output
    if loss is None and torch.is_tensor(first) and first.ndim == 0:
        loss = first
    if loss is None:
        raise NoLossError(
            "The model returns no loss for this batch. Add the labels that it needs, or pass loss=fn to both plan and "
            "parallelize, where fn(model, **batch) returns a scalar."
        )
    return loss


def stand_in_loss(model: nn.Module, /, **batch: Any) -> torch.Tensor:
    """A made-up loss for planning and verifying. A plain mean square would be constant after a layer norm."""
    output = model(**batch)
    members = output if isinstance(output, Mapping) or not hasattr(output, "__dataclass_fields__") else vars(output)
    leaves = tree_leaves(list(members.values()) if isinstance(members, Mapping) else members)
    outputs = [leaf for leaf in leaves if torch.is_tensor(leaf) and leaf.is_floating_point()]
    if not outputs:
        raise CaptureError(
            "The model returns no floating-point tensor. Pass loss=fn, where fn(model, **batch) is a scalar."
        )

    def distance(tensor: torch.Tensor) -> torch.Tensor:
        wave = torch.arange(tensor.shape[-1], device=tensor.device).cos() if tensor.ndim > 1 else 1.0
        return (tensor - wave).square().mean()

    return sum(map(distance, outputs[1:]), distance(outputs[0]))
