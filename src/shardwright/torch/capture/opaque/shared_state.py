"""What opaque calls share with each other, and with traced code, other than through arguments and results.

Traced code does not run again. So a call must not read what that has written, nor write what that reads.
"""

import random
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import nn

from shardwright.core.errors import CaptureError
from shardwright.torch.capture.opaque.call_sites import WHOLE_LOSS, WidenError
from shardwright.torch.capture.opaque.probe_run import ProbedCall, ProbeRun
from shardwright.torch.capture.python.bytecode_tracer import DRAWING
from shardwright.torch.capture.python.reads import Place
from shardwright.torch.capture.python.writes import Write
from shardwright.torch.guards import Read
from shardwright.torch.internals import members_of
from shardwright.torch.source_lines import source_line

GLOBAL_GENERATORS = "Python's or NumPy's random state"


class State(NamedTuple):
    names: tuple[str, ...]  # of all that changes from call to call and that this call uses. The model's tensors' own
    is_private: bool  # those are Python values that only calls like it, on the same module, use
    has_effects: bool  # it writes to Python's objects, if only to log
    settings: list[Read]  # the other Python values that it reads

    @property
    def draws(self) -> bool:
        return GLOBAL_GENERATORS in self.names


def states_of(run: ProbeRun, writes: Sequence[Write]) -> list[State]:
    """For each of the run's calls. `writes` has all that the run had written, and that is undone by now."""
    names = _Names(run)
    written = {write.place: write for call in run.calls for write in call.writes}
    changed_tensors = {name for call in run.calls for name in call.log.written}
    lasting = [write for write in writes if not write.is_registration]
    by_traced_code = _Places(write.place for write in lasting if write.place not in written)
    by_calls = _Places([*written, *(write.place for write in writes if write.is_registration)])
    written = {place: write for place, write in written.items() if not write.is_registration}
    carried_over = _Places(place for call in run.calls for place in call.tracer.reads.found_places())
    traced_reads, states = _Places(run.tracer.reads.touched), []
    uses = [_Places([*call.tracer.reads.touched, *(write.place for write in call.writes)]) for call in run.calls]
    for number, call in enumerate(run.calls):
        reads = call.tracer.reads
        _require_repeatable(call)
        own_writes = [write for write in call.writes if not (write.is_registration or _wraps_anew(write))]
        outdated = (place for place in reads.changed_places() if place not in by_calls)
        if call.site != WHOLE_LOSS and (
            any(outdated)
            or any(place in by_traced_code for place in reads.touched)
            or any(write.place in traced_reads for write in own_writes)
            or not (run.log.written.isdisjoint(call.log.read) and run.log.read.isdisjoint(call.log.written))
        ):
            raise call.widened()
        if call.site != WHOLE_LOSS:
            _require_only_writer(call, own_writes, run.tracer.reads.stored)
        own = [write for place, write in written.items() if place in carried_over and place in uses[number]]
        sharers = (other for other, its in zip(run.calls, uses, strict=True) if any(each.place in its for each in own))
        is_private = all((other.site, other.modules[:1]) == (call.site, call.modules[:1]) for other in sharers)
        used = list(map(names.of, own))
        used += sorted(call.log.read & changed_tensors)
        used += [names.of_object(each, "a tensor outside the model") for each in call.foreign_tensors]
        used += [names.of_generator(each) for each in call.generators]
        used += [GLOBAL_GENERATORS] if any(what == DRAWING for _, what in reads.unguardable) else []
        is_private &= len(used) == len(own)
        states.append(State(tuple(dict.fromkeys(used)), is_private, bool(own_writes), list(reads.settings(by_calls))))
    return states


def _wraps_anew(write: Write) -> bool:
    """Whether it only puts a parameter's own memory in another object, as a quantized layer may."""
    old, new = write.old, write.new
    are_parameters = isinstance(old, nn.Parameter) and isinstance(new, nn.Parameter)
    return are_parameters and old.untyped_storage() is new.untyped_storage()


def _require_only_writer(call: ProbedCall, writes: Sequence[Write], traced_keys: Collection[Any]) -> None:
    """Traced code has assigned to those names, in some object. That may be another module of the call's class."""
    if shared := [write for write in writes if write.key in traced_keys]:
        are_own = bool(call.modules) and all(write.holder is vars(call.modules[0]) for write in shared)
        whole_class = [call.site._replace(path=None)] if are_own else []
        raise WidenError(call.site, whole_class + call.callers)


def _require_repeatable(call: ProbedCall) -> None:
    for line, what in call.tracer.reads.unguardable:
        if what != DRAWING:
            raise CaptureError(
                f"Cannot capture the model: {source_line(line)} {what}, so it cannot be run to see what it does "
                "without using up values. Pass that value in the batch."
            )


class _Places:
    """A place whose key is `...` is all of a container, and so overlaps each of its items."""

    def __init__(self, places: Iterable[Place]) -> None:
        self._places = set(places)
        self._holders = {holder for holder, _ in self._places}

    def __contains__(self, place: Any) -> bool:
        holder, key = place
        return holder in self._holders if key is ... else not self._places.isdisjoint([place, (holder, ...)])


class _Names:
    def __init__(self, run: ProbeRun) -> None:
        self._given: dict[Hashable, str] = {}
        self._buffers = {
            (id(members_of(place.module)[1]), place.attribute): name
            for name, slot in run.subject.slots.items()
            for place in slot.places
        }

    def of(self, write: Write) -> str:
        """A buffer that keeps its shape can be copied to the other ranks, as one that is changed in place is."""
        if write.place in self._buffers and getattr(write.new, "shape", None) == write.old.shape:
            return self._buffers[write.place]
        return self._unique(write.place, f"the Python value {write.name}")

    def of_generator(self, generator: object) -> str:
        is_global = any(generator is draw.__self__ for draw in (random.random, np.random.rand))  # type: ignore[attr-defined]
        return GLOBAL_GENERATORS if is_global else self.of_object(generator, "a random generator's state")

    def of_object(self, holder: object, name: str) -> str:
        return self._unique(id(holder), name)

    def _unique(self, identity: Hashable, name: str) -> str:
        if identity not in self._given:
            namesakes = sum(each.partition(" #")[0] == name for each in self._given.values())
            self._given[identity] = f"{name} #{namesakes + 1}" if namesakes else name
        return self._given[identity]
