"""The interpreter of schedule actions."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.graph import GradientEdge, get_gradient_edge

from shardwright.core.errors import ShardwrightError
from shardwright.core.schedule import Action, Compute, Phase, Transfer
from shardwright.torch.runtime.microbatches import Microbatch
from shardwright.torch.runtime.ranks import Ranks
from shardwright.torch.runtime.stages import Crossing

Tensors = dict[int, torch.Tensor]  # by the op that made them


class Executor:
    """Runs one rank's actions for one batch. Transfers are posted in order, and waited for as late as possible."""

    def __init__(
        self,
        microbatches: Sequence[Microbatch],
        placement: Sequence[int],
        ranks: Ranks,
        device: torch.device,
        seed: int | None,
        backward: bool,
    ) -> None:
        self.microbatches, self.placement, self.ranks = microbatches, placement, ranks
        self.device, self.seed, self.backward = device, seed, backward
        self.produced: Tensors = {}  # by the latest pass; its transfers follow it at once
        self.arriving: dict[Compute, list[tuple[Crossing, torch.Tensor, Any]]] = defaultdict(list)
        self.sending: list[tuple[Any, torch.Tensor]] = []
        self.in_flight: dict[tuple[int, int], tuple[Tensors, dict[int, GradientEdge]]] = {}
        self.losses: list[torch.Tensor] = []

    def run(self, actions: Sequence[Action]) -> float:
        """Returns the loss if this rank computes it, and otherwise zero."""
        for action in actions:
            if action.phase == "backward" and not self._trains(action.microbatch):
                continue
            if isinstance(action, Transfer):
                self._transfer(action)
                continue
            self.produced = {}
            self.produced = self._forward(action) if action.phase == "forward" else self._backward(action)
            self._finish_sends()
        self._finish_sends()
        return float(torch.stack(self.losses).sum()) if self.losses else 0.0

    def _trains(self, microbatch: int) -> bool:
        """A microbatch without labels has a loss of 0/0, which must not reach the gradients."""
        return self.backward and self.microbatches[microbatch].weight != 0

    def _forward(self, action: Compute) -> Tensors:
        microbatch, trains = self.microbatches[action.microbatch], self._trains(action.microbatch)
        stage, graph = microbatch.pipeline.stages[action.stage], microbatch.pipeline.program.graph
        inputs = {
            value.op: tensor.requires_grad_(trains and value.differentiable) for value, tensor in self._arrivals(action)
        }
        self._reseed(action)
        with torch.set_grad_enabled(trains):
            outputs = microbatch.call(stage.function, [inputs[op] for op in stage.received])
        results = dict(zip(stage.results, outputs, strict=True))
        if graph.loss in results and microbatch.weight:
            self.losses.append(results[graph.loss].detach().double() * microbatch.weight)
        if trains:  # edges let the results themselves be freed once they are sent
            roots = {
                op: result for op, result in results.items() if result.requires_grad and graph.ops[op].differentiable
            }
            edges = {op: get_gradient_edge(result) for op, result in roots.items()}
            leaves = {op: tensor for op, tensor in inputs.items() if tensor.requires_grad}
            self.in_flight[action.stage, action.microbatch] = (leaves, edges)
        return {op: result.detach() for op, result in results.items()}

    def _backward(self, action: Compute) -> Tensors:
        microbatch = self.microbatches[action.microbatch]
        leaves, edges = self.in_flight.pop((action.stage, action.microbatch))
        roots = [(edges[value.op], gradient) for value, gradient in self._arrivals(action) if value.op in edges]
        program = microbatch.pipeline.program
        if program.graph.loss in edges:
            weight = torch.full((), microbatch.weight, dtype=program.loss_dtype, device=self.device)
            roots.append((edges[program.graph.loss], weight))
        if roots:
            with torch.autocast(self.device.type, enabled=False):
                torch.autograd.backward([edge for edge, _ in roots], [gradient for _, gradient in roots])
        return {op: torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for op, leaf in leaves.items()}

    def _transfer(self, action: Transfer) -> None:
        microbatch = self.microbatches[action.microbatch]
        sender, receiver = self.placement[action.source], self.placement[action.target]
        arriving = (
            self.arriving[Compute(action.phase, action.target, action.microbatch)]
            if receiver == self.ranks.rank
            else []
        )
        for value in _crossings(microbatch, action.phase, action.source, action.target):
            shape = microbatch.sizes.shape(value.spec.shape)
            if sender != self.ranks.rank:
                buffer = torch.empty(
                    [shape[dim] for dim in value.memory_order], dtype=value.spec.dtype, device=self.ranks.wire
                )
                request = dist.irecv(buffer, sender, self.ranks.data) if buffer.numel() else None
                arriving.append((value, buffer.movedim(tuple(range(len(shape))), value.memory_order), request))
                continue
            tensor = self.produced[value.op]
            if (tensor.shape, tensor.dtype) != (shape, value.spec.dtype):  # the receiver would read garbage
                raise ShardwrightError(
                    f"Stage {action.source} made a {tensor.dtype} tensor of shape {list(tensor.shape)}, "
                    f"where the capture had {value.spec.dtype} and {list(shape)}."
                )
            if receiver == sender:
                arriving.append((value, tensor.detach(), None))
            elif tensor.numel():
                buffer = tensor.permute(value.memory_order).contiguous().to(self.ranks.wire)
                self.sending.append((dist.isend(buffer, receiver, self.ranks.data), buffer))

    def _arrivals(self, action: Compute) -> list[tuple[Crossing, torch.Tensor]]:
        arrived = []
        for value, tensor, request in self.arriving.pop(action, ()):
            if request is not None:
                request.wait()
            arrived.append((value, tensor.to(value.spec.device).detach()))
        return arrived

    def _finish_sends(self) -> None:
        for request, _ in self.sending:
            request.wait()
        self.sending.clear()

    def _reseed(self, action: Compute) -> None:
        """Each stage and microbatch has a stream of its own, whatever the schedule and the placement."""
        if self.seed is not None:
            key = f"{self.seed} {action.stage} {action.microbatch}".encode()
            seed = int.from_bytes(hashlib.blake2b(key, digest_size=7).digest())
            torch.default_generator.manual_seed(seed)
            if self.device.type == "cuda":
                torch.cuda.default_generators[self.device.index].manual_seed(seed)


def _crossings(microbatch: Microbatch, phase: Phase, source: int, target: int) -> Sequence[Crossing]:
    if phase == "forward":
        return microbatch.pipeline.crossings.get((source, target), ())
    return [value for value in microbatch.pipeline.crossings.get((target, source), ()) if value.differentiable]
