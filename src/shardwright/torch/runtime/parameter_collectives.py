"""Runs a schedule's collectives: the all-gathers of weights, and the reductions of gradients."""

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from shardwright.core.placement import Shard
from shardwright.core.schedule import Collective
from shardwright.torch.collectives import Finish
from shardwright.torch.kernels.fp32_accumulation import keep_gradient_in, summing_dtype
from shardwright.torch.runtime.broadcasts import broadcast
from shardwright.torch.runtime.local_weights import Weights


class ParameterCollectives:
    """One step's. Within its `with` block, the gradients of 16-bit weights are in fp32."""

    def __init__(self, weights: Weights, trained: Collection[str] = ()) -> None:
        self.weights, self.ranks = weights, weights.ranks
        self.trained = {name: weights.working(name) for name in weights.local if name in trained}
        self.expected: deque[Collective] = deque()  # those that overlap the current pass, and have not started
        self.finished: set[int] = set()  # the ids of the weights whose gradients are complete
        self.running: list[Finish] = []
        self.widened: list[Tensor] = []
        self.has_weights = False

    def __enter__(self) -> Self:
        weights = self.weights
        for name, dtensor in weights.dtensors.items():
            dtensor.begin_step(name, takes_gradient=name in self.trained)
        for name, weight in self.trained.items():
            # What is there already is a sum, so only one holder brings it along.
            if not (weights.is_first_holder(name) and (weights.sharded or self.ranks.dp_rank == 0)):
                weight.grad = None
            if weight.grad_dtype != summing_dtype(weight):
                self.widened.append(weight)
                keep_gradient_in(weight, summing_dtype(weight))
        return self

    def __exit__(self, *_: object) -> None:
        self._narrow()

    def require_weights(self) -> None:
        """Before a pass, once the all-gathers have run."""
        if not self.has_weights:
            self.has_weights = True
            for dtensor in self.weights.dtensors.values():
                dtensor.update_working()

    def expect(self, collectives: Iterable[Collective]) -> None:
        """Each starts as soon as its gradients are finished and those before it have started."""
        self.expected += collectives
        self._start_ready()

    def finish_gradient(self, weight: Tensor) -> None:
        """Nothing more will be added to it."""
        self.finished.add(id(weight))
        self._start_ready()

    def run(self, collective: Collective) -> None:
        """At its place in the schedule. One that overlaps may have started already, and is not waited for."""
        if not collective.overlaps:
            self._wait()  # over NCCL, calls in different groups must not overtake each other
            self._start(collective)
            self._wait()
        elif self.expected and self.expected[0] == collective:
            self._start(self.expected.popleft())

    def complete(self) -> None:
        """Gives the user's parameters their gradients."""
        self._wait()
        self.require_weights()  # a replica without examples has had no pass
        self._narrow()
        for name, dtensor in self.weights.dtensors.items():
            if name in self.trained:
                dtensor.give_gradient()

    def _start_ready(self) -> None:
        while self.expected and all(id(self.trained[name]) in self.finished for name in self.expected[0].parameters):
            self._start(self.expected.popleft())

    def _start(self, collective: Collective) -> None:
        """A large tensor is a message of its own, and the small ones of each dtype share one."""
        messages: dict[Any, list[tuple[Tensor, int]]] = defaultdict(list)
        for name in collective.parameters:
            if (tensor := self._subject(collective, name)) is not None and tensor.numel():
                layout = self.weights.layouts[name]
                dim = layout.dp.dim if isinstance(layout.dp, Shard) else 0
                messages[name if layout.block else tensor.dtype].append((tensor, dim))
        for message in messages.values():
            self._send(collective, message)
            if collective.kind == "reduce-scatter" and not collective.overlaps:  # so that only one has a copy at a time
                self._wait()

    def _subject(self, collective: Collective, name: str) -> Tensor | None:
        if collective.kind == "all-gather":
            return self.weights.dtensors[name].gathered
        weight = self.trained[name]
        if weight.grad is not None:
            weight.grad = weight.grad.to_dense()
        elif collective.kind != "broadcast":
            weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        if weight.grad is None or collective.axis == "dp_shard" or name not in self.weights.dtensors:
            return weight.grad
        return self.weights.dtensors[name]._own_shard(weight.grad)

    def _send(self, collective: Collective, message: Sequence[tuple[Tensor, int]]) -> None:
        """In place, if the message is one contiguous tensor that needs no padding."""
        ranks, by_shard = self.ranks, collective.kind in ("all-gather", "reduce-scatter")
        members, group = ranks.along(collective.axis, collective.devices)
        views = [_sharded_first(tensor, dim if by_shard else 0) for tensor, dim in message]
        parts = [_as_rows(view, group.size if by_shard else 1) for view in views]
        rows = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).contiguous().to(ranks.wire)
        if collective.kind == "broadcast":
            broadcast(ranks, rows, members[0], members)
        else:
            self.running.append(group.start(collective.kind, rows))
        if rows.untyped_storage() is not views[0].untyped_storage():
            self.running.append(partial(_copy_back, rows.split([part.shape[1] for part in parts], 1), views))

    def _wait(self) -> None:
        for finish in self.running:
            finish()
        self.running.clear()

    def _narrow(self) -> None:
        while self.widened:
            weight = self.widened.pop()
            keep_gradient_in(weight, weight.dtype)


def _sharded_first(tensor: Tensor, dim: int) -> Tensor:
    """A real view, since NCCL has no complex numbers."""
    return torch.atleast_1d(torch.view_as_real(tensor) if tensor.is_complex() else tensor).movedim(dim, 0)


def _as_rows(tensor: Tensor, rows: int) -> Tensor:
    """Each rank's shard as a row. As in `torch.chunk`, the last ones may be short or empty, and are padded."""
    if missing := -len(tensor) % rows:
        tensor = torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
    return tensor.reshape(rows, -1)


def _copy_back(parts: Sequence[Tensor], views: Sequence[Tensor]) -> None:
    for part, view in zip(parts, views, strict=True):
        view.copy_(part.reshape(-1, *view.shape[1:])[: len(view)])
