"""Opaque calls that return a tensor for some batches and `None` for others, as a mask for flash attention does.

A trace holds for one of the two. But where traced code only hands the result on to other opaque calls, the call is
*deferred*: those get its arguments, and make it themselves.
"""

import sys
import traceback
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from itertools import count, dropwhile, zip_longest
from types import FrameType
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from torch import Tensor

from shardwright.torch.batch import Batch
from shardwright.torch.capture.opaque.call_sites import WHOLE_LOSS, Invocation, Site, WidenError
from shardwright.torch.capture.opaque.made_up_values import tensors_in
from shardwright.torch.capture.opaque.probe_batches import with_other_padding
from shardwright.torch.capture.opaque.probe_run import ProbedCall, ProbeRun
from shardwright.torch.capture.opaque.shared_state import State
from shardwright.torch.guards import COMPARED_BY_VALUE
from shardwright.torch.internals import tree_leaves

Run = TypeVar("Run", bound=ProbeRun)


def sites_to_defer(
    run: ProbeRun, batch: Batch, states: Sequence[State], variants: Iterable[Sequence[ProbedCall]]
) -> set[Site]:
    """`run` is on the `batch`. Raises if traced code would depend on which of the two a call returns."""
    may_differ = any(call.log.reads_values and call.site != WHOLE_LOSS for call in run.calls)
    other_batch = with_other_padding(batch) if may_differ else None
    other = _completed(ProbeRun(run.subject, run.values.computes, measures=False), other_batch) if other_batch else None
    by_padding = _with_other_nones(run.calls, other.calls if other else ())
    optional = by_padding.union(*(_with_other_nones(run.calls, calls) for calls in variants))
    for call, state in zip(run.calls, states, strict=True):
        if call.site in optional and not (call.site in by_padding and _is_pure(call, state)):
            raise call.widened()
    if optional and other_batch:
        first = next(call for call in run.calls if call.site in optional)
        courses = (_completed(_Course(run, optional), each) for each in (batch, other_batch))
        _require_same_course(first, *courses)
    return optional


def _with_other_nones(calls: Sequence[ProbedCall], others: Sequence[ProbedCall]) -> set[Site]:
    pairs = (pair for pair in zip(calls, others, strict=False) if pair[0].site == pair[1].site)
    return {call.site for call, other in pairs if call.returned.leaves.count(None) != other.returned.leaves.count(None)}


def _is_pure(call: ProbedCall, state: State) -> bool:
    """Whether it may be made later, and many times, for its one result."""
    has_one_result = call.returned.tree.is_leaf() and not any(each.requires_grad for each in call.given.tensors)
    return has_one_result and not (
        call.modules or call.log.read or call.log.draws or call.overwritten or state.names or state.has_effects
    )


class _Event(NamedTuple):
    """A kernel or an opaque call that traced code has made."""

    what: Any
    holders: list[Site]  # the calls around it, from the innermost that has an optional tensor in a variable
    reads_result: bool = False  # it is a kernel, and has been given an optional tensor


class _Course(ProbeRun):
    """A run that notes what the code outside the opaque calls does."""

    def __init__(self, like: ProbeRun, optional: Collection[Site]) -> None:
        super().__init__(like.subject, like.values.computes, measures=False)
        self.optional, self.events = optional, list[_Event]()
        self._results: dict[int, Any] = {}
        self._numbers, self._count = WeakKeyDictionary[Any, int](), count()  # of storages, as they are made

    def _own_copy(self, tensor: Tensor) -> Tensor:
        return self._numbered(super()._own_copy(tensor))

    def _kernel(self, op: Any, args: tuple, kwargs: dict) -> Any:
        if self.running:
            return super()._kernel(op, args, kwargs)
        self._note(op, (args, kwargs))
        return self._numbered(super()._kernel(op, args, kwargs))

    def _call(self, invocation: Invocation) -> Any:
        self._note(invocation.site, (invocation.args, invocation.kwargs))
        result = super()._call(invocation)
        if invocation.site not in self.optional:
            return self._numbered(result)
        if result is not None:
            self._results[id(result)] = result
        return result

    def _numbered(self, result: Any) -> Any:
        for tensor in tensors_in(result):
            self._numbers.setdefault(tensor.untyped_storage(), next(self._count))
        return result

    def _label(self, value: Any) -> Any:
        """The same in both runs, if traced code has come by the value in the same way."""
        if value is None or id(value) in self._results:
            return None
        if not isinstance(value, Tensor):
            return repr(value) if isinstance(value, COMPARED_BY_VALUE) else self.subject.sites.paths.get(id(value))
        storage = value.untyped_storage()
        return self._names.get(storage) or self._numbers.get(storage), value.storage_offset(), value.stride()

    def _note(self, callee: Any, arguments: Any) -> None:
        def holds_no_result(frame: FrameType) -> bool:
            return self._results.keys().isdisjoint(map(id, frame.f_locals.values()))

        with self.tracer.paused():
            holding = list(dropwhile(holds_no_result, (frame for frame, _ in traceback.walk_stack(sys._getframe()))))
            holders, leaves = self.subject.sites.around(holding) if holding else [], tree_leaves(arguments)
            reads_result = not (isinstance(callee, Site) or self._results.keys().isdisjoint(map(id, leaves)))
            self.events.append(_Event((callee, list(map(self._label, leaves))), holders, reads_result))


def _completed(run: Run, batch: Batch) -> Run | None:
    with suppress(Exception, WidenError), run.having_run(batch):
        return run
    return None


def _require_same_course(call: ProbedCall, one: _Course | None, other: _Course | None) -> None:
    """Where they part, or both compute with a result, the function that has looked at it must be opaque."""
    if not (one and other):
        raise call.widened()
    for own, its in zip_longest(one.events, other.events, fillvalue=_Event(None, [])):
        if own.what != its.what or own.reads_result:
            raise WidenError(call.site, own.holders or its.holders or call.callers)
