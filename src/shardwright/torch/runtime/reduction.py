"""Sums each gradient over the ranks that hold its parameter: a tie's devices, and the pipeline's replicas."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist

from shardwright.torch.runtime.weights import Weights

SMALL_BYTES = 2**20  # smaller gradients travel together


class Reduction:
    """One step's. Every holder starts the same sums in the same order, a large one as soon as its turn has come."""

    def __init__(self, weights: Weights, trained: Collection[str], order: Sequence[str]) -> None:
        """`order` is the one in which this device expects to finish the gradients whose sums may start early."""
        self.weights, self.ranks = weights, weights.ranks
        self.names = [name for name in weights.local if name in trained and len(weights.holders[name]) > 1]
        large = {name for name in self.names if weights.working(name).nbytes >= SMALL_BYTES}
        self.queue = deque(name for name in order if name in large and weights.holders[name] == self.ranks.twins)
        self.early = set(self.queue)
        self.finished: set[int] = set()
        self.running: list[tuple[Any, torch.Tensor, list[torch.Tensor]]] = []
        self.shards = [shard for name, shard in weights.shards.items() if name in trained]
        for shard in self.shards:
            shard.take_gradient()
        for name in self.names:  # what is there already is a sum, so only one holder brings it along
            if not (weights.is_first_holder(name) and (weights.sharded or self.ranks.replica == 0)):
                weights.working(name).grad = None

    def finish(self, weight: torch.Tensor) -> None:
        """Nothing more will be added to this weight's gradient."""
        self.finished.add(id(weight))
        while self.queue and id(self.weights.working(self.queue[0])) in self.finished:
            self._start([self.queue.popleft()])

    def complete(self) -> None:
        while self.queue:
            self._start([self.queue.popleft()])
        buckets: dict[Any, list[str]] = defaultdict(list)
        for name in self.names:
            if name not in self.early:
                own = self.weights.working(name)
                buckets[(self.weights.holders[name], own.dtype) if own.nbytes < SMALL_BYTES else name].append(name)
        self._wait()  # over NCCL, sums in different groups must not overtake each other
        for names in buckets.values():
            self._start(names)
            self._wait()
        for shard in self.shards:
            shard.give_gradient()

    def _start(self, names: Sequence[str]) -> None:
        gradients = []
        for weight in map(self.weights.working, names):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            gradients.append(weight.grad)
        flat = torch.cat([gradient.flatten() for gradient in gradients]) if len(names) > 1 else gradients[0]
        flat = flat.contiguous().to(self.ranks.wire)
        request = dist.all_reduce(flat, group=self.ranks.group(self.weights.holders[names[0]]), async_op=True)
        self.running.append((request, flat, [] if flat is gradients[0] else gradients))

    def _wait(self) -> None:
        for request, flat, gradients in self.running:
            request.wait()
            parts = flat.flatten().split([gradient.numel() for gradient in gradients]) if gradients else ()
            for gradient, part in zip(gradients, parts, strict=True):
                gradient.copy_(part.view(gradient.shape))
        self.running.clear()
