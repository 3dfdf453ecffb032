"""Keeps a frozen model that has been split callable between steps, as FSDP does: the call gathers its weights."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import torch
from torch import nn

from shardwright.torch.frozen_models import frozen_owner, members
from shardwright.torch.runtime.broadcasts import relay
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.runtime.opaque_calls import lending


def gather_when_called(models: nn.Module, weights: Weights, device: torch.device) -> None:
    for owner, model in members(models).items():
        if earlier := getattr(model.forward, "without_gathering", None):  # it was split before
            model.forward = earlier
        names = [
            name
            for name in weights.devices
            if owner in (frozen_owner(place.path) for place in weights.slots[name].places)
        ]
        if names and (weights.plan.pp > 1 or weights.dtensors):
            model.forward = _gathering(model.forward, owner, names, weights, device)


def _gathering(
    forward: Callable[..., Any], owner: str, names: Sequence[str], weights: Weights, device: torch.device
) -> Callable[..., Any]:
    """A closure, since a capture would put guards on all that an object holds."""
    placed = {name: weights.slots[name].get() for name in names}

    @wraps(forward)
    def gathering(*args: Any, **kwargs: Any) -> Any:
        is_captured = any(weights.slots[name].get() is not placed[name] for name in names)
        if is_captured or weights.in_opaque_step:
            return forward(*args, **kwargs)
        weights.ranks.require_same_call(owner)
        with weights.ranks.connected():
            whole = {name: _gathered(name, weights, device) for name in names}
        with lending(names, weights.slots, whole.__getitem__):
            return forward(*args, **kwargs)

    vars(gathering)["without_gathering"] = forward
    return gathering


def _gathered(name: str, weights: Weights, device: torch.device) -> torch.Tensor:
    source, like = min(weights.devices[name]), weights.slots[name].get()
    is_source = weights.ranks.pp_rank == source
    whole = weights.full(name) if is_source else torch.empty(like.shape, dtype=like.dtype, device=device)
    relay(weights.ranks, whole, source)
    return whole
