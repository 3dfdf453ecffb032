"""Where a DTensor's local values lie in the whole tensor."""

from collections.abc import Callable, Sequence
from itertools import accumulate, product

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from shardwright.core.placement import Shard
from shardwright.formats.checkpoint import Window
from shardwright.torch.internals import split_of


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    part = tensor.detach()
    return part.to_local() if isinstance(part, DTensor) else part


def distributed(part: torch.Tensor, shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> DTensor:
    strides = torch.empty(tuple(shape), device="meta").stride()
    return DTensor.from_local(part, mesh, placements, shape=torch.Size(shape), stride=strides)


def pieces(tensor: torch.Tensor) -> list[tuple[Window, torch.Tensor]]:
    """Views of what this rank has, each with its window in the whole tensor. A plain tensor is one piece."""
    spans = [[range(size)] for size in tensor.shape]
    for axis, placement in enumerate(tensor.placements if isinstance(tensor, DTensor) else ()):
        if split := split_of(placement):
            (dim, segments), mesh = split, tensor.device_mesh  # type: ignore[attr-defined]
            [outer] = spans[dim]
            shard = Shard(dim, (max(len(outer) // segments, 1),))
            own = shard.spans(len(outer), mesh.get_local_rank(axis), mesh.size(axis))
            spans[dim] = [outer[span.start : span.stop] for span in own] or [outer]
    part = local_part(tensor)
    places = (zip(own, accumulate(map(len, own), initial=0), strict=False) for own in spans)
    return [
        (
            tuple(slice(span.start, span.start + len(span)) for span, _ in place),
            part[tuple(slice(at, at + len(span)) for span, at in place)],
        )
        for place in product(*places)
    ]


def placed_like(like: DTensor, read: Callable[[Window], torch.Tensor], dtype: torch.dtype) -> DTensor:
    """A new tensor with the shape and the placements of `like`."""
    tensor = distributed(torch.empty_like(local_part(like), dtype=dtype), like.shape, like.device_mesh, like.placements)
    for window, view in pieces(tensor):
        if view.numel():
            view.copy_(read(window))
    return tensor
