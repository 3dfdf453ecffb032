"""The places that traced code has read from, among the objects that were there before it ran.

An object is *known* once it has been read from a global, from the model, from the loss, or from another known object.
All others were made by the code itself. A known object *escapes* when the code does something with it that cannot be
followed, such as passing it to a function written in C. All that such a function could see of it then counts as read,
and so does any attribute that the code reads from an object that it cannot identify.
"""

import builtins
import gc
import io
import logging
import random
import sys
import threading
import weakref
import zlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from operator import attrgetter
from types import (
    BuiltinMethodType,
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from shardwright.torch.capture.python.trace_rules import MACHINERY
from shardwright.torch.capture.python.writes import MISSING, Snapshots, Write, cell_value, field_value, is_built_in
from shardwright.torch.guards import COMPARED_BY_VALUE, Line, Read, same
from shardwright.torch.internals import OPERATOR_TYPES, FakeTensor, members_of
from shardwright.torch.source_lines import is_library

UNKNOWN = object()  # a value that only running code would give
FOREIGN = object()  # a method that is written in C, and may read any attribute of its arguments
_DICT_VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())
_CONTAINERS = (dict, list, tuple, set, frozenset, deque, MappingProxyType, *_DICT_VIEWS)
_WRAPPERS = (MethodType, BuiltinMethodType, partial, property, staticmethod, classmethod)
_LOGGERS = (logging.Filterer, logging.LoggerAdapter, logging.Manager)  # their caches change with every other message
_CLOSED = (*COMPARED_BY_VALUE, FakeTensor, *OPERATOR_TYPES, *_LOGGERS)  # there is nothing in these to guard
_COPYING = ("__reduce_ex__", "__reduce__", "__getstate__")
_PATCHED_BY_COMPILER = ("__init__", "__setstate__")  # of `nn.Module`, when `torch.compile` first runs
# How to get and to set the state of each kind of generator.
_GENERATORS: dict[type, tuple[Callable[[Any], Any], Callable[[Any, Any], Any]]] = {
    random.Random: (random.Random.getstate, random.Random.setstate),
    np.random.RandomState: (np.random.RandomState.get_state, np.random.RandomState.set_state),
    np.random.Generator: (attrgetter("bit_generator.state"), lambda own, old: setattr(own.bit_generator, "state", old)),
}

Place = tuple[int, Any]  # an object's id, and an attribute or a key. `...` is all of a container's items


class _Aspect(NamedTuple):
    """Something about an object that is not one of its attributes or items."""

    name: str


