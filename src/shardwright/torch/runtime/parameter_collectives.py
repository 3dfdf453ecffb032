"""Sums each gradient over the ranks that hold its parameter: a tie's devices, and the pipeline's replicas."""

from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from typing import Any, Self

import torch
import torch.distributed as dist

from shardwright.torch.kernels.accumulation import keep_gradient_in, summing_dtype
from shardwright.torch.runtime.broadcasts import broadcast
from shardwright.torch.runtime.local_weights import Weights

SMALL_BYTES = 2**20  # smaller gradients travel together
DETERMINISTIC_PLATFORMS = ("cpu",)  # whose kernels give the same bits for the same inputs


class Reduction:
    """One step's. Every holder starts the same sums in the same order, a large one as soon as its turn has come.

    Within its `with` block, the gradients of 16-bit weights are in fp32.
    """

    def __init__(self, weights: Weights, trained: Collection[str], order: Sequence[str]) -> None:
        """`order` is the one in which this device expects to finish the gradients whose sums may start early."""
        self.weights, self.ranks = weights, weights.ranks
        self.names = [name for name in weights.local if name in trained and len(weights.holders[name]) > 1]
        large = {name for name in self.names if weights.working(name).nbytes >= SMALL_BYTES}
        self.queue = deque(name for name in order if name in large and weights.holders[name] == self.ranks.dp_ranks)
        self.early = set(self.queue)
        self.finished: set[int] = set()
        self.running: list[tuple[Any, torch.Tensor, list[torch.Tensor]]] = []
        self.dtensors = [dtensor for name, dtensor in weights.dtensors.items() if name in trained]
        for dtensor in self.dtensors:
            dtensor.take_gradient()
        for name in self.names:  # what is there already is a sum, so only one holder brings it along
            if not (weights.is_first_holder(name) and (weights.sharded or self.ranks.dp_rank == 0)):
                weights.working(name).grad = None
        self.trained = {name: weights.working(name) for name in weights.local if name in trained}
        self.widened: list[torch.Tensor] = []

    def __enter__(self) -> Self:
        for weight in self.trained.values():
            if weight.grad_dtype != summing_dtype(weight):
                self.widened.append(weight)
                keep_gradient_in(weight, summing_dtype(weight))
        return self

    def __exit__(self, *_: object) -> None:
        self._narrow()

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
        self._narrow()
        if self.ranks.mesh.tp > 1:
            self._equalise_whole_gradients()
        for dtensor in self.dtensors:
            dtensor.give_gradient()

    def _narrow(self) -> None:
        while self.widened:
            weight = self.widened.pop()
            keep_gradient_in(weight, weight.dtype)

    def _equalise_whole_gradients(self) -> None:
        """Each rank of a tensor-parallel group computes the gradient of a weight that is not split.

        A GPU's kernels may round differently from run to run, and the copies would drift. So all take the first rank's.
        """
        buckets: dict[Any, list[torch.Tensor]] = defaultdict(list)
        for name, weight in self.trained.items():
            is_whole = name not in self.weights.shards
            if is_whole and weight.grad is not None and weight.device.type not in DETERMINISTIC_PLATFORMS:
                weight.grad = weight.grad.to_dense()
                buckets[weight.dtype if weight.nbytes < SMALL_BYTES else name].append(weight.grad)
        for gradients in buckets.values():
            flat = _joined(gradients)
            broadcast(self.ranks, flat, self.ranks.tp_ranks[0], self.ranks.tp_ranks)
            _copy_back(flat, gradients)

    def _start(self, names: Sequence[str]) -> None:
        gradients = []
        for weight in map(self.weights.working, names):
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight, dtype=weight.grad_dtype)
            weight.grad = weight.grad.to_dense()
            gradients.append(weight.grad)
        flat = _joined(gradients).to(self.ranks.wire)
        request = dist.all_reduce(flat, group=self.ranks.group(self.weights.holders[names[0]]), async_op=True)
        self.running.append((request, flat, gradients))

    def _wait(self) -> None:
        for request, flat, gradients in self.running:
            request.wait()
            _copy_back(flat, gradients)
        self.running.clear()


def _joined(gradients: Sequence[torch.Tensor]) -> torch.Tensor:
    return torch.cat([each.flatten() for each in gradients]) if len(gradients) > 1 else gradients[0].contiguous()


def _copy_back(flat: torch.Tensor, gradients: Sequence[torch.Tensor]) -> None:
    if flat is not gradients[0]:
        for gradient, part in zip(gradients, flat.flatten().split([each.numel() for each in gradients]), strict=True):
            gradient.copy_(part.view(gradient.shape))
