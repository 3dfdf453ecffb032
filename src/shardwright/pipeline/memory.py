"""The activation memory of one stage on one microbatch, found by following each tensor's lifetime."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardwright.core.graph import Graph


class Activations(NamedTuple):
    """All in bytes, with what the stage received included."""

    forward_peak: int
    held: int  # from the end of the forward pass until the backward pass
    backward_peak: int


def storages(graph: Graph) -> list[int | None]:
    """For each op, the op that allocated its result; `None` for a view of a parameter or of the batch."""
    owner: list[int | None] = []
    for index, op in enumerate(graph.ops):
        owner.append((owner[op.inputs[0]] if op.inputs else None) if op.view else index)
    return owner


def stage_activations(graph: Graph, ops: Sequence[int], sent: Collection[int]) -> Activations:
    members = set(ops)
    received = {operand for index in ops for operand in graph.ops[index].inputs if operand not in members}
    owner: dict[int, int | None] = {index: index for index in received}
    last_use: dict[int | None, int] = {}
    first_saver: dict[int | None, int] = {}
    for index in ops:
        op = graph.ops[index]
        owner[index] = (owner[op.inputs[0]] if op.inputs else None) if op.view else index
        last_use.update((owner[value], index) for value in (*op.inputs, index))
        for value in op.saves:
            first_saver.setdefault(owner[value], index)

    def size(storage: int | None) -> int:
        return 0 if storage is None else graph.ops[storage].result_bytes

    # Autograd holds on to a received tensor until its gradient is known.
    kept = {*first_saver, *(index for index in received if graph.ops[index].differentiable)}
    lasting = kept | received | {owner[index] for index in sent}
    live = forward_peak = sum(map(size, received))
    for index in ops:
        op = graph.ops[index]
        live += op.saved_bytes + (0 if op.view else op.result_bytes)
        forward_peak = max(forward_peak, live)
        touched = {owner[value] for value in (*op.inputs, index)}
        live -= sum(size(storage) for storage in touched if last_use[storage] == index and storage not in lasting)
    held = sum(map(size, kept)) + sum(graph.ops[index].saved_bytes for index in ops)

    gradients = {index for index in sent if graph.ops[index].differentiable}
    live = backward_peak = held + sum(map(size, gradients))
    for index in reversed(ops):
        op = graph.ops[index]
        backward_peak = max(backward_peak, live + op.scratch_bytes)
        fresh = {value for value in op.inputs if op.differentiable and graph.ops[value].differentiable} - gradients
        released = {owner[value] for value in op.saves if first_saver[owner[value]] == index} - received
        live += sum(map(size, fresh)) - sum(map(size, released)) - op.saved_bytes
        live -= op.result_bytes if index in gradients and index not in sent else 0
        gradients |= fresh
    return Activations(forward_peak, held, backward_peak)
