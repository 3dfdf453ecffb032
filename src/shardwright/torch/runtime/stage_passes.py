"""One microbatch's passes through one stage.

Each segment has an autograd graph of its own. So the runtime has control between any two segments in the backward pass
too, on its own thread, which is where FSDP gathers and reduces.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from shardwright.torch.kernels.weight_gradients import Context
from shardwright.torch.runtime.activation_checkpointing import recomputed
from shardwright.torch.runtime.local_stages import LocalSegment
from shardwright.torch.runtime.microbatches import Microbatch
from shardwright.torch.runtime.opaque_calls import lending
from shardwright.torch.runtime.stage_codegen import Function
from shardwright.torch.runtime.unforeseen_writes import refusing_writes

Tensors = dict[int, Tensor]  # by the op that made them


class _InFlight(NamedTuple):
    """A segment between its forward and its backward pass."""

    leaves: Tensors
    roots: dict[int, GradientEdge]  # edges let the results themselves be freed
    start_from_zeros: list[Tensor]
    opaque_parameters: tuple[str, ...]


class _LatestWork:
    """Holds back one weight's gradient, so that it can overlap the reduce-scatter of its layer's input's gradient."""

    def __init__(self) -> None:
        self._work: Callable[[], None] | None = None

    def replace(self, work: Callable[[], None]) -> None:
        self.run()
        self._work = work

    def run(self) -> None:
        work, self._work = self._work, None
        if work:
            with torch.no_grad():
                work()


class StagePasses:
    """Each pass takes the numbers of the stage's `blocks`, and runs a block's segments while that block is current."""

    def __init__(self, microbatch: Microbatch, stage: int, context: Context, defers: bool) -> None:
        self.microbatch, self.context, self.defers = microbatch, context, defers
        self.stage = microbatch.pipeline.stages[stage]
        self.latest = _LatestWork()
        if microbatch.pipeline.program.graph.tp > 1:
            self.context = context._replace(postpone=self.latest.replace, while_waiting=self.latest.run)
        self.inputs: Tensors = {}  # those that need a gradient
        self.in_flight: dict[int, list[_InFlight]] = defaultdict(list)
        self.deferred: dict[int, list[Callable[[], None]]] = defaultdict(list)

    def forward(self, inputs: Mapping[int, Tensor], blocks: Iterable[int]) -> Tensors:
        self.inputs = {op: tensor for op, tensor in inputs.items() if tensor.requires_grad}
        values, results = dict(inputs), self.stage.results
        uses = Counter([*results, *(op for segment in self.stage.segments for op in segment.received)])
        for block in blocks:
            context = self.context._replace(postpone=self.deferred[block].append) if self.defers else self.context
            for segment in self.stage.within(block):
                uses.subtract(segment.received)
                leaves = {op: _leaf(values[op] if uses[op] else values.pop(op)) for op in segment.received}
                with self._lending(segment.opaque_parameters), self._refusing_lost_writes(segment):
                    values |= self._run(segment, context, leaves)
        return {op: values[op].detach() for op in results}

    def backward(self, gradients: Tensors, blocks: Iterable[int]) -> Tensors:
        """Takes the results' gradients, which it lets go of one by one, and returns those of the inputs."""
        for block in blocks:
            while self.in_flight[block]:
                with self._lending(self.in_flight[block][-1].opaque_parameters):
                    _run_backward(self.in_flight[block].pop(), gradients)
                    self.latest.run()
        inputs, self.inputs = self.inputs, {}
        return {op: gradients[op] if op in gradients else torch.zeros_like(each) for op, each in inputs.items()}

    @torch.no_grad()
    def add_weight_gradients(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            work = self.deferred[block]
            work.reverse()  # the list itself must be emptied: its items refer back to it, and hold activations
            while work:
                work.pop()()

    def _lending(self, parameters: Sequence[str]) -> AbstractContextManager[None]:
        return lending(parameters, self.microbatch.slots, self.microbatch.tensor_of)

    def _refusing_lost_writes(self, segment: LocalSegment) -> AbstractContextManager[None]:
        gathered = segment.opaque_parameters if self.stage.frees_weights else ()
        unwritten = [name for name in gathered if name not in self.microbatch.pipeline.updaters]
        return refusing_writes(unwritten, self.microbatch.tensor_of, by_values=segment.keeps_state)

    def _run(self, segment: LocalSegment, context: Context, leaves: Tensors) -> Tensors:
        microbatch, function, trains = self.microbatch, segment.function, torch.is_grad_enabled()
        sources = list(map(microbatch.value_of, function.sources))
        run = partial(_run_with_state, function, sources)
        state, operands = [sources[at] for at in function.changes], list(leaves.values())
        if segment.recomputed and trains:
            outputs = recomputed(context, run, state, operands)
        else:
            outputs = run(context, state, operands)
        weights = {key: at for at, (kind, key) in enumerate(function.sources) if kind == "parameter"}
        if self.stage.frees_weights:
            outputs = _apart_from(outputs, [sources[at] for at in weights.values()])
        results = dict(zip(segment.results, outputs, strict=True))
        if trains:
            ops, zeroed = microbatch.pipeline.program.graph.ops, microbatch.pipeline.start_from_zeros
            roots = [op for op, result in results.items() if result.requires_grad and ops[op].differentiable]
            self.in_flight[segment.block].append(
                _InFlight(
                    {op: leaf for op, leaf in leaves.items() if leaf.requires_grad},
                    {op: get_gradient_edge(results[op]) for op in roots},
                    [sources[at] for name, at in weights.items() if name in zeroed and sources[at].requires_grad],
                    segment.opaque_parameters,
                )
            )
        return results


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _run_with_state(
    function: Function, sources: Sequence[Any], context: Context, state: Sequence[Any], operands: Sequence[Any]
) -> tuple[Any, ...]:
    context.before_segment(sources)
    given = dict(zip(function.changes, state, strict=True))
    return function.run(context, *(given.get(at, source) for at, source in enumerate(sources)), *operands)


def _apart_from(results: Sequence[Tensor], weights: Sequence[Tensor]) -> list[Tensor]:
    """Copies any result that is a view of a weight, whose memory is about to be freed."""
    storages = {weight.untyped_storage() for weight in weights}
    return [each.clone() if each.untyped_storage() in storages else each for each in results]


def _run_backward(segment: _InFlight, gradients: Tensors) -> None:
    """Replaces the gradients of the segment's results with those of what it received."""
    for weight in segment.start_from_zeros:
        if weight.grad is None:
            weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
    if roots := [op for op in segment.roots if op in gradients]:
        torch.autograd.backward([segment.roots[op] for op in roots], [gradients.pop(op) for op in roots])
    for op, leaf in segment.leaves.items():
        if leaf.grad is not None:  # never added to in place, since deferred work may still read it
            gradients[op] = gradients[op] + leaf.grad if op in gradients else leaf.grad
            leaf.grad = None  # deferred work may keep the leaf alive
