"""Decides whether a traced pass can stand for every later one, given what its Python read and wrote."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardwright.torch.capture.python.bytecode_tracer import DRAWING, Tracer
from shardwright.torch.capture.python.reported_values import REPORTED, Reported
from shardwright.torch.capture.python.writes import MISSING, Write
from shardwright.torch.capture.untraceable import UntraceableError
from shardwright.torch.guards import Guards, Read
from shardwright.torch.internals import FakeTensor, example_value, tree_leaves
from shardwright.torch.source_lines import is_users

_TRACED = (FakeTensor, torch.SymInt, torch.SymFloat, torch.SymBool, Reported)
_METADATA = (torch.dtype, torch.device, torch.Size, torch.SymInt, int)  # to ask a tensor for these computes nothing


class Effects:
    """What one pass through the user's code has read and written."""

    def __init__(self, *roots: Any) -> None:
        self.tracer = Tracer(*roots)
        self.writes: list[Write] = []
        self.changed: list[Read] = []  # places that it read, and then wrote a Python value to
        self.calls: list[str] = []  # of torch's functions, with their arguments other than tensors

    @contextmanager
    def watching(self) -> Iterator[None]:
        reads = self.tracer.reads
        try:
            with _Logging(self.calls), self.tracer.following():
                yield
        finally:
            self.writes = list(reads.snapshots.writes())
            drawing = [(line, DRAWING) for line in reads.rewind_generators()]
        if refusals := drawing + reads.unguardable:
            line, what = refusals[0]
            raise UntraceableError(what, line)
        for write in self.writes:
            if any(leaf is REPORTED for leaf in tree_leaves(write.new)):
                reads.forget(write)
        # torch's recurrent layers note anew which tensors stand in for their weights.
        self.changed = [read for read, new in reads.changed() if not _traced_leaves(new) and is_users(read.line[0])]

    @property
    def may_differ_next_time(self) -> bool:
        return bool(self.changed) or self.tracer.reads_clock or self.tracer.file_line is not None

    def left_tensors(self, others_than: Iterable[torch.Tensor]) -> dict[str, tuple[torch.Tensor, bool]]:
        """The tensors that the pass stored in objects, by name, each with whether it took the place of another."""
        left: dict[str, tuple[torch.Tensor, bool]] = {}
        skipped = set(map(id, others_than))
        for write in self.writes:
            old = {id(leaf) for leaf in tree_leaves(write.old) if torch.is_tensor(leaf)}
            for position, leaf in enumerate(tree_leaves(write.new)):
                if isinstance(leaf, FakeTensor) and id(leaf) not in skipped | old:
                    name = write.name if leaf is write.new else f"{write.name}[{position}]"
                    left[name + "'" * sum(other.rstrip("'") == name for other in left)] = leaf, bool(old)
        return left

    def require_repeated_by(self, second: "Effects", builds_tables: bool) -> None:
        """Raises for a second pass that differs, as with a counter. A value that is cached on first use is harmless."""
        if second.tracer.file_line:
            raise UntraceableError("reads a file", second.tracer.file_line)
        later = iter(self.calls)
        alike = all(call in later for call in second.calls) if builds_tables else self.calls == second.calls
        if changed := second.changed or ([] if alike else self.changed):
            raise UntraceableError(f"changes the Python value {changed[-1].name}", changed[-1].line)
        if not alike:
            raise UntraceableError("computes with the clock", None)


@contextmanager
def leaving_no_trace() -> Iterator[list[Effects]]:
    """Yields a list for the passes of one capture. If that fails, the user's objects are put back as they were."""
    passes: list[Effects] = []
    try:
        yield passes
    except BaseException:
        undo(passes, everything=True)
        raise


def undo(passes: Sequence[Effects], everything: bool) -> None:
    """Undoes all writes, or only those of traced values. Then a list that a hook logs to keeps its new entry."""
    for effects in reversed(passes):
        for write in effects.writes:
            if (everything and not write.is_registration) or _traced_leaves(write.new):
                write.undo()
        effects.writes = [write for write in effects.writes if not (everything or _traced_leaves(write.new))]


def guards_of(passes: Sequence[Effects], own_tensors: Iterable[torch.Tensor]) -> Guards:
    """The guards on all that the passes read, except the model's own tensors, which are a capture's inputs."""
    own = set(map(id, own_tensors))
    found = {place: item for effects in passes for place, item in effects.tracer.reads.found.items()}
    return Guards(read for read, first in found.values() if not (_stood_in(first) and id(read.get()) in own))


def _stood_in(value: Any) -> bool:
    """Whether it may be a model's tensor, which during a trace is fake or has moved to the buffers."""
    return value is MISSING or isinstance(value, FakeTensor)


def _traced_leaves(value: Any) -> Sequence[Any]:
    return [leaf for leaf in tree_leaves(value) if issubclass(type(leaf), _TRACED)]


class _Logging(TorchFunctionMode):
    def __init__(self, calls: list[str]) -> None:
        super().__init__()
        self.calls = calls

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not isinstance(result, _METADATA):
            leaves = map(example_value, tree_leaves((args, kwargs)))
            values = [leaf for leaf in leaves if isinstance(leaf, bool | int | float | str)]
            self.calls.append(f"{getattr(func, '__name__', '')}{values}")
        return result
