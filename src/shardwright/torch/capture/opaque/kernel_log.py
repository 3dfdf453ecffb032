"""What a stretch of the user's code does, as seen from the kernels that it calls."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from shardwright.torch.capture.opaque.made_up_values import tensors_in
from shardwright.torch.internals import READ_NUMBER, has_values, schema, written_arguments
from shardwright.torch.program import MEAN

_ORDERING, _EQUALITY = ("lt", "le", "gt", "ge"), ("eq", "ne")
_NEGATIVE = (-100, -1)
_TO_PYTHON = ("tolist", "numpy", "__array__", "data_ptr")  # these call no kernel


class KernelLog:
    """`names` has the model's tensors, by their storages. `given` has the code's tensor arguments."""

    def __init__(self, names: Mapping[torch.UntypedStorage, str], given: Sequence[Tensor] = ()) -> None:
        self.names = names
        self.read: set[str] = set()
        self.written: set[str] = set()
        self.reads_values = False  # Python or a result's size depends on them
        self.reads_statistic = False  # Python learns a float, or which side of a threshold something is on
        self.branches = False  # Python learns a truth value
        self.draws = self.makes_masks = self.finds_nan = self.weighs_classes = False
        self.scatters_by_mask = False  # and so takes one example's values from wherever the one before left off
        self.communicates = False
        self.arguments_read: set[int] = set()  # of integers or truth values, which Python learns something of
        self.hides_integers = False  # they go to code whose kernels we do not see
        self.ignored: dict[int, list[int]] = defaultdict(list)  # by argument: what its integers are compared with
        self.counts: list[int] = []  # numbers that a loss may divide by
        self._thresholded, self._origins = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._varying = WeakSet(_storages(each for each in given if not isinstance(each, nn.Parameter)))
        self._found = WeakSet[torch.UntypedStorage]()  # results of `nonzero`
        self._sources = WeakKeyDictionary[torch.UntypedStorage, set[int]]()  # through integers and truth values alone
        for at, tensor in enumerate(given):
            self._origins.setdefault(tensor, set()).add(at)
            self._note_sources([tensor], {at})

    def note(self, op: Any, args: tuple, kwargs: dict, result: Any) -> None:
        name, operands = op.__name__.partition(".")[0].removesuffix("_"), tensors_in((args, kwargs))
        self.read.update(self._names_of(operands))
        self.written.update(self._names_of(written_tensors(op, args, kwargs)))
        draws = torch.Tag.nondeterministic_seeded in getattr(op, "tags", ())
        self.draws |= draws
        if draws or self._varies(operands):
            self._varying.update(_storages(tensors_in(result)))
        integers = [each for each in operands if _is_integer(each)]
        origins = set().union(*(self._origins.get(each, ()) for each in integers))
        self._origins.update({each: origins for each in tensors_in(result) if origins and _is_integer(each)})
        self.hides_integers |= bool(integers) and getattr(op, "namespace", "") not in ("aten", "prim")
        self.scatters_by_mask |= name == "masked_scatter"
        self.makes_masks |= any(each.dtype == torch.bool for each in tensors_in((operands, result)))
        self.finds_nan |= name in ("isnan", "nansum") or (name in _EQUALITY and args[0] is args[1])
        self._note_sources(tensors_in(result), sources := self._sources_of(operands))
        if _has_size_by_values(op, name, operands):
            self.reads_values = True
            self.arguments_read |= sources
            self._found.update(_storages([result] if name == "nonzero" else ()))
        if name == "slice" and _keeps_only_the_first(*args[1:4]):  # as an expert with a capacity does
            self.reads_statistic |= any(storage in self._found for storage in _storages(operands))
        if op is READ_NUMBER or name in ("equal", "allclose"):
            self.note_read(next((each for each in operands if self._varies([each])), operands[0]))
            self.counts += [result] if type(result) is int else []
        elif name in _ORDERING + _EQUALITY:
            self._note_comparison(name, args, result)
        elif name in ("nll_loss_forward", "nll_loss2d_forward") and has_values(args[1]):
            _, target, class_weights, reduction, ignored = args
            self.weighs_classes |= class_weights is not None
            self._note_ignored(target, ignored)
            self.counts += [int((target != ignored).sum())] if reduction == MEAN else []
        elif any(operand in self._thresholded for operand in operands):
            self._thresholded.update({each: True for each in tensors_in(result) if each.dtype == torch.bool})

    def _varies(self, tensors: Sequence[Tensor]) -> bool:
        """Whether any comes from the arguments or from a draw, and not from weights and constants alone."""
        return any(storage in self._varying for storage in _storages(tensors))

    def _sources_of(self, tensors: Sequence[Tensor]) -> set[int]:
        return set().union(*(self._sources.get(storage, ()) for storage in _storages(tensors)))

    def _note_sources(self, tensors: Sequence[Tensor], sources: set[int]) -> None:
        for storage in _storages(each for each in tensors if sources and not each.is_floating_point()):
            self._sources.setdefault(storage, set()).update(sources)

    def note_read(self, tensor: Tensor) -> None:
        self.reads_values = True
        self.arguments_read |= self._sources_of([tensor])
        if not self._varies([tensor]):
            return
        self.hides_integers |= _is_integer(tensor) and tensor.numel() > 1
        self.branches |= tensor.dtype == torch.bool
        self.reads_statistic |= tensor in self._thresholded or (tensor.is_floating_point() and tensor.numel() == 1)

    def _note_comparison(self, name: str, args: tuple, result: Tensor) -> None:
        of_floats = any(each.is_floating_point() for each in tensors_in(args))
        other = None if torch.is_tensor(args[1]) else args[1]
        if of_floats or (name in _ORDERING and result.numel() == 1 and other != 0):
            self._thresholded[result] = True
        elif type(other) is int and (name in _EQUALITY or other == 0):
            self._note_ignored(args[0], *([other] if name in _EQUALITY else _NEGATIVE))

    def _note_ignored(self, tensor: Tensor, *values: int) -> None:
        for at in self._origins.get(tensor, ()):
            self.ignored[at] += [value for value in values if value not in self.ignored[at]]

    def _names_of(self, tensors: list[Tensor]) -> list[str]:
        return [self.names[storage] for storage in _storages(tensors) if storage in self.names]


def _storages(tensors: Iterable[Tensor]) -> Iterator[torch.UntypedStorage]:
    return (tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided)


def written_tensors(op: Any, args: tuple, kwargs: dict) -> list[Tensor]:
    """Batch norm's signature does not admit to what it writes."""
    names = [argument.name for argument in schema(op).arguments] if schema(op) else []
    named = dict(zip(names, args, strict=False)) | kwargs
    statistics = ["running_mean", "running_var"] if named.get("training") and "backward" not in op.__name__ else []
    return tensors_in([named.get(name) for name in (*written_arguments(op), *statistics)])


def _is_integer(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int32, torch.int64)


def _keeps_only_the_first(dim: int = 0, start: int | None = None, end: int | None = None) -> bool:
    """For the arguments of `slice`. An open end comes as the largest integer."""
    return dim == 0 and not start and end is not None and 0 < end < 2**62


def _has_size_by_values(op: Any, name: str, operands: list[Tensor]) -> bool:
    if name == "index":
        return any(index.dtype == torch.bool for index in operands[1:])
    return torch.Tag.dynamic_output_shape in getattr(op, "tags", ())


class LoggingReads(TorchFunctionMode):
    def __init__(self, log: KernelLog) -> None:
        super().__init__()
        self.log = log

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(func, "__name__", "") in _TO_PYTHON:
            self.log.note_read(args[0])
        return func(*args, **(kwargs or {}))
