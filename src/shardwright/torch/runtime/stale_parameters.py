"""Sharding a parameter, filling one on the meta device or leaving one to other ranks puts another object in its place.

What the user had attached to the original would then silently do nothing, and its values would go stale.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.torch.internals import has_gradient_hooks, tree_map
from shardwright.torch.model_state import Slot
from shardwright.torch.runtime.absent_parameters import REPLACED, Absent


class _Replaced(nn.Parameter):
    """An optimizer that still has it fails at its first step."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise InputError(REPLACED)


class _Cut(_Replaced):
    """Only this rank's part of it is left, which would pass for the whole."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(func, "__name__", "") != "__get__":  # of its shape, say
            raise InputError("This parameter was sharded in parallelize. Get it from the model again.")
        return super().__torch_function__(func, types, args, kwargs)


class _Released(Absent):
    """The original of a parameter that is now absent. It acts as its `successor` in the model does."""

    successor: Absent
    label = property(lambda self: self.successor.label)
    holders = property(lambda self: self.successor.holders)
    replaced = property(lambda self: self.successor.replaced)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        args, kwargs = tree_map(lambda each: each.successor if isinstance(each, cls) else each, (args, kwargs or {}))
        return func(*args, **kwargs)


class ReplacedParameters:
    """The model's parameters before a split. `local` names those that this rank will hold."""

    def __init__(self, slots: Mapping[str, Slot], local: Iterable[str]) -> None:
        self.slots = slots
        self.parameters = {  # their memory must be free to go
            name: weakref.ref(slot.get()) for name, slot in slots.items() if slot.kind == "parameter"
        }
        self.hooked = {name for name in local if has_gradient_hooks(slots[name].get())}

    def retire_replaced(self) -> None:
        replaced = [name for name, original in self.parameters.items() if original() is not self.slots[name].get()]
        for name in replaced:
            _retire(self.parameters[name](), self.slots[name].get())
        if lost := [name for name in replaced if name in self.hooked]:
            raise InputError(
                f"{abridge(lost)}: parallelize replaces it, which would drop its gradient hook. Register the hook "
                "afterwards, or change the gradient before optimizer.step()."
            )


def _retire(original: Any, successor: torch.Tensor) -> None:
    if isinstance(original, Absent | DTensor):  # of an earlier split
        vars(original)["replaced"] = True
    elif type(original) is nn.Parameter and isinstance(successor, Absent):
        original.grad, original.data = None, original.new_empty(0)  # an optimizer would keep its memory in use
        original.__class__ = _Released
        vars(original)["successor"] = successor
    elif type(original) is nn.Parameter:
        original.__class__ = _Replaced if original.shape == successor.shape else _Cut
