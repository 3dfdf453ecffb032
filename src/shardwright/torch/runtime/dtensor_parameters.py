"""Parameters that the user sees as DTensors: split over a team, or with their updates shared out among replicas.

Stages compute with plain tensors, which hold the team member's part. A pipeline needs those for all of a step, so a
replica's shard is a view of one, and takes no memory of its own.
"""

from functools import cache

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from shardwright.core.errors import InputError
from shardwright.core.placement import REPLICATE, Shard
from shardwright.torch.internals import GATHERS_SEGMENTS, gather_through_host, shard_by_segment
from shardwright.torch.model_state import Slot
from shardwright.torch.runtime.absent_parameters import REPLACED
from shardwright.torch.runtime.broadcasts import broadcast
from shardwright.torch.runtime.dtensor_shards import distributed, local_part
from shardwright.torch.runtime.ranks import Ranks

FEW_REPLICAS = 8  # so many may send their shares in turn


def make_mesh(ranks: Ranks, sharded: bool, device: torch.device) -> DeviceMesh:
    """The groups' names keep DTensor's caches from answering with an earlier split's mesh."""
    if device.type != ranks.wire.type:  # ranks share a card
        gather_through_host(device.type)
    axes = {"tp": ranks.tp_ranks} if ranks.mesh.tp > 1 else {}
    axes |= {"replicas": ranks.dp_ranks} if sharded else {}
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
    """One parameter. `slot` holds the team member's part at first, and the user's DTensor afterwards."""

    def __init__(
        self, slot: Slot, shape: torch.Size, shard: Shard | None, trained: bool, mesh: DeviceMesh, ranks: Ranks
    ) -> None:
        sharded = mesh.ndim > (ranks.mesh.tp > 1)  # it has an axis of replicas
        self.slot, self.shape, self.shard, self.mesh, self.ranks = slot, shape, shard, mesh, ranks
        before = slot.get()
        self.working = nn.Parameter(before.detach().contiguous(), before.requires_grad)
        # No placement describes segments of different lengths, and torch 2.11 cannot gather equal ones.
        # The user then has a plain split, in other memory.
        placed = shard is None or shard.is_plain(shape) or (len(shard.segments) == 1 and GATHERS_SEGMENTS)
        self.restacked = Shard(shard.dim, (shape[shard.dim],)) if shard and not placed else None
        self.placements: list[Placement] = [] if ranks.mesh.tp == 1 else [Replicate()]
        nests = shard is None or (shard.is_plain(shape) and shape[shard.dim] % ranks.mesh.tp == 0)
        if shard:
            self.placements = [shard_by_segment(shard.dim, shape[shard.dim] // sum(shard.segments))]
            self.placements = [dtensor.Shard(shard.dim)] if self.restacked else self.placements
        dims = [dim for dim in range(len(shape)) if nests or (shard and dim != shard.dim)]
        # A frozen parameter has no update to share out. Whole, it need not be gathered at every step.
        self.replica_dim = dims[0] if sharded and trained and dims else None
        self.placements += [Replicate() if self.replica_dim is None else dtensor.Shard(self.replica_dim)] * sharded
        self.stacked = self._restack(self.working.detach(), self.shard, self.restacked)
        self.own = self._share(self.stacked, ranks.dp_rank)
        slot.set(user := nn.Parameter(self._distributed(self.stacked), before.requires_grad))
        self.storage = user.untyped_storage()
        user.ranks = ranks  # type: ignore[attr-defined]  # its groups must outlast the split
        _watch_optimizers()

    def refresh(self, name: str) -> None:
        """Brings in what the optimizers have done, and the flag that the user has set."""
        ranks, user = self.ranks, self.slot.get()
        self.working.requires_grad_(user.requires_grad)
        if user.untyped_storage() is not self.storage:  # a DTensor ignores an assignment to .data
            raise InputError(f"{name} is sharded, and has been given new memory. Change it in place.")
        if self.replica_dim is not None:
            own = self.own
            alike = self.stacked.shape[self.replica_dim] % ranks.mesh.dp == 0 and own.is_contiguous()
            if alike and self.stacked.device == ranks.wire:
                ranks.axis_group(ranks.dp_ranks).start_all_gather(self.stacked.view(ranks.mesh.dp, -1))()
            elif ranks.mesh.dp > FEW_REPLICAS:
                self._add_up_shares(own)
            else:
                for replica, owner in enumerate(ranks.dp_ranks):
                    broadcast(ranks, self._share(self.stacked, replica), owner, ranks.dp_ranks)
        if self.restacked:
            self.working.detach().copy_(self._restack(self.stacked, self.restacked, self.shard))

    def _add_up_shares(self, own: torch.Tensor) -> None:
        """For shares that an all-gather cannot take. It moves twice the bytes, but in one call and in place."""
        kept, whole = own.clone(), self.stacked.to(self.ranks.wire).zero_()
        self._share(whole, self.ranks.dp_rank).copy_(kept)
        dist.all_reduce(whole, group=self.ranks.group(self.ranks.dp_ranks))
        self.stacked.copy_(whole)

    def take_gradient(self) -> None:
        """Makes what the user's gradient holds the start of the working one's sum over the replicas."""
        user = self.slot.get()
        gradient, user.grad = user.grad, None
        if gradient is None or (self.replica_dim is None and self.ranks.dp_rank):
            return
        start = local_part(gradient)
        if self.replica_dim is not None:
            start = torch.zeros_like(self.stacked)
            self._share(start, self.ranks.dp_rank).copy_(local_part(gradient))
        self.working.grad = self._restack(start, self.restacked, self.shard)

    def give_gradient(self) -> None:
        gradient, self.working.grad = self.working.grad, None
        if gradient is not None:
            self.slot.get().grad = self._distributed(self._restack(gradient.to_dense(), self.shard, self.restacked))

    def full(self) -> torch.Tensor:
        """In its original layout. The whole team must ask."""
        working, shard = self.working.detach(), self.shard
        return self.ranks.tp_group.redistribute(working, shard, REPLICATE, self.shape[shard.dim]) if shard else working

    def _restack(self, part: torch.Tensor, before: Shard | None, after: Shard | None) -> torch.Tensor:
        if not (before and after):
            return part
        return self.ranks.tp_group.redistribute(part, before, after, self.shape[before.dim])

    def _share(self, tensor: torch.Tensor, replica: int) -> torch.Tensor:
        """As `torch.chunk` cuts: the last shares may be short or empty."""
        if self.replica_dim is None or not (size := tensor.shape[self.replica_dim]):
            return tensor
        [span] = Shard(self.replica_dim, (size,)).spans(size, replica, self.ranks.mesh.dp)
        return tensor.narrow(self.replica_dim, span.start, len(span))

    def _distributed(self, stacked: torch.Tensor) -> DTensor:
        return distributed(self._share(stacked, self.ranks.dp_rank), self.shape, self.mesh, self.placements)
