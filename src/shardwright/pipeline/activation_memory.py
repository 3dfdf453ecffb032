"""The activation memory of one stage on one microbatch, found by following each tensor's lifetime."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from shardwright.core.graph import Graph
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


def segment_activations(graph: Graph, segment: Segment) -> Activations:
    """For a segment that is not recomputed, or is being replayed."""
    lifetimes = _Lifetimes(graph, segment)
    return Activations(lifetimes.forward_peak(), lifetimes.held, *lifetimes.backward())


class _Lifetimes:
    """Memory is known by the op that allocated it, and that of a parameter or the batch as -1."""

    def __init__(self, graph: Graph, segment: Segment) -> None:
        self.graph, (indices, self.received, self.sent, _) = graph, segment
        self.ops = {index: graph.ops[index] for index in indices}
        self.owner = owner = {index: index for index in self.received}
        self.size = {-1: 0} | {index: graph.ops[index].result_bytes for index in (*self.received, *indices)}
        self.last_use: dict[int, int] = {}
        self.first_saver: dict[int, int] = {}
        for index, op in self.ops.items():
            owner[index] = (owner[op.inputs[0]] if op.inputs else -1) if op.view else index
            for value in (*op.inputs, index):
                self.last_use[owner[value]] = index
            for value in op.saves:
                self.first_saver.setdefault(owner[value], index)
        # Autograd holds on to a received tensor until its gradient is known.
        self.kept = {*self.first_saver, *self._differentiable(self.received)}
        self.held = self._total(self.kept) + sum(op.saved_bytes for op in self.ops.values())

    def forward_peak(self) -> int:
        freed_bytes = dict.fromkeys(self.ops, 0)
        for storage in self.last_use.keys() - self.kept - self.received - {self.owner[index] for index in self.sent}:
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
        gradients, deferred = self._differentiable(self.sent), 0
        live = peak = deferring_peak = self.held + self._total(gradients)
        for index, op in reversed(self.ops.items()):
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


def stage_activations(graph: Graph, segments: Sequence[Segment], parts: Sequence[Activations]) -> Activations:
    """`parts` has each segment's own figures. All segments but the last are recomputed."""

    def size(values: Collection[int]) -> int:
        return sum(graph.ops[index].result_bytes for index in values)

    kept: set[int] = set()
    besides = []  # what the segments before each one keep
    for segment in segments:
        besides.append(size(kept - segment.received))
        kept |= segment.received
    held = size(kept) if segments[-1].recomputed else besides[-1] + parts[-1].held
    forward_peak = max(beside + part.forward_peak for beside, part in zip(besides, parts, strict=True))

    backward_peak = deferring_peak = deferred = 0
    gradients = {index for segment in segments for index in segment.results if graph.ops[index].differentiable}
    gradients -= kept
    for segment, part, beside in zip(reversed(segments), reversed(parts), reversed(besides), strict=True):
        replay = part.forward_peak + size(gradients & segment.results) if segment.recomputed else 0
        gradients -= segment.results
        passing = beside + size(gradients)
        backward_peak = max(backward_peak, passing + max(replay, part.backward_peak))
        deferring_peak = max(deferring_peak, passing + deferred + max(replay, part.deferring_peak))
        deferred += part.deferred
        gradients |= {index for index in segment.received if graph.ops[index].differentiable}
    return Activations(forward_peak, held, backward_peak, deferring_peak, deferred)
