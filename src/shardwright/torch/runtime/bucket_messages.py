"""Sends a bucket of tensors through one collective: a large one as its own message, and small ones together."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.core.mesh import Mesh
from shardwright.core.placement import Shard
from shardwright.core.schedule import Collective
from shardwright.pipeline.collective_buckets import ParameterLayout
from shardwright.torch.collectives import Finish
from shardwright.torch.runtime.broadcasts import broadcast
from shardwright.torch.runtime.rank_coordination import Ranks


def start_messages(
    ranks: Ranks, collective: Collective, tensors: Mapping[str, Tensor], layouts: Mapping[str, ParameterLayout]
) -> Iterator[Finish]:
    """Starts one message at a time. Once all are finished, the tensors hold the collective's result."""
    by_shard = collective.kind in ("all-gather", "reduce-scatter")
    messages: dict[Any, list[Tensor]] = defaultdict(list)
    for name, tensor in tensors.items():
        layout = layouts[name]
        if tensor.numel():
            view = _sharded_first(tensor, layout.dp.dim if by_shard and isinstance(layout.dp, Shard) else 0)
            messages[layout.mesh, name if layout.block else tensor.dtype].append(view)
    for (mesh, _), views in messages.items():
        yield _start(ranks, mesh, collective, views, by_shard)


def _start(ranks: Ranks, mesh: Mesh, collective: Collective, views: Sequence[Tensor], by_shard: bool) -> Finish:
    """In place, if the message is one contiguous tensor that needs no padding."""
    group = ranks.along(mesh, collective.axis, collective.devices)
    parts = [_as_rows(view, group.size if by_shard else 1) for view in views]
    rows = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).contiguous().to(ranks.wire)
    lengths = [part.shape[1] for part in parts]
    if collective.kind == "broadcast":
        broadcast(ranks, rows, ranks.tp_ranks[0], ranks.tp_ranks)
    wait = None if collective.kind == "broadcast" else group.start(collective.kind, rows)

    def finish() -> None:
        if wait:
            wait()
        if rows.untyped_storage() is not views[0].untyped_storage():
            for part, view in zip(rows.split(lengths, 1), views, strict=True):
                view.copy_(part.reshape(-1, *view.shape[1:])[: len(view)])

    return finish


def _sharded_first(tensor: Tensor, dim: int) -> Tensor:
    """A real view, since NCCL has no complex numbers."""
    return torch.atleast_1d(torch.view_as_real(tensor) if tensor.is_complex() else tensor).movedim(dim, 0)


def _as_rows(tensor: Tensor, rows: int) -> Tensor:
    """Each rank's shard as a row. As in `torch.chunk`, the last ones may be short or empty, and are padded."""
    if missing := -len(tensor) % rows:
        tensor = torch.cat([tensor, tensor.new_zeros(missing, *tensor.shape[1:])])
    return tensor.reshape(rows, -1)
