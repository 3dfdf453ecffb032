"""The collectives along one axis of the mesh, which take a tensor from one placement to another."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardwright.core.placement import (
    PARTIAL,
    REPLICATE,
    CollectiveKind,
    Placement,
    Redistribution,
    Replicate,
    Shard,
    collective_between,
)

Finish = Callable[[], object]  # waits for a collective. Over NCCL the stream waits, and not the host

TOKEN_SHARD = Shard(0, (1,))  # stands for equal runs of a tensor's tokens, however many it has

# Torch 2.13 has renamed these two.
_ALL_GATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"


@dataclass(frozen=True, eq=False)
class AxisGroup:
    """The ranks along one axis of the mesh, such as a tensor-parallel group.

    Without a process `group`, results have the right shapes and nothing is sent. That serves to plan and to profile.
    """

    size: int = 1
    rank: int = 0
    group: Any = None
    wire: torch.device = field(default_factory=lambda: torch.device("cpu"))  # where the backend wants its tensors

    def redistribute(
        self, tensor: Tensor, source: Placement, target: Placement, length: int = 0, meanwhile: Finish = object
    ) -> Tensor:
        """Outside autograd. A shard needs the whole `length` of its dimension. A partial tensor is overwritten.

        A reduce-scatter calls `meanwhile` once it is under way.
        """
        tensor, device, kind = tensor.detach(), tensor.device, collective_between(source, target)
        match kind, source, target:
            case "all-reduce", _, _:
                self.start(kind, total := tensor.to(self.wire).contiguous())()
                return total.to(device)
            case "reduce-scatter", _, Shard() as shard:
                finish = self.start(kind, rows := self._rows(tensor, shard))
                meanwhile()
                finish()
                return self._unpadded(rows[self.rank], shard).to(device, copy=True)
            case "all-to-all", Shard() as before, Shard() as after:
                return self._all_to_all(tensor, before, after, length).to(device)
            case "all-gather", Shard() as shard, _:
                own = self._padded(tensor, shard, length, self.rank)
                rows = own.new_empty(self.size, *own.shape)
                rows[slice(None) if self.group is None else self.rank] = own
                self.start(kind, rows)()
                return self.redistribute(self._joined(rows, shard).to(device), REPLICATE, target)
            case None, Replicate(), Shard() as shard:
                return self._shard(tensor, shard, self.rank)
        assert source == target, "Nothing needs a tensor to become partial."
        return tensor

    def start(self, kind: CollectiveKind, rows: Tensor) -> Finish:
        """Starts a collective in place, on a contiguous tensor on the wire.

        An all-gather fills the other ranks' rows. A reduce-scatter leaves the sum in this rank's row alone.
        """
        if self.group is None or not rows.numel():
            return lambda: None
        if kind == "all-reduce":
            return dist.all_reduce(rows, group=self.group, async_op=True).wait
        if dist.get_backend(self.group) == "gloo":
            return self._start_pairwise(kind, rows.view(self.size, -1))
        whole, own = rows.view(-1), rows[self.rank].view(-1)
        if kind == "all-gather":
            return getattr(dist, _ALL_GATHER)(whole, own, group=self.group, async_op=True).wait
        assert kind == "reduce-scatter"
        return getattr(dist, _REDUCE_SCATTER)(own, whole, group=self.group, async_op=True).wait

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """An all-to-all outside autograd, with so many rows for each rank and from each."""
        if self.group is None:
            return rows.new_zeros(sum(received), *rows.shape[1:])
        result = rows.new_empty(sum(received), *rows.shape[1:], device=self.wire)
        dist.all_to_all_single(result, rows.detach().to(self.wire).contiguous(), received, sent, self.group)
        return result.to(rows.device)

    def _start_pairwise(self, kind: CollectiveKind, rows: Tensor) -> Finish:
        """Gloo's own all-gather goes through a copy of all the rows, and its reduce-scatter is an all-reduce."""
        own, gathers = rows[self.rank], kind == "all-gather"
        peers = [peer for peer in range(self.size) if peer != self.rank]
        incoming = [rows[peer] if gathers else torch.empty_like(own) for peer in peers]
        requests: list[Any] = []
        for peer, buffer in zip(peers, incoming, strict=True):
            requests.append(dist.irecv(buffer, group=self.group, group_src=peer))
            requests.append(dist.isend(own if gathers else rows[peer], group=self.group, group_dst=peer))

        def finish() -> None:
            for request in requests:
                request.wait()
            for term in () if gathers else incoming:
                own.add_(term)

        return finish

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

    def _rows(self, whole: Tensor, shard: Shard) -> Tensor:
        """On the wire, with each rank's padded shard as a row. It may be a view."""
        length, ranks = whole.shape[shard.dim], range(self.size)
        if self._is_even(shard) and length:
            runs = whole.unflatten(shard.dim, (-1, self.size, shard.segments[0] // self.size))
            return runs.movedim(shard.dim + 1, 0).to(self.wire).contiguous()
        return torch.stack([self._padded(self._shard(whole, shard, rank), shard, length, rank) for rank in ranks])

    def _joined(self, rows: Tensor, shard: Shard) -> Tensor:
        """The whole tensor whose rows these are."""
        if self._is_even(shard):
            return rows.movedim(0, shard.dim + 1).flatten(shard.dim, shard.dim + 2).contiguous()
        inner, lengths = shard.dim + 1, [self._lengths(shard, rank) for rank in range(self.size)]
        pieces = [row.narrow(inner, 0, sum(own)).split(own, inner) for row, own in zip(rows, lengths, strict=True)]
        whole = torch.cat([piece for segment in zip(*pieces, strict=True) for piece in segment], inner)
        return whole.flatten(shard.dim, inner)

    def _unpadded(self, row: Tensor, shard: Shard) -> Tensor:
        return row.narrow(shard.dim + 1, 0, sum(self._lengths(shard, self.rank))).flatten(shard.dim, shard.dim + 1)

    def _all_to_all(self, own: Tensor, source: Shard, target: Shard, length: int) -> Tensor:
        """Every row must be as large, so the source's dimension is padded too."""
        padded = self._padded(own, source, length, self.rank)
        inner = Shard(target.dim + 1 if target.dim > source.dim else target.dim, target.segments)
        rows = received = self._rows(padded, inner)
        if self.group is not None and rows.numel():
            dist.all_to_all_single(received := torch.empty_like(rows), rows, group=self.group)
        return self._joined(torch.stack([self._unpadded(row, inner) for row in received]), source)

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

    def _is_even(self, shard: Shard) -> bool:
        return len(shard.segments) == 1 and shard.segments[0] % self.size == 0

    def _lengths(self, shard: Shard, rank: int) -> list[int]:
        return [len(span) for span in shard.spans(sum(shard.segments), rank, self.size)]


@dataclass(frozen=True)
class Redistribute:
    """A redistribution as an op of a program. Autograd takes the gradient the other way."""

    group: AxisGroup
    move: Redistribution

    def redistribute(self, tensor: Tensor, length: int = 0) -> Tensor:
        return _Redistribute.apply(tensor, self, length, object)

    def redistribute_tokens(self, context: Any, tensor: Tensor, dim: int, stride: int, tokens: int) -> Tensor:
        """To or from `TOKEN_SHARD`. Copies of the last token make the parts equal, since zeros could give NaN."""
        each, gathers = -(-tokens // self.group.size), self.move.source == TOKEN_SHARD
        rows, length = tokens_first(tensor, dim, stride, each if gathers else tokens), each * self.group.size
        if length > tokens and not gathers:
            rows = torch.cat([rows, rows[-1:].expand(length - tokens, *rows.shape[1:])])
        move = self.move._replace(**{"source" if gathers else "target": Shard(0, (length,))})  # type: ignore[arg-type]
        rows = _Redistribute.apply(
            rows, Redistribute(self.group, move), length, context.while_waiting if context else object
        )
        return tokens_in_place(rows[:tokens] if gathers and length > tokens else rows, dim)


def tokens_first(tensor: Tensor, dim: int, stride: int, tokens: int) -> Tensor:
    """A view with a row for each token. Along `dim`, each has runs of `stride` entries."""
    return tensor.unflatten(dim, (-1, tokens, stride)).movedim(dim + 1, 0)


def tokens_in_place(rows: Tensor, dim: int) -> Tensor:
    return rows.movedim(0, dim + 1).flatten(dim, dim + 2)


class _Redistribute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, op: Redistribute, length: int, while_waiting: Finish) -> Tensor:
        ctx.while_waiting = while_waiting
        source, target, _ = op.move
        ctx.op, same_dim = op, isinstance(source, Shard) and isinstance(target, Shard) and source.dim == target.dim
        ctx.length = tensor.shape[target.dim] if isinstance(target, Shard) and not same_dim else length
        return op.group.redistribute(tensor, source, target, length).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        source, target, _ = ctx.op.move.backward
        gradient = gradient.clone() if source == PARTIAL else gradient  # other ops may have it too
        return ctx.op.group.redistribute(gradient, source, target, ctx.length, ctx.while_waiting), None, None, None
