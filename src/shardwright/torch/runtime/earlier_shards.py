"""Takes the parameters that an earlier split has sharded into a new one."""

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright.torch.model_state import Slot
from shardwright.torch.runtime.dtensor_shards import pieces
from shardwright.torch.runtime.rank_coordination import HOST, Ranks


def is_stranded(tensor: torch.Tensor) -> bool:
    """Whether it is a shard of a split that has failed, and so has closed its connections."""
    return isinstance(tensor, DTensor) and bool(getattr(getattr(tensor, "ranks", None), "failure", None))


def make_whole(slot: Slot, through: Ranks | None) -> None:
    """If the parameter is a DTensor. A stranded one goes `through` the new split's ranks, which must all ask."""
    tensor = slot.get()
    own = (
        [(window, view.to(HOST, copy=True)) for window, view in pieces(tensor)]
        if through and is_stranded(tensor)
        else []
    )
    everyones = through.share(own) if through else []
    if isinstance(tensor, DTensor):
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device) if through else tensor.full_tensor()
        for window, values in (piece for parts in everyones for piece in parts):
            whole[window] = values
        slot.set(nn.Parameter(whole.detach(), tensor.requires_grad))
