"""Runs a schedule's collectives: the all-gathers of weights, and the reductions of gradients."""

from collections import Counter, deque
from collections.abc import Collection, Iterable
from typing import Self

import torch
from torch import Tensor

from shardwright.core.schedule import Action, Collective
from shardwright.torch.collectives import Finish
from shardwright.torch.kernels.fp32_accumulation import keep_gradient_in, summing_dtype
from shardwright.torch.runtime.bucket_messages import start_messages
from shardwright.torch.runtime.local_weights import Weights


class ParameterCollectives:
    """One step's. Within its `with` block, the gradients of 16-bit weights are in fp32."""

    def __init__(self, weights: Weights, trained: Collection[str] = (), actions: Iterable[Action] = ()) -> None:
        self.weights, self.ranks = weights, weights.ranks
        self.trained = {name: weights.working(name) for name in weights.local if name in trained}
        self.expected: deque[Collective] = deque()  # those that overlap the current pass, and have not started
        self.finished: set[int] = set()  # the ids of the weights whose gradients are complete
        self.running: list[Finish] = []
        self.widened: list[Tensor] = []
        self.has_weights = False
        on_gradients = (each for each in actions if isinstance(each, Collective) and each.kind != "all-gather")
        self.remaining = Counter(name for each in on_gradients for name in each.parameters)

    def __enter__(self) -> Self:
        weights = self.weights
        # What is there already is a sum, so only one of the ranks that have it brings it along.
        for name, dtensor in weights.dtensors.items():
            dtensor.begin_step(name, name in self.trained, brings_gradient=weights.is_first_replica(name))
        for name, weight in self.trained.items():
            if not weights.is_first_replica(name):
                weight.grad = None
            if weight.grad_dtype != summing_dtype(weight):
                self.widened.append(weight)
                keep_gradient_in(weight, summing_dtype(weight))
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self._narrow()
        if failure is None:  # or a collective may still be writing there
            for parameter in self.weights.fully_sharded.values():
                parameter.free()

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
            self.start(collective)()
        elif self.expected and self.expected[0] == collective:
            self.running.append(self.start(self.expected.popleft()))

    def start(self, collective: Collective) -> Finish:
        found = ((name, self._subject(collective, name)) for name in collective.parameters)
        tensors = {name: tensor for name, tensor in found if tensor is not None}
        messages: list[Finish] = []
        for message in start_messages(self.ranks, collective, tensors, self.weights.layouts):
            if collective.kind == "reduce-scatter" and not collective.overlaps:  # so that only one has a copy at a time
                message()
            else:
                messages.append(message)
            del message

        def finish() -> None:
            while messages:
                messages.pop(0)()
            if collective.kind != "all-gather":
                self._after_reduction(collective)

        return finish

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
            self.running.append(self.start(self.expected.popleft()))

    def _subject(self, collective: Collective, name: str) -> Tensor | None:
        dtensor = self.weights.dtensors.get(name)
        if dtensor and collective.kind == "all-gather":
            return dtensor.to_gather()
        weight = self.trained[name]
        if dtensor and collective.axis != "dp_shard" and dtensor.state_mesh["dp_shard"] > 1:
            return dtensor.own_gradient()
        if weight.grad is not None:
            weight.grad = weight.grad.to_dense()
        elif collective.kind != "broadcast":
            weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
        return weight.grad

    def _after_reduction(self, collective: Collective) -> None:
        """A shard of a 16-bit weight's gradient leaves fp32 as soon as it is final."""
        self.remaining.subtract(collective.parameters)
        for name in collective.parameters:
            if parameter := self.weights.fully_sharded.get(name):
                if collective.kind == "reduce-scatter":
                    parameter.after_reduce_scatter()
                if not self.remaining[name]:
                    parameter.give_gradient()

    def _wait(self) -> None:
        while self.running:
            self.running.pop(0)()

    def _narrow(self) -> None:
        while self.widened:
            weight = self.widened.pop()
            keep_gradient_in(weight, weight.dtype)
