"""The Python values that a capture takes as constants. When one of them changes, the capture is out of date."""

import dis
from collections.abc import Callable, Collection, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import nn

from shardwright.torch.state import SCALARS

_PLAIN = (*SCALARS, np.generic)
_DENSE = (torch.Tensor, nn.Parameter)
_LONGEST_CONTAINER = 256  # of a longer one, such as a vocabulary, only the length is watched


def plain_attributes(model: nn.Module) -> dict[str, Any]:
    """The numbers and flags on the model's modules, such as `training` or a dropout's `p`."""
    return {
        f"{path}.{name}".lstrip("."): value
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, bool | int | float | np.number)
    }


def settings(model: nn.Module, loss: Callable[..., Any]) -> list[Any]:
    """Compares equal for as long as the model and the loss would be traced the same way."""
    walk = _Walk({id(module) for module in model.modules()})
    walk.visit(model)
    walk.visit(loss)
    return walk.found


class _Walk:
    def __init__(self, own_modules: Collection[int]) -> None:
        self.own_modules = own_modules
        self.found: list[Any] = []
        self.seen: set[Any] = set()

    def visit(self, value: Any, attributes: Collection[str] | None = None) -> None:
        """Of an object that a function reads, only the `attributes` that the function mentions count."""
        if isinstance(value, _PLAIN):
            self.found.append(value if value == value else "nan")
        elif isinstance(value, torch.Tensor):  # a capture reads its memory at every step
            self.found.append(value.data_ptr() if type(value) in _DENSE and not value.is_sparse else id(value))
        elif (key := (id(value), None if callable(value) else attributes)) not in self.seen:
            self.seen.add(key)
            self._open(value, attributes)

    def _open(self, value: Any, attributes: Collection[str] | None) -> None:
        if isinstance(value, dict | list | tuple):
            self.found.append(len(value))
            if len(value) <= _LONGEST_CONTAINER:
                for item in value.values() if isinstance(value, dict) else value:
                    self.visit(item, attributes)
        elif isinstance(value, nn.Module):
            self._module(value)
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType):
            self.visit(value.__func__)
            self.visit(value.__self__, _names(getattr(value.__func__, "__code__", None))[1])
        elif isinstance(value, partial):
            for part in value.func, value.args, value.keywords:
                self.visit(part, _names(getattr(value.func, "__code__", None))[1])
        elif isinstance(value, type | ModuleType) or not hasattr(value, "__dict__"):
            self.found.append(id(value))
        else:
            for name, member in vars(value).items():
                if isinstance(member, _PLAIN) if attributes is None else name in attributes:
                    self.visit(member, attributes)

    def _module(self, module: nn.Module) -> None:
        """The model's own tensors are inputs of the capture, so they may be replaced at will."""
        own = id(module) in self.own_modules
        self.found.append(module)
        self.visit(type(module).forward)
        for value in vars(module).values():
            members = value.values() if isinstance(value, dict) else (value,)
            if members and not (own and any(map(torch.is_tensor, members))):
                self.visit(value)

    def _function(self, function: FunctionType) -> None:
        self.found.append(function.__code__)
        if function.__module__ and function.__module__.partition(".")[0] in ("torch", "transformers", "diffusers"):
            return
        global_names, attributes = _names(function.__code__)
        for value in (*_closure(function), *map(function.__globals__.get, global_names)):
            self.visit(value, attributes)


def _closure(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # not assigned yet
            yield None


@lru_cache(maxsize=1024)
def _names(code: CodeType | None) -> tuple[tuple[str, ...], frozenset[str]]:
    """The globals and the attributes that the code reads, in its comprehensions and inner functions too."""
    if code is None:
        return (), frozenset()
    inner = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    read = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    global_names = dict.fromkeys([*read, *(name for names, _ in inner for name in names)])
    return tuple(global_names), frozenset(code.co_names).union(*(names for _, names in inner))
