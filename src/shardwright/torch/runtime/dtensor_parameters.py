"""Parameters that the user sees as DTensors: sharded by tensor parallelism, by ZeRO-1, or by both.

Stages compute with plain tensors, which hold the tensor-parallel rank's part. A pipeline needs those for all of a
step, so a ZeRO-1 shard is a view of one, and takes no memory of its own.
"""

from functools import cache

import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from shardwright.core.errors import InputError
from shardwright.core.placement import REPLICATE, Placement, Shard
from shardwright.torch.internals import GATHERS_SEGMENTS, gather_through_host, shard_by_segment
from shardwright.torch.model_state import Slot
from shardwright.torch.runtime.absent_parameters import REPLACED
from shardwright.torch.runtime.dtensor_shards import distributed, local_part
from shardwright.torch.runtime.rank_coordination import Ranks


def make_device_mesh(ranks: Ranks, sharded: bool, device: torch.device) -> DeviceMesh:
    """The groups' names keep DTensor's caches from answering with an earlier split's mesh."""
    if device.type != ranks.wire.type:  # ranks share a card
        gather_through_host(device.type)
    axes = {"tp": ranks.tp_ranks} if ranks.mesh.tp > 1 else {}
    axes |= {"dp": ranks.dp_ranks} if sharded else {}
    groups = [ranks.group(members) for members in axes.values()]
    names = tuple(f"{axis}-{group.group_name}" for axis, group in zip(axes, groups, strict=True))
    if len(groups) == 1:
        return DeviceMesh.from_group(groups[0], device.type, mesh_dim_names=names)
    grid = [ranks.mesh.group(rank, "dp") for rank in ranks.tp_ranks]
    return DeviceMesh.from_group(groups, device.type, torch.tensor(grid, device="cpu"), mesh_dim_names=names)


@cache
def _watch_optimizers() -> None:
    """A split never sees the user's optimizer. Of Adafactor, DTensor's own error would name only a kernel."""

    def check(optimizer: Optimizer, *_: object) -> None:
        parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
        dtensors = [parameter for parameter in parameters if isinstance(getattr(parameter, "ranks", None), Ranks)]
        if any("replaced" in vars(shard) for shard in dtensors):
            raise InputError(REPLACED)
        if dtensors and type(optimizer).__name__ == "Adafactor":  # torch's, or that of transformers
            raise InputError(
                "Adafactor needs whole matrices, and this plan shards them. Plan with optimizer='adafactor'."
            )

    register_optimizer_step_pre_hook(check)


class DTensorParameter:
    """One parameter. `slot` holds the tensor-parallel rank's part at first, and the user's DTensor afterwards."""

    def __init__(
        self, slot: Slot, shape: torch.Size, tp: Placement, dp: Placement, mesh: DeviceMesh, ranks: Ranks
    ) -> None:
        self.slot, self.shape, self.tp, self.dp, self.mesh, self.ranks = slot, shape, tp, dp, mesh, ranks
        before = slot.get()
        self.working = nn.Parameter(before.detach().contiguous(), before.requires_grad)
        # No DTensor has segments of different lengths, and torch 2.11 cannot gather equal ones.
        # The user then has a plain shard, in other memory.
        self.user_tp = tp
        if isinstance(tp, Shard) and not (len(tp.segments) == 1 and GATHERS_SEGMENTS):
            self.user_tp = Shard(tp.dim, (shape[tp.dim],))
        self.placements = [_as_dtensor_placement(self.user_tp, shape)] if ranks.mesh.tp > 1 else []
        if mesh.ndim > len(self.placements):
            self.placements.append(dtensor.Shard(dp.dim) if isinstance(dp, Shard) else dtensor.Replicate())
        self.gathered = self._moved(self.working.detach(), tp, self.user_tp)  # all the replicas' shards
        self.own = self._own_shard(self.gathered)
        slot.set(user := nn.Parameter(self._distributed(self.gathered), before.requires_grad))
        self.storage = user.untyped_storage()
        user.ranks = ranks  # type: ignore[attr-defined]  # its groups must outlast the split
        _watch_optimizers()

    def begin_step(self, name: str, takes_gradient: bool) -> None:
        """Brings in the flag that the user has set, and the user's gradient as the start of the replicas' sum."""
        user = self.slot.get()
        self.working.requires_grad_(user.requires_grad)
        if user.untyped_storage() is not self.storage:  # a DTensor ignores an assignment to .data
            raise InputError(f"{name} is sharded, and has been given new memory. Change it in place.")
        if not takes_gradient or user.grad is None:
            return
        start, user.grad = local_part(user.grad), None
        if self.dp != REPLICATE:
            start, own = torch.zeros_like(self.gathered), start
            self._own_shard(start).copy_(own)
        elif self.ranks.dp_rank:
            return
        self.working.grad = self._moved(start, self.user_tp, self.tp)

    def update_working(self) -> None:
        if self.user_tp != self.tp:
            self.working.detach().copy_(self._moved(self.gathered, self.user_tp, self.tp))

    def give_gradient(self) -> None:
        gradient, self.working.grad = self.working.grad, None
        if gradient is not None:
            self.slot.get().grad = self._distributed(self._moved(gradient.to_dense(), self.tp, self.user_tp))

    def full(self) -> torch.Tensor:
        """In its original layout. The whole tensor-parallel group must ask."""
        return self._moved(self.working.detach(), self.tp, REPLICATE)

    def _moved(self, part: torch.Tensor, source: Placement, target: Placement) -> torch.Tensor:
        if source == target or not isinstance(source, Shard):
            return part
        return self.ranks.tp_group.redistribute(part, source, target, self.shape[source.dim])

    def _own_shard(self, tensor: torch.Tensor) -> torch.Tensor:
        if not isinstance(self.dp, Shard):
            return tensor
        [span] = self.dp.spans(tensor.shape[self.dp.dim], self.ranks.dp_rank, self.ranks.mesh.dp)
        return tensor.narrow(self.dp.dim, span.start, len(span))

    def _distributed(self, gathered: torch.Tensor) -> DTensor:
        return distributed(self._own_shard(gathered), self.shape, self.mesh, self.placements)


def _as_dtensor_placement(placement: Placement, shape: torch.Size) -> dtensor.Placement:
    if not isinstance(placement, Shard):
        return dtensor.Replicate()
    return shard_by_segment(placement.dim, shape[placement.dim] // sum(placement.segments))
