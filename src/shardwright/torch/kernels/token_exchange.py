"""Sends tokens between ranks by all-to-all, for context and expert parallelism. Autograd sends their gradients back."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardwright.torch.collectives import AxisGroup, tokens_first, tokens_in_place
from shardwright.torch.internals import has_values
from shardwright.torch.kernels.attention import repeat_heads


class Route(NamedTuple):
    """One rank's side of an all-to-all of rows."""

    sent: Tensor | None  # which of its rows go, rank by rank. `None` for all, as they are
    sent_counts: list[int]
    received_counts: list[int]
    order: Tensor | None  # the received row for each row of the result. `None` if they arrive so


class ExpertRoute(NamedTuple):
    route: Route
    offsets: Tensor  # where the rows of each of this rank's experts end
    rows: int  # before they were sent, with any that no expert takes


@dataclass(frozen=True)
class TokenExchange:
    """Its public methods are ops of a program."""

    axis: str
    group: AxisGroup

    def fetch_tokens(self, tensor: Tensor, route: Route, dim: int, stride: int, tokens: int) -> Tensor:
        """From this rank's own `tokens` along `dim`, those that it needs, whichever ranks have them."""
        return tokens_in_place(self._send(tokens_first(tensor, dim, stride, tokens), route), dim)

    def scatter_heads(self, tensor: Tensor, route: Route, repeats: int) -> Tensor:
        """From all heads of this rank's tokens, some heads of all tokens. `route` is that which fetches them all."""
        heads = (repeat_heads(tensor, repeats) if repeats > 1 else tensor).squeeze(0)
        rows = heads.unflatten(0, (self.group.size, -1)).transpose(1, 2).flatten(0, 1)
        return self._send(rows, route._replace(sent=None)).transpose(0, 1).unsqueeze(0)

    def gather_heads(self, tensor: Tensor, route: Route) -> Tensor:
        """The reverse."""
        rows = self._send_back(tensor.squeeze(0).transpose(0, 1), route)
        return rows.unflatten(0, (self.group.size, -1)).transpose(0, 1).flatten(1, 2).transpose(0, 1).unsqueeze(0)

    def sum_over_ranks(self, number: Tensor) -> Tensor:
        """Each rank gets a share of its gradient, and each term all of them."""
        ones = [1] * self.group.size
        return _AllToAll.apply(number.expand(self.group.size), self.group, ones, ones).sum()

    def route_to_experts(self, offsets: Tensor, rows: int) -> ExpertRoute:
        """`offsets` are where each expert's rows end. On a GPU this waits for the device."""
        ranks, each = self.group.size, len(offsets) // self.group.size
        if self.group.group is None or not has_values(offsets):  # as if all experts were equally busy
            sent = np.diff(np.linspace(0, rows, len(offsets) + 1).astype(np.int64)).reshape(ranks, each)
            received = np.tile(sent[self.group.rank], (ranks, 1))
        else:
            counts = offsets.diff(prepend=offsets.new_zeros(1))
            both = torch.stack([counts, self.group.exchange(counts, [each] * ranks, [each] * ranks)])
            sent, received = both.view(2, ranks, each).cpu().numpy()
        experts = np.tile(np.arange(each), ranks).repeat(received.ravel())  # of the rows as they arrive
        order = torch.from_numpy(experts.argsort(kind="stable")).to(offsets.device) if each > 1 else None
        ends = received.sum(0).cumsum()
        ends[-1] = max(ends[-1], 1)  # see `dispatch`
        route = Route(None, sent.sum(1).tolist(), received.sum(1).tolist(), order)
        return ExpertRoute(route, torch.from_numpy(ends).to(offsets.device, offsets.dtype), rows)

    def dispatch(self, rows: Tensor, to: ExpertRoute) -> Tensor:
        """Rows that are sorted by expert go to their experts' ranks, and are so sorted there.

        A rank that gets none makes up a row, since not every kernel takes an empty tensor. It has no gradient.
        """
        received = self._send(_with_length(rows, sum(to.route.sent_counts)), to.route)
        return _with_length(received, max(len(received), 1))

    def combine(self, rows: Tensor, to: ExpertRoute) -> Tensor:
        """The reverse."""
        return _with_length(self._send_back(_with_length(rows, sum(to.route.received_counts)), to.route), to.rows)

    def _send(self, rows: Tensor, route: Route) -> Tensor:
        rows = rows if route.sent is None else rows.index_select(0, route.sent)
        received = _AllToAll.apply(rows, self.group, route.sent_counts, route.received_counts)
        return received if route.order is None else received.index_select(0, route.order)

    def _send_back(self, rows: Tensor, route: Route) -> Tensor:
        """The route must bring each row just once."""
        rows = rows if route.order is None else rows.index_select(0, route.order.argsort())  # a scatter would save them
        return _AllToAll.apply(rows, self.group, route.received_counts, route.sent_counts)


def expert_offsets(to: ExpertRoute) -> Tensor:
    return to.offsets


def label_weight(target: Tensor, class_weights: Tensor | None, ignored: int, dtype: torch.dtype) -> Tensor:
    """What the mean of a cross entropy divides by."""
    labelled = target != ignored
    return (labelled if class_weights is None else class_weights[target * labelled] * labelled).sum(dtype=dtype)


def share_gradient(tensor: Tensor, ranks: int) -> Tensor:
    """For a tensor that so many ranks have alike, and whose gradients they will sum. Each takes its share."""
    return _ShareGradient.apply(tensor, ranks)


def _with_length(rows: Tensor, length: int) -> Tensor:
    """Cut short, or filled up with zeros."""
    if len(rows) < length:
        return torch.cat([rows, rows.new_zeros(length - len(rows), *rows.shape[1:])])
    return rows[:length] if len(rows) > length else rows


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, group: AxisGroup, sent: list[int], received: list[int]) -> Tensor:
        ctx.route = group, received, sent
        return group.exchange(rows, sent, received)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        group, sent, received = ctx.route
        return group.exchange(gradient, sent, received), None, None, None


class _ShareGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: int) -> Tensor:
        ctx.ranks = ranks
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient / ctx.ranks, None