class Reads:
    def __init__(self, line: Callable[[], Line]) -> None:
        """`line` says where the code is."""
        self.line, self.snapshots = line, Snapshots()
        self.found: dict[tuple[Any, ...], tuple[Read, Any]] = {}  # each with the value that was first read
        self.touched: set[Place] = set()  # those too that it has read after writing them
        self.stored: set[Any] = set()  # the names and keys that it has assigned to, in any object
        self.cells: dict[str, list[CellType]] = defaultdict(list)  # the known functions' free variables
        self.generators: list[tuple[Any, Any, Line]] = []  # of random numbers: each with its state, and a line
        self.unguardable: list[tuple[Line, str]] = []  # lines, and what they do that no guard could follow
        self.counting = False  # the code reads a place only to add to it. That counts once it reads the sum.
        self._counters: dict[tuple[Any, ...], tuple[Read, Any]] = {}
        self._known: dict[int, Any] = {}
        self._escaped: set[int] = set()
        self._with_attributes: list[Any] = []  # of those
        self._loose_names: set[str] = set()

    def knows(self, value: Any) -> bool:
        return id(value) in self._known

    def reach(self, value: Any) -> None:
        if id(value) in self._known or value is MISSING or _is(value, _CLOSED):
            return
        self._known[id(value)] = value
        self.snapshots.take(value)
        if _is(value, FunctionType):
            self._reach_function(value)
        elif _is(value, type):
            self._reach_class(value)
        elif _is(value, MethodType) and _is(value.__func__, FunctionType):
            self.reach(value.__func__)
            self.reach(value.__self__)
        elif _is(value, attrgetter):
            for name in ".".join(value.__reduce__()[1]).split("."):
                self.loose_attribute(name)
        elif _is(value, _WRAPPERS) or (callable(value) and is_built_in(type(value))):
            self._reach_wrapper(value)
        elif _is(value, torch.Tensor):  # a capture reads its memory at every step
            self._read(value, _Aspect("memory"), partial(_tensor_facts, value), "a tensor")
        if (namespace := _namespace(value)) is not None and not _is(value, type):
            self._known.setdefault(id(namespace), namespace)
            self.snapshots.take(namespace)
        if not is_built_in(type(value)):
            self.reach(type(value))
        if _is(value, nn.Module):
            self._read(value, _Aspect("class"), partial(type, value), f"the class of a {type(value).__name__}")
            self.escape(members_of(value)[-1], reaching=True)

    def attribute(self, owner: Any, name: str) -> Any:
        """`owner.name`, as far as that can be told without running code. `owner` is known."""
        label = f"{owner.__name__ if _is(owner, type) else type(owner).__name__}.{name}"
        if name in _COPYING:
            self.escape(_namespace(owner))
        if _is(owner, type):
            value = self._class_attribute(owner, name)
            return UNKNOWN if value is MISSING or hasattr(type(value), "__get__") else value
        shared, namespace = self._class_attribute(type(owner), name), _namespace(owner)
        if name == "__dict__" and namespace is not None:
            return namespace
        if type(shared) in (MemberDescriptorType, GetSetDescriptorType) and not _is_made_anew(owner):
            return self._read(owner, name, partial(field_value, shared, owner), label)
        overrides = hasattr(type(shared), "__set__")
        own = MISSING if overrides or namespace is None else self.item(namespace, name, label)
        for members in members_of(owner) if own is MISSING and shared is MISSING and _is(owner, nn.Module) else ():
            own = self.item(members, name, label) if own is MISSING else own
        if own is not MISSING:
            return own
        if shared is not MISSING and not hasattr(type(shared), "__get__"):
            return shared
        getter = self._class_attribute(type(owner), "__getattr__") if shared is MISSING else shared
        if getter is not MISSING and type(getter) not in (FunctionType, property, classmethod, staticmethod):
            self.escape(owner)  # to a method that is written in C
            return UNKNOWN if _is(owner, (*_CONTAINERS, torch.Tensor)) else FOREIGN
        return UNKNOWN

    def item(self, mapping: dict, key: Hashable, name: str) -> Any:
        if mapping is sys.modules:  # later imports change nothing that has run
            self.reach(module := mapping.get(key, MISSING))
            return module
        return self._read(mapping, key, partial(dict.get, mapping, key, MISSING), name)

    def free_variable(self, name: str, value: Any) -> None:
        """Notes the read of a free variable, which a function that the code has made may share with a known one."""
        for cell in self.cells.get(name, ()):
            if cell_value(cell) is value:
                self._read(cell, "cell_contents", partial(cell_value, cell), name)

    def loose_attribute(self, name: str) -> None:
        """The code reads this attribute from an object that could be any of those that have escaped."""
        if name not in self._loose_names:
            self._loose_names.add(name)
            for owner in list(self._with_attributes):
                self._read_loosely(owner, [name])

    def escape(self, value: Any, reaching: bool = False) -> None:
        if reaching:
            self.reach(value)
        pythons_own = value is sys.modules or value is vars(builtins)
        if pythons_own or not self.knows(value) or id(value) in self._escaped:
            return
        self._escaped.add(id(value))
        name = f"a {type(value).__name__}"
        if _is(value, _CONTAINERS):
            self._escape_contents(value, name)
            if type(value) in _CONTAINERS or type(value) is OrderedDict:
                return
        elif _is(value, ContextVar):
            self.escape(self._read(value, _Aspect("value"), partial(value.get, MISSING), value.name))
        elif _is(value, weakref.ref):
            self.escape(value(), reaching=True)
        elif _is(value, tuple(_GENERATORS)) and not _is(value, random.SystemRandom):
            self.generators.append((value, _state_of(value), self.line()))
        elif _is(getattr(type(value), "__next__", None), WrapperDescriptorType) and not _is(value, io.IOBase):
            self.refuse("advances an iterator")
        elif _is(value, np.ndarray) and value.dtype.hasobject:
            for item in value.flat:
                self.escape(item, reaching=True)
            self._read(value, _Aspect("items"), lambda: tuple(value.flat), name)
        elif _has_buffer(value):
            self._read(value, _Aspect("bytes"), partial(_checksum, value), name)
        self._with_attributes.append(value)
        self._read_loosely(value, list(self._loose_names))

    def escape_attributes(self, owner: Any) -> None:
        if self.knows(owner) and not _is(owner, nn.Module | ModuleType | type | FunctionType):
            self.escape(_namespace(owner))

    def refuse(self, what: str) -> None:
        self.unguardable.append((self.line(), what))

    def forget(self, write: Write) -> None:
        """Drops the guards on a place and, if that is a list's items, on the places that hold the list."""
        places = write.place, (id(write.holder), ...)
        for key, (_, first) in list(self.found.items()):
            if _place(key) in places or (write.key is ... and first is write.holder):
                del self.found[key]

    def changed(self) -> Iterator[tuple[Read, Any]]:
        """The places that the code has written after reading them, each with its new value."""
        return ((read, now) for read, first in self.found.values() if not same(first, now := read.get()))

    def found_places(self) -> Iterator[Place]:
        """Those that it has read before writing them."""
        return map(_place, self.found)

    def changed_places(self) -> Iterator[Place]:
        return (_place(key) for key, (read, first) in self.found.items() if not same(first, read.get()))

    def settings(self, other_than: Container[Place]) -> Iterator[Read]:
        """The places that hold neither a tensor nor facts about one."""
        for key, (read, first) in self.found.items():
            if not (_is(first, torch.Tensor) or key[-1] == _Aspect("memory") or _place(key) in other_than):
                yield read

    def drawn_from(self) -> list[Any]:
        """The known random generators whose state has changed."""
        return [generator for generator, state, _ in self.generators if repr(_state_of(generator)) != repr(state)]

    def rewind(self) -> None:
        """Undoes all that the code has done to known objects."""
        for write in list(self.snapshots.writes()):
            if not write.is_registration:
                write.undo()
        self.rewind_generators()

    def rewind_generators(self) -> list[Line]:
        """Restores the known random generators, and returns the lines that have drawn from them."""
        lines = []
        for generator, state, line in self.generators:
            if repr(_state_of(generator)) != repr(state):
                next(put for kind, (_, put) in _GENERATORS.items() if isinstance(generator, kind))(generator, state)
                lines.append(line)
        return lines

    def _read(self, holder: Any, key: Hashable, get: Callable[[], Any], name: str) -> Any:
        """Reads a place, and guards it unless the code has itself put the value there."""
        value, place = get(), (id(holder), type(key), key)
        found = self._counters if self.counting else self.found
        if not self.counting:
            self.touched.add((id(holder), ... if key == _Aspect("bytes") else key))
        if place in self._counters and place not in found:
            found[place] = self._counters[place]
        elif place not in found and (type(key) is _Aspect or self.snapshots.is_original(holder, key, value)):
            found[place] = Read(get, name, self.line()), value
            counting, self.counting = self.counting, False
            self.reach(value)
            self.counting = counting
        return value

    def _class_attribute(self, kind: type, name: str) -> Any:
        """Looks up a class attribute. Every base is guarded, since `super()` gets to the later ones."""
        values = [
            vars(base).get(name, MISSING)
            if is_built_in(base)
            else self._read(base, name, partial(vars(base).get, name, MISSING), f"{base.__name__}.{name}")
            for base in kind.__mro__
        ]
        return next((value for value in values if value is not MISSING), MISSING)

    def _reach_class(self, kind: type) -> None:
        for base in kind.__bases__:
            self.reach(base)
        for name, member in list(vars(kind).items()):
            # Python calls these without naming them.
            if name.startswith("__") and type(member) is FunctionType and name not in _PATCHED_BY_COMPILER:
                self._class_attribute(kind, name)

    def _reach_wrapper(self, value: Any) -> None:
        for part in _parts(value):
            self.escape(None if _is(part, ModuleType) else part, reaching=True)
        for cache in _users_caches(value):  # they may grow, but a result that is dropped will be worked out anew
            for key in cache:
                self.item(cache, key, f"the cache of {value.__name__}")

    def _reach_function(self, function: FunctionType) -> None:
        code = function.__code__
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self.cells[name].append(cell)
            self.snapshots.take(cell)
        if str(function.__globals__.get("__name__")).partition(".")[0] in MACHINERY:
            # Its code is not followed. What it calls, such as the function under `@torch.no_grad()`, is.
            for inner in filter(callable, map(cell_value, function.__closure__ or ())):
                self.reach(inner)
        else:
            self._read(function, _Aspect("code"), partial(getattr, function, "__code__"), function.__name__)
            for field in "__defaults__", "__kwdefaults__":
                if getattr(function, field) is None:
                    continue
                name = f"a default of {function.__name__}"
                defaults = self._read(function, _Aspect(field), partial(getattr, function, field), name)
                if _is(defaults, dict):
                    self.escape(defaults)
                for default in defaults if _is(defaults, tuple) else ():
                    self.reach(default)

    def _escape_contents(self, container: Any, name: str) -> None:
        contents = _contents(container)
        if not _is(container, tuple | frozenset):
            self.touched.add((id(container), ...))
            length, original = Read(partial(len, container), name, self.line()), self.snapshots.original(container)
            self.found[id(container), "length"] = length, len(original)
            if contents and not any(_is(item, FakeTensor) for item in contents):  # those are a capture's inputs
                read = length._replace(get=partial(_contents, container))
                self.found[id(container), "contents"] = read, _contents(original)
        for item in contents:
            self.escape(item, reaching=True)

    def _read_loosely(self, owner: Any, names: Iterable[str]) -> None:
        namespaces = [_namespace(owner) or (), *map(vars, (owner if _is(owner, type) else type(owner)).__mro__)]
        for name in names:
            if name == "__dict__" and not hasattr(type(owner), "_is_only_read_by_name"):
                self.escape_attributes(owner)
            elif not name.startswith("__") and any(name in namespace for namespace in namespaces):
                self.escape(self.attribute(owner, name))


