"""What stands in the model for a parameter that only other ranks hold."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.torch.internals import tensor_without_storage, tree_leaves
from shardwright.torch.model_state import Slot

REPLACED = "This parameter was replaced in parallelize. Make the optimizer afterwards, from split.parameters()."
_aten = torch.ops.aten
# They read only the shape and the dtype. Some optimizers make their state with them before any gradient exists.
_FACTORIES = (_aten.empty_like, _aten.zeros_like, _aten.ones_like, _aten.full_like)


class Absent(nn.Parameter):
    """A parameter with a shape, a dtype and a `requires_grad` flag, whose values cannot be read or written.

    A tensor on the meta device would let both pass in silence. Like one, this `is_meta`. But its `device` is the
    rank's, since libraries take the device of a model's first parameter for the one that the model runs on.
    """

    label: str
    holders: Sequence[int]
    replaced = False  # a later split has put another object in its place

    def __new__(cls, like: torch.Tensor, label: str, holders: Sequence[int], device: torch.device) -> "Absent":
        absent = tensor_without_storage(cls, like, device)
        absent.label, absent.holders = label, holders
        return absent

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:  # type: ignore[override]
        if op.overloadpacket in _FACTORIES and isinstance(args[0], Absent):
            return op(args[0].on_meta(), *args[1:], **(kwargs or {}))
        return next(leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Absent)).refuse()

    def refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        if self.replaced:
            raise InputError(REPLACED)
        where = f"rank{'s' if self.holders[1:] else ''} {abridge([str(rank) for rank in self.holders])}"
        raise InputError(
            f"{self.label} is held by {where}, so this rank cannot read or change its values. To save the model, call "
            "split.save_pretrained or split.save_checkpoint on every rank, and to load it, split.load_checkpoint or "
            "parallelize(weights=). To run it, call split.predict. For anything else, such as a moving average, loop "
            "over split.named_parameters(), which are this rank's."
        )

    # These reach for the values without calling a kernel.
    __deepcopy__ = __reduce_ex__ = __dlpack__ = data_ptr = untyped_storage = numpy = tolist = refuse

    def on_meta(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.stride(), dtype=self.dtype, device="meta")

    @property
    def is_meta(self) -> bool:  # type: ignore[override]
        return True

    @property
    def data(self) -> torch.Tensor:
        self.refuse()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is not self:  # as `model.to` assigns when it has nothing to change
            self.refuse()

    @property
    def grad(self) -> torch.Tensor | None:
        return self.refuse() if self.replaced else None

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if value is not None:
            self.refuse()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Parameter held by ranks {list(self.holders)}: size={tuple(self.shape)}, dtype={self.dtype}"


def release(slot: Slot, name: str, holders: Sequence[int], device: torch.device) -> None:
    """Lets go of a parameter that this rank does not hold."""
    tensor = slot.get()
    if not isinstance(tensor, Absent):
        for place in slot.places:
            place.module.register_load_state_dict_pre_hook(_refuse_loading)
    if isinstance(tensor, Absent) and tensor.device == device:  # an optimizer may have this object
        tensor.holders = holders
    else:
        slot.set(Absent(tensor, name, holders, device))


def _refuse_loading(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    """`load_state_dict` would bury the refusal in an error of its own, or with `assign` never meet it."""
    for name, parameter in module.named_parameters(recurse=False):
        if isinstance(parameter, Absent) and prefix + name in state:
            parameter.refuse()


@contextmanager
def absent_on_meta(slots: Mapping[str, Slot]) -> Iterator[None]:
    """Within the block they are plain meta tensors, for library code that calls `state_dict()` to learn the names."""
    swaps = [
        (slot, absent, nn.Parameter(absent.on_meta(), absent.requires_grad))
        for slot in slots.values()
        if isinstance(absent := slot.get(), Absent)
    ]
    for slot, _, on_meta in swaps:
        slot.set(on_meta)
    try:
        yield
    finally:
        for slot, absent, on_meta in swaps:
            if slot.get() is on_meta:
                slot.set(absent)
