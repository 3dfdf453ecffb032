"""The activation memory of one stage on one microbatch, found by following each tensor's lifetime."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardwright.core.graph import Graph
from shardwright.pipeline.recomputable_ops import Selection
from shardwright.pipeline.recompute_segments import Segment


class Activations(NamedTuple):
    """All in bytes, with what the stage received included."""

    forward_peak: int
    held: int  # from the end of the forward pass until the backward pass
    backward_peak: int
    deferring_peak: int  # of a backward pass that defers its weight gradients
    deferred: int  # from the end of such a pass until the weight pass


def storages(graph: Graph) -> list[int | None]:
    """For each op, the op that allocated its result; `None` for a view of a parameter or of the batch."""
    owner: list[int | None] = []
    for index, op in enumerate(graph.ops):
        owner.append((owner[op.inputs[0]] if op.inputs else None) if op.view else index)
    return owner


class SegmentActivations(NamedTuple):
    """Of a segment on its own. One that is recomputed whole has those of its replay."""

    activations: Activations
    shared: frozenset[int]  # what it holds among the values that it receives or hands on, which others may hold too
    own_bytes: int  # the rest of what it holds


def segment_activations(graph: Graph, segment: Segment) -> SegmentActivations:
    lifetimes = _Lifetimes(graph, segment)
    activations = Activations(lifetimes.forward_peak(), lifetimes.held, *lifetimes.backward())
    results = {lifetimes.owner[value]: value for value in sorted(segment.results)}
    shared = {results[storage] for storage in lifetimes.kept & results.keys() - segment.received}
    shared |= lifetimes.kept & segment.received
    return SegmentActivations(activations, frozenset(shared), lifetimes.held - _size(graph, shared))


def _size(graph: Graph, values: Iterable[int]) -> int:
    return sum(graph.ops[index].result_bytes for index in values)


class _Lifetimes:
    """Memory is known by the op that allocated it, and that of a parameter or the batch as -1."""

    def __init__(self, graph: Graph, segment: Segment) -> None:
        self.graph, self.received, self.sent = graph, segment.received, segment.results
        self.ops = {index: graph.ops[index] for index in segment.ops}
        self.owner = owner = {index: index for index in self.received}
        self.size = {-1: 0} | {index: graph.ops[index].result_bytes for index in (*self.received, *segment.ops)}
        self.last_use: dict[int, int] = {}
        self.first_saver: dict[int, int] = {}
        for index, op in self.ops.items():
            owner[index] = (owner[op.inputs[0]] if op.inputs else -1) if op.view else index
            for value in (*op.inputs, index):
                self.last_use[owner[value]] = index
            for value in op.saves:
                self.first_saver.setdefault(owner[value], index)
        self.selection = selection = segment.selection or Selection()
        self.replayed = selection.ops | selection.casts
        self.replay_inputs = {owner[value] for index in self.replayed for value in self.ops[index].inputs}
        self.replay_inputs -= selection.ops
        # Autograd holds on to a received tensor until its gradient is known.
        self.kept = self.first_saver.keys() - selection.ops | self.replay_inputs | self._differentiable(self.received)
        internal_bytes = sum(op.saved_bytes for index, op in self.ops.items() if index not in self.replayed)
        self.held = self._total(self.kept) + internal_bytes

    def forward_peak(self) -> int:
        freed_bytes = dict.fromkeys(self.ops, 0) | {index: self.ops[index].saved_bytes for index in self.replayed}
        for storage in self.last_use.keys() - self.kept - self.received - {self.owner[index] for index in self.sent}:
            if storage >= 0:
                freed_bytes[self.last_use[storage]] += self.size[storage]
        live = peak = self._total(self.received)
        for index, op in self.ops.items():
            live += op.saved_bytes + (0 if op.view else op.result_bytes)
            peak = max(peak, live)
            live -= freed_bytes[index]
        return peak

    def backward(self) -> tuple[int, int, int]:
        """Its peak, its peak if it defers the weight gradients, and what those then hold."""
        # A deferred weight gradient needs the op's input and the gradient of its result.
        for_weights = {self.owner[value] for op in self.ops.values() if op.defers for value in op.saves}
        freed_bytes, retained_bytes = self._saved_first(self.first_saver), self._saved_first(for_weights)
        gradients, deferred, replay_at = self._differentiable(self.sent), 0, self._replay_start()
        live = peak = deferring_peak = self.held + self._total(gradients)
        for index, op in reversed(self.ops.items()):
            if index == replay_at:
                during, after = self._replay()
                peak, deferring_peak = max(peak, live + during), max(deferring_peak, live + during + deferred)
                live += after
            peak = max(peak, live + op.scratch_bytes)
            deferring_peak = max(deferring_peak, live + op.scratch_bytes + deferred)
            for value in op.inputs if op.differentiable else ():
                if value not in gradients and self.graph.ops[value].differentiable:
                    gradients.add(value)
                    live += self.size[value]
            live -= freed_bytes[index] + op.saved_bytes
            live -= op.result_bytes if index in gradients and index not in self.sent else 0
            deferred += retained_bytes[index] + (op.saved_bytes + op.result_bytes if op.defers else 0)
        return peak, deferring_peak, deferred + self._total(for_weights & self.received)

    def _replay_start(self) -> int | None:
        """The first op of the backward pass that needs something which was dropped."""
        for index, op in reversed(self.ops.items()) if self.replayed else ():
            if index in self.replayed and (op.saves or op.saved_bytes or op.parameters):
                return index
            if any(self.owner[value] in self.selection.ops for value in op.saves):
                return index
        return None

    def _replay(self) -> tuple[int, int]:
        """What running the selected ops again adds at its peak, and what it has added at its end."""
        order, again = sorted(self.replayed), self.selection.ops
        last_use = {self.owner[value]: index for index in order for value in (*self.ops[index].inputs, index)}
        freed_bytes = dict.fromkeys(order, 0)
        for storage in last_use.keys() & again - self.first_saver.keys():
            freed_bytes[last_use[storage]] += self.size[storage]
        live = peak = 0
        for index in order:
            op = self.ops[index]
            live += op.saved_bytes + (op.result_bytes if index in again and not op.view else 0)
            peak = max(peak, live)
            live -= freed_bytes[index]
        return peak, live - self._total(self.replay_inputs - self.first_saver.keys() - self.received)

    def _saved_first(self, storages: Iterable[int]) -> dict[int, int]:
        """For each op, the bytes of these that it is the first to save, and so the last to need."""
        sizes = dict.fromkeys(self.ops, 0)
        for storage in set(storages) - self.received:
            sizes[self.first_saver[storage]] += self.size[storage]
        return sizes

    def _differentiable(self, values: Iterable[int]) -> set[int]:
        return {index for index in values if self.graph.ops[index].differentiable}

    def _total(self, values: Iterable[int]) -> int:
        return sum(self.size[index] for index in values)


def activations_by_segment(
    graph: Graph, segments: Sequence[Segment], parts: Sequence[SegmentActivations]
) -> list[Activations]:
    """The whole stage's bytes during and after each segment's passes. `parts` has each segment's own figures."""
    made = {value for segment in segments for value in segment.results}
    last_reader = {value: at for at, segment in enumerate(segments) for value in segment.received}
    kept: set[int] = set()
    waiting = last_reader.keys() - made  # for a later segment, or to be sent
    own_bytes, forward = 0, []
    for at, (segment, part) in enumerate(zip(segments, parts, strict=True)):
        beside = own_bytes + _size(graph, kept - segment.received)
        peak = beside + _size(graph, waiting - kept - segment.received) + part.activations.forward_peak
        kept |= segment.received if segment.recomputed_whole else part.shared
        own_bytes += 0 if segment.recomputed_whole else part.own_bytes
        waiting = {value for value in waiting | segment.results if last_reader.get(value) != at}
        forward.append((beside, peak, own_bytes + _size(graph, kept)))

    def differentiable(values: Iterable[int]) -> set[int]:
        return {index for index in values if graph.ops[index].differentiable}

    found, deferred, gradients = [], 0, differentiable(made - last_reader.keys())
    for segment, (own, _, _), (beside, peak, held) in zip(segments[::-1], parts[::-1], forward[::-1], strict=True):
        replay = own.forward_peak + _size(graph, gradients & segment.results) if segment.recomputed_whole else 0
        gradients -= segment.results
        passing = beside + _size(graph, gradients)
        peaks = passing + max(replay, own.backward_peak), passing + deferred + max(replay, own.deferring_peak)
        deferred += own.deferred
        gradients |= differentiable(segment.received)
        found.append(Activations(peak, held, *peaks, deferred))
    return found[::-1]


def stage_activations(by_segment: Sequence[Activations]) -> Activations:
    forward_peaks, held, backward_peaks, deferring_peaks, deferred = zip(*by_segment, strict=True)
    return Activations(max(forward_peaks), held[-1], max(backward_peaks), max(deferring_peaks), deferred[0])
