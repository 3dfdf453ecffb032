"""Notices what traced code has written to the objects that it could reach, and puts it back."""

import builtins
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from types import CellType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from shardwright.torch.guards import same
from shardwright.torch.internals import tree_leaves

MISSING = object()
LARGEST_ARRAY_BYTES = 2**20  # that is copied
_COLLECTIONS = (list, set, deque)  # whose one member, `...`, is all of their items


class Write(NamedTuple):
    holder: Any
    key: Any
    old: Any
    new: Any
    in_library: bool  # in the globals of an installed module, or in a container there

    @property
    def is_registration(self) -> bool:
        """Such as of a class on first use. Its other half may lie with torch, where it cannot be undone."""
        return self.in_library and not any(map(torch.is_tensor, tree_leaves(self.new)))

    @property
    def name(self) -> str:
        return self.key if isinstance(self.key, str) else "an item"

    @property
    def place(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def undo(self) -> None:
        _put(self.holder, self.key, self.old)


class Snapshots:
    """Shallow copies of objects, each from when the code first reached it."""

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, dict[Any, Any]]] = {}
        self.of_libraries: set[int] = set()

    def take(self, holder: Any) -> None:
        if id(holder) not in self._copies and (members := _members(holder)) is not None:
            self._copies[id(holder)] = holder, members

    def is_original(self, holder: Any, key: Any, value: Any) -> bool:
        """False if the code has put that value there itself."""
        return id(holder) not in self._copies or same(self._copies[id(holder)][1].get(key, MISSING), value)

    def original(self, container: Any) -> Any:
        """A dict or a tuple with what the container had."""
        if id(container) not in self._copies:
            return container
        members = self._copies[id(container)][1]
        return members[...] if issubclass(type(container), _COLLECTIONS) else members

    def writes(self) -> Iterator[Write]:
        for holder, before in self._copies.values():
            after = _members(holder) or {}
            for key in before | after:
                old, new = before.get(key, MISSING), after.get(key, MISSING)
                if not same(old, new) and not issubclass(type(new), ModuleType):  # an import stays
                    yield Write(holder, key, old, new, id(holder) in self.of_libraries)


def _members(holder: Any) -> dict[Any, Any] | None:
    """What can be assigned in the object itself. An instance's attributes are in a dict, which is a holder too."""
    kind = type(holder)
    if issubclass(kind, dict):
        # What `torch.compiler.is_compiling` answers is the capture's doing, and must not be put back once that ends.
        is_not_the_codes = any(holder is each for each in (sys.modules, vars(builtins), vars(torch.compiler)))
        return None if is_not_the_codes else dict(dict.items(holder))
    if issubclass(kind, _COLLECTIONS):
        return {...: tuple(holder)}
    if issubclass(kind, type):
        return None if is_built_in(holder) else dict(vars(holder))
    if kind is np.ndarray:
        kept = holder.flags.writeable and not holder.dtype.hasobject and holder.nbytes <= LARGEST_ARRAY_BYTES
        return {...: holder.tobytes()} if kept else None
    if kind is CellType:
        return {"cell_contents": cell_value(holder)}
    slots = [each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values()]
    return {slot.__name__: field_value(slot, holder) for slot in slots if type(slot) is MemberDescriptorType} or None


def _put(holder: Any, key: Any, value: Any) -> None:
    if type(holder) is np.ndarray:
        holder[...] = np.frombuffer(value, holder.dtype).reshape(holder.shape)
    elif key is ...:
        holder.clear()
        (holder.update if isinstance(holder, set) else holder.extend)(value)
    elif issubclass(type(holder), dict):
        holder.pop(key, None) if value is MISSING else holder.__setitem__(key, value)
    else:
        plain: Any = type if issubclass(type(holder), type) else object  # past any `__setattr__` of the user's
        with suppress(AttributeError):
            plain.__delattr__(holder, key) if value is MISSING else plain.__setattr__(holder, key, value)


def is_built_in(kind: type) -> bool:
    """Whether the class is written in C, so that its attributes cannot be assigned."""
    return bool(kind.__flags__ & 1 << 8)


def cell_value(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not assigned yet
        return MISSING


def field_value(descriptor: Any, instance: Any) -> Any:
    """The value of a slot, or of a field of a type that is written in C."""
    try:
        return descriptor.__get__(instance)
    except Exception:
        return MISSING
