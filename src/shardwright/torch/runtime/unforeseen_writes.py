"""Writes that an opaque call makes only in some steps, such as every hundredth, and that no capture has seen."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor

from shardwright.core.errors import CaptureError
from shardwright.torch.internals import in_place_version, is_persistent
from shardwright.torch.model_state import Slot

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their size in bytes


class Stamp(NamedTuple):
    """Tells whether a tensor has been written to since. A write through `.data` shows only in its values."""

    tensor: Tensor
    shape: torch.Size
    version: int
    sum_of_bits: Tensor | None

    @staticmethod
    def of(tensor: Tensor, by_values: bool = True) -> "Stamp":
        bits = _INTEGERS.get(tensor.itemsize) if by_values else None
        total = tensor.detach().view(bits).sum(dtype=bits) if bits else None
        return Stamp(tensor, tensor.shape, in_place_version(tensor), total)

    def holds_for(self, tensor: Tensor) -> bool:
        now = Stamp.of(tensor, self.sum_of_bits is not None)
        return tensor is self.tensor and now.version == self.version and bool(now.sum_of_bits == self.sum_of_bits)


def stamp_buffers(slots: Mapping[str, Slot], other_than: Collection[str]) -> dict[str, Stamp]:
    """Those that a checkpoint has. The others are caches, which each rank may keep for itself."""
    return {
        name: Stamp.of(slot.get())
        for name, slot in slots.items()
        if slot.kind == "buffer" and name not in other_than and is_persistent(*slot.places[0][1:])
    }


@contextmanager
def refusing_writes(names: Collection[str], gathered: Callable[[str], Tensor], by_values: bool) -> Iterator[None]:
    """Under FSDP, a write to one of these parameters would be lost with its gathered copy."""
    stamps = {name: Stamp.of(gathered(name), by_values) for name in names}
    yield
    for name, stamp in stamps.items():
        if not stamp.holds_for(gathered(name)):
            raise CaptureError(
                f"An opaque call has changed {name}, as it had not when it was captured, and FSDP would lose that. "
                "Change it between steps, or plan with state='sharded'."
            )
