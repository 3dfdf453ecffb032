"""The activation memory of one stage on one microbatch, found by following each tensor's lifetime."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardwright.core.graph import Graph
from shardwright.pipeline.activation_checkpointing import Segment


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
    indices, received, sent, _ = segment
    ops = [graph.ops[index] for index in indices]
    owner: dict[int, int] = {index: index for index in received}
    size = {-1: 0} | {index: graph.ops[index].result_bytes for index in (*received, *indices)}
    last_use: dict[int, int] = {}
    first_saver: dict[int, int] = {}
    for index, op in zip(indices, ops, strict=True):
        owner[index] = (owner[op.inputs[0]] if op.inputs else -1) if op.view else index
        for value in (*op.inputs, index):
            last_use[owner[value]] = index
        for value in op.saves:
            first_saver.setdefault(owner[value], index)

    # Autograd holds on to a received tensor until its gradient is known.
    kept = {*first_saver, *(index for index in received if graph.ops[index].differentiable)}
    dying, released = dict.fromkeys(indices, 0), dict.fromkeys(indices, 0)
    for storage in last_use.keys() - kept - received - {owner[index] for index in sent}:
        dying[last_use[storage]] += size[storage]
    live = forward_peak = sum(size[index] for index in received)
    for index, op in zip(indices, ops, strict=True):
        live += op.saved_bytes + (0 if op.view else op.result_bytes)
        forward_peak = max(forward_peak, live)
        live -= dying[index]
    held = sum(size[storage] for storage in kept) + sum(op.saved_bytes for op in ops)

    # A deferred weight gradient needs the op's input and the gradient of its result.
    for_weights = {owner[value] for op in ops if op.defers for value in op.saves}
    retained = {index: op.defers * (op.saved_bytes + op.result_bytes) for index, op in zip(indices, ops, strict=True)}
    for storage in first_saver.keys() - received:
        released[first_saver[storage]] += size[storage]
        retained[first_saver[storage]] += size[storage] * (storage in for_weights)
    gradients = {index for index in sent if graph.ops[index].differentiable}
    live = backward_peak = deferring_peak = held + sum(size[index] for index in gradients)
    deferred = 0
    for index, op in zip(reversed(indices), reversed(ops), strict=True):
        backward_peak = max(backward_peak, live + op.scratch_bytes)
        deferring_peak = max(deferring_peak, live + op.scratch_bytes + deferred)
        for value in op.inputs if op.differentiable else ():
            if value not in gradients and graph.ops[value].differentiable:
                gradients.add(value)
                live += size[value]
        live -= released[index] + op.saved_bytes + op.result_bytes * (index in gradients and index not in sent)
        deferred += retained[index]
    deferred += sum(size[storage] for storage in for_weights & received)
    return Activations(forward_peak, held, backward_peak, deferring_peak, deferred)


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
        replay = (part.forward_peak + size(gradients & segment.results)) * segment.recomputed
        gradients -= segment.results
        passing = beside + size(gradients)
        backward_peak = max(backward_peak, passing + max(replay, part.backward_peak))
        deferring_peak = max(deferring_peak, passing + deferred + max(replay, part.deferring_peak))
        deferred += part.deferred
        gradients |= {index for index in segment.received if graph.ops[index].differentiable}
    return Activations(forward_peak, held, backward_peak, deferring_peak, deferred)