def _place(key: tuple[Any, ...]) -> Place:
    """Of a key of `found`."""
    return key[0], key[2] if key[2:] and key[2] != _Aspect("bytes") else ...


def _is(value: Any, kinds: Any) -> bool:
    """Like `isinstance`, which may run the object's own code."""
    return issubclass(type(value), kinds)


def _is_made_anew(owner: Any) -> bool:
    """Whether its fields, such as `T` or `data`, are new objects at each reading."""
    return _is(owner, torch.Tensor | np.ndarray)


def _namespace(value: Any) -> Any:
    return vars(value) if type(value).__dictoffset__ or _is(value, threading.local) else None


def _parts(wrapper: Any) -> list[Any]:
    """What a callable that is written in C holds: a method's object, a partial's arguments, a cache's results."""
    if _is(wrapper, MethodType | BuiltinMethodType):
        return [getattr(wrapper, "__func__", None), wrapper.__self__]
    parts = [part for part in gc.get_referents(wrapper) if part is not _namespace(wrapper) and not _is(part, type)]
    if not hasattr(wrapper, "cache_info"):
        return parts
    caches = [part for part in parts if _is(part, dict)]  # they grow, but what they have stays the same
    return [*(part for part in parts if not _is(part, dict)), *(each for cache in caches for each in cache.values())]


def _users_caches(wrapper: Any) -> list[dict]:
    code = getattr(getattr(wrapper, "__wrapped__", None), "__code__", None)
    if code is None or not hasattr(wrapper, "cache_info") or is_library(code.co_filename):
        return []
    return [part for part in gc.get_referents(wrapper) if _is(part, dict) and part is not _namespace(wrapper)]


def _contents(container: Any) -> tuple[Any, ...]:
    if _is(container, dict):
        return (*dict.keys(container), *dict.values(container))
    return (*container, *container.values()) if _is(container, MappingProxyType) else tuple(container)


def _tensor_facts(tensor: torch.Tensor) -> tuple[Any, ...]:
    dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return tensor.data_ptr() if dense else None, tensor.shape, tensor.dtype, tensor.requires_grad


def _has_buffer(value: Any) -> bool:
    with suppress(TypeError, ValueError), memoryview(value):
        return True
    return False


def _checksum(value: Any) -> tuple[Any, ...]:
    with memoryview(value) as memory:
        return memory.shape, memory.format, zlib.crc32(memory if memory.c_contiguous else memory.tobytes())


def _state_of(generator: Any) -> Any:
    return next(get for kind, (get, _) in _GENERATORS.items() if isinstance(generator, kind))(generator)
