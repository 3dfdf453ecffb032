"""The arguments of an opaque call: tensors and sizes, which differ from step to step, and objects, which are kept."""

import enum
from collections.abc import Callable
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch

from shardwright.torch.capture.opaque.call_sites import Invocation
from shardwright.torch.capture.python.writes import cell_value
from shardwright.torch.guards import COMPARED_BY_VALUE
from shardwright.torch.internals import OPERATOR_TYPES, tree_flatten
from shardwright.torch.kernels.opaque_call import Arguments

_IMMUTABLE = (*COMPARED_BY_VALUE, torch.dtype, enum.Enum, type, type(...), *OPERATOR_TYPES)
Existed = Callable[[Any], bool]  # whether an object was there before the pass


def arguments_of(call: Invocation, existed: Existed) -> Arguments:
    """A list or a dict that was there before the pass stays one object, since the call may change it."""
    leaves, tree = tree_flatten(
        (call.args, call.kwargs), lambda value: isinstance(value, list | dict) and existed(value)
    )
    return Arguments(leaves, tree)


def sizes_of(arguments: Arguments) -> list[Any]:
    """All the numbers that the sizes of the results might follow from."""
    numbers = [leaf for leaf in arguments.leaves if type(leaf) in (int, torch.SymInt)]
    return [*(size for tensor in arguments.tensors for size in tensor.shape), *numbers]


def can_be_kept(value: Any, existed: Existed) -> bool:
    """Whether every step could be given this same object: it holds nothing that the traced pass has made."""
    if isinstance(value, _IMMUTABLE) or existed(value):
        return True
    if isinstance(value, BuiltinFunctionType):
        return not isinstance(value.__self__, torch.Tensor | list | dict | set) or existed(value.__self__)
    if isinstance(value, FunctionType):
        defaults = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        parts = [part for part in (*map(cell_value, value.__closure__ or ()), *defaults) if part is not value]
    elif isinstance(value, MethodType):
        parts = [value.__self__]
    elif isinstance(value, partial):
        parts = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, tuple | frozenset):
        parts = list(value)
    else:
        return False
    return all(can_be_kept(part, existed) for part in parts)
