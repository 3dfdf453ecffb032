"""The collectives along one axis of the mesh, which take a tensor from one placement to another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.core.placement import PARTIAL, REPLICATE, Placement, Redistribution, Shard

Finish = Callable[[], object]  # waits for a collective. Over NCCL the stream waits, and not the host


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    """Starts one of two collectives that torch 2.13 has renamed."""
    older = {"all_gather_single": "all_gather_into_tensor", "reduce_scatter_single": "reduce_scatter_tensor"}
    return getattr(dist, name if hasattr(dist, name) else older[name])(*args, async_op=True, **kwargs)


@dataclass(frozen=True, eq=False)
class AxisGroup:
    """The ranks along one axis of the mesh, such as a tensor-parallel group.

    Without a process `group`, results have the right shapes and nothing is sent. That serves to plan and to profile.
    """

    size: int = 1
    rank: int = 0
    group: Any = None
    wire: torch.device = field(default_factory=lambda: torch.device("cpu"))  # where the backend wants its tensors

    def redistribute(self, tensor: Tensor, source: Placement, target: Placement, length: int = 0) -> Tensor:
        """Outside autograd. A shard needs the whole `length` of its dimension. A partial one is overwritten."""
        tensor, device = tensor.detach(), tensor.device
        if source == target:
            return tensor
        if isinstance(source, Shard):
            if isinstance(target, Shard) and source.dim != target.dim:
                return self._all_to_all(tensor, source, target, length).to(device)
            rows = self.rows_around(self._padded(tensor, source, length, self.rank))
            self.start_all_gather(rows)()
            return self.redistribute(self.joined(rows, source).to(device), REPLICATE, target)
        if source == PARTIAL and isinstance(target, Shard):
            rows = self.rows_of(tensor, target)
            self.start_reduce_scatter(rows)()
            return self.unpadded(rows[self.rank], target).to(device, copy=True)
        if source == PARTIAL:
            total = tensor.to(self.wire).contiguous()
            self.start_all_reduce(total)()
            return total.to(device)
        assert isinstance(target, Shard), "Nothing needs a tensor to become partial."
        return self._shard(tensor, target, self.rank)

    def start_all_reduce(self, tensor: Tensor) -> Finish:
        """In place, as are the next two. They take contiguous tensors on the wire."""
        return dist.all_reduce(tensor, group=self.group, async_op=True).wait if self._sends(tensor) else _nothing

    def start_all_gather(self, rows: Tensor) -> Finish:
        """Fills each other rank's row with what that rank has there."""
        if not self._sends(rows):
            return _nothing
        return _call("all_gather_single", rows.view(-1), rows[self.rank].view(-1), group=self.group).wait

    def start_reduce_scatter(self, rows: Tensor) -> Finish:
        """Leaves the sum of all the ranks' versions of this rank's row in that row."""
        if not self._sends(rows):
            return _nothing
        if dist.get_backend(self.group) != "gloo":
            return _call("reduce_scatter_single", rows[self.rank].view(-1), rows.view(-1), group=self.group).wait
        # Gloo's own reduce-scatter is an all-reduce, which sends twice as much.
        terms = torch.empty_like(rows)
        request = dist.all_to_all_single(terms, rows, group=self.group, async_op=True)
        return lambda: (request.wait(), torch.sum(terms, 0, out=rows[self.rank]))

    def rows_of(self, whole: Tensor, shard: Shard) -> Tensor:
        """A new tensor on the wire, with each rank's shard as a row. The shorter ones are padded."""
        length, ranks = whole.shape[shard.dim], range(self.size)
        return torch.stack([self._padded(self._shard(whole, shard, rank), shard, length, rank) for rank in ranks])

    def rows_around(self, own: Tensor) -> Tensor:
        rows = own.new_empty(self.size, *own.shape)
        rows[slice(None) if self.group is None else self.rank] = own
        return rows

    def joined(self, rows: Tensor, shard: Shard) -> Tensor:
        """The whole tensor whose `rows_of` these are."""
        inner, lengths = shard.dim + 1, [self._lengths(shard, rank) for rank in range(self.size)]
        pieces = [row.narrow(inner, 0, sum(own)).split(own, inner) for row, own in zip(rows, lengths, strict=True)]
        whole = torch.cat([piece for segment in zip(*pieces, strict=True) for piece in segment], inner)
        return whole.flatten(shard.dim, inner)

    def unpadded(self, row: Tensor, shard: Shard) -> Tensor:
        return row.narrow(shard.dim + 1, 0, sum(self._lengths(shard, self.rank))).flatten(shard.dim, shard.dim + 1)

    def with_own_random_numbers(self, op: Callable[..., Any]) -> Callable[..., Any]:
        """A random op on a shard must not repeat the other ranks' draws. The ranks' generators stay in step."""

        def with_own_seed(first: Tensor, *args: Any, **kwargs: Any) -> Any:
            seed = int(torch.randint(2**62, (), device="cpu")) + self.rank
            generator = torch.cuda.default_generators[first.device.index] if first.is_cuda else torch.default_generator
            state = generator.get_state()
            generator.manual_seed(seed)
            try:
                return op(first, *args, **kwargs)
            finally:
                generator.set_state(state)

        return with_own_seed

    def _all_to_all(self, own: Tensor, source: Shard, target: Shard, length: int) -> Tensor:
        """Every row must be as large, so the source's dimension is padded too."""
        padded = self._padded(own, source, length, self.rank)
        inner = Shard(target.dim + 1 if target.dim > source.dim else target.dim, target.segments)
        rows = received = self.rows_of(padded, inner)
        if self._sends(rows):
            dist.all_to_all_single(received := torch.empty_like(rows), rows, group=self.group)
        return self.joined(torch.stack([self.unpadded(row, inner) for row in received]), source)

    def _shard(self, whole: Tensor, shard: Shard, rank: int) -> Tensor:
        """In memory of its own."""
        runs = whole.unflatten(shard.dim, (-1, sum(shard.segments)))
        spans = shard.spans(sum(shard.segments), rank, self.size)
        pieces = [runs.narrow(shard.dim + 1, span.start, len(span)) for span in spans]
        return torch.cat(pieces, shard.dim + 1).flatten(shard.dim, shard.dim + 1).contiguous()

    def _padded(self, part: Tensor, shard: Shard, length: int, rank: int) -> Tensor:
        """A rank's shard on the wire, with a dimension for the repeats of its segments, and as long as rank 0's."""
        own, longest = sum(self._lengths(shard, rank)), sum(self._lengths(shard, 0))
        runs = part.unflatten(shard.dim, (length // sum(shard.segments), own)).to(self.wire)
        padding = (0, 0) * (runs.ndim - shard.dim - 2) + (0, longest - own)
        return torch.nn.functional.pad(runs, padding) if own < longest else runs

    def _lengths(self, shard: Shard, rank: int) -> list[int]:
        return [len(span) for span in shard.spans(sum(shard.segments), rank, self.size)]

    def _sends(self, tensor: Tensor) -> bool:
        return self.group is not None and tensor.numel() > 0


def _nothing() -> None:
    pass


@dataclass(frozen=True)
class Redistribute:
    """A redistribution as an op of a program. Autograd takes the gradient the other way."""

    group: AxisGroup
    move: Redistribution

    def redistribute(self, tensor: Tensor, length: int = 0) -> Tensor:
        return _Redistribute.apply(tensor, self, length)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, op: Redistribute, length: int) -> Tensor:
        source, target, _ = op.move
        ctx.op, ctx.length = op, tensor.shape[target.dim] if isinstance(target, Shard) else 0
        if isinstance(source, Shard) and isinstance(target, Shard) and source.dim == target.dim:
            ctx.length = length
        return op.group.redistribute(tensor, source, target, length).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        source, target, _ = ctx.op.move.backward
        gradient = gradient.clone() if source == PARTIAL else gradient  # other ops may have it too
        return ctx.op.group.redistribute(gradient, source, target, ctx.length), None, None
