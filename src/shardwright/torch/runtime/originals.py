"""Sharding a parameter, or filling one on the meta device, puts another object in its place.

What the user had attached to the original would then silently do nothing.
"""

import weakref
from collections.abc import Iterable, Mapping
from typing import NoReturn

from torch import nn

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.torch.internals import has_gradient_hooks
from shardwright.torch.state import Slot


class _Replaced(nn.Parameter):
    """An optimizer that still has it fails at its first step."""

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise InputError(
            "This parameter was replaced in parallelize. Make the optimizer afterwards, from split.parameters()."
        )


class Originals:
    def __init__(self, slots: Mapping[str, Slot], names: Iterable[str]) -> None:
        self.slots = slots
        self.parameters = {name: weakref.ref(slots[name].get()) for name in names}  # their memory must be free to go
        self.hooked = {name for name in self.parameters if has_gradient_hooks(slots[name].get())}

    def retire_replaced(self) -> None:
        replaced = [name for name, original in self.parameters.items() if original() is not self.slots[name].get()]
        for name in replaced:
            if type(original := self.parameters[name]()) is nn.Parameter:
                original.__class__ = _Replaced
        if lost := [name for name in replaced if name in self.hooked]:
            raise InputError(
                f"{abridge(lost)}: parallelize replaces it, which would drop its gradient hook. Register the hook "
                "afterwards, or change the gradient before optimizer.step()."
            )
