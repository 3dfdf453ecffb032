"""Parameters that the user sees as DTensors: sharded by tensor parallelism, over the replicas, or both.

Stages compute with plain tensors, which hold the tensor-parallel rank's part. Without FSDP those always exist, so a
ZeRO-1 shard of rows is a view of one, and takes no memory of its own.
"""

import secrets
import weakref
from itertools import product

import torch
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.device_mesh import DeviceMesh

from shardwright.core.errors import InputError
from shardwright.core.mesh import Mesh
from shardwright.core.placement import REPLICATE, Placement, Shard
from shardwright.pipeline.collective_buckets import ParameterLayout
from shardwright.torch.internals import GATHERS_SEGMENTS, gather_through_host, shard_by_segment
from shardwright.torch.model_state import Slot
from shardwright.torch.runtime.dtensor_checks import watch_dtensors
from shardwright.torch.runtime.dtensor_shards import distributed, local_part
from shardwright.torch.runtime.rank_coordination import Ranks


def make_device_mesh(ranks: Ranks, mesh: Mesh, over_replicas: bool, device: torch.device) -> DeviceMesh:
    """Random names keep DTensor's caches from answering with an earlier split's mesh."""
    if device.type != ranks.wire.type:  # ranks share a card
        gather_through_host(device.type)
    wanted = ("tp", "dp_replicate", "dp_shard") if over_replicas else ("tp",)
    axes = [axis for axis in wanted if mesh[axis] > 1]
    groups = [ranks.group(mesh.group(ranks.rank, axis)) for axis in axes]
    names = tuple(f"{axis}-{secrets.token_hex(4)}" for axis in axes)
    places = product(*(range(mesh[axis]) for axis in axes))
    grid = torch.tensor([mesh.moved(ranks.rank, **dict(zip(axes, at, strict=True))) for at in places], device="cpu")
    layout = (groups, device.type, grid.view([mesh[axis] for axis in axes])) if axes[1:] else (groups[0], device.type)
    device_mesh = DeviceMesh.from_group(*layout, mesh_dim_names=names)
    device_mesh.split_ranks = weakref.ref(ranks)  # type: ignore[attr-defined]  # those caches must not keep the groups
    return device_mesh


class DTensorParameter:
    """One parameter. `slot` holds the tensor-parallel rank's part at first, and the user's DTensor afterwards."""

    def __init__(
        self, slot: Slot, shape: torch.Size, tp: Placement, layout: ParameterLayout, mesh: DeviceMesh, ranks: Ranks
    ) -> None:
        """For experts, `tp` is their placement over `ep`."""
        self.slot, self.shape, self.tp, self.mesh, self.ranks = slot, shape, tp, mesh, ranks
        self.dp, self.state_mesh = layout.dp, layout.mesh
        before = slot.get()
        # No DTensor has segments of different lengths, and torch 2.11 cannot gather equal ones.
        # The user then has a plain shard, in other memory.
        self.user_tp = tp
        if isinstance(tp, Shard) and not (len(tp.segments) == 1 and GATHERS_SEGMENTS):
            self.user_tp = Shard(tp.dim, (shape[tp.dim],))
        self.placements = [_as_dtensor_placement(self.user_tp, shape)] if layout.mesh.tp > 1 else []
        if over_replicas := mesh.ndim - len(self.placements):
            self.placements += [dtensor.Replicate()] * (over_replicas - 1)
            self.placements.append(dtensor.Shard(self.dp.dim) if isinstance(self.dp, Shard) else dtensor.Replicate())
        self.own = self._hold(before.detach().contiguous())
        slot.set(user := nn.Parameter(distributed(self.own, shape, mesh, self.placements), before.requires_grad))
        self.storage = user.untyped_storage()
        user.ranks = ranks  # type: ignore[attr-defined]  # its groups must outlast the split
        watch_dtensors()

    def _hold(self, part: torch.Tensor) -> torch.Tensor:
        """Makes the working tensor, and returns the values that this rank's optimizer updates."""
        self.working = nn.Parameter(part, self.slot.get().requires_grad)
        self._gathered = self._moved(part, self.tp, self.user_tp)  # all the replicas' shards
        return self.own_shard(self._gathered).contiguous()  # fused optimizers take no notice of strides

    def begin_step(self, name: str, takes_gradient: bool, brings_gradient: bool) -> None:
        """Brings in the flag that the user has set, and the user's gradient as the start of the replicas' sum."""
        start = self._take_from_user(name, takes_gradient, brings_gradient)
        if start is not None and self.dp != REPLICATE:
            self.working.grad = torch.zeros_like(self.working)
            self.own_shard(self.working.grad).copy_(start)
        elif start is not None:
            self.working.grad = start

    def to_gather(self) -> torch.Tensor:
        """With this rank's shard in its place, for an all-gather to fill in the others."""
        if self.own.untyped_storage() is not self._gathered.untyped_storage():
            self.own_shard(self._gathered).copy_(self.own)
        return self._gathered

    def keep_changes(self) -> None:
        """That the forward pass has made to the working tensor."""
        if self.own.untyped_storage() is not self.working.untyped_storage():
            self.own.copy_(self._moved(self.own_shard(self.working.detach()), self.tp, self.user_tp))

    def update_working(self) -> None:
        if self.user_tp != self.tp:
            self.working.detach().copy_(self._moved(self._gathered, self.user_tp, self.tp))

    def own_gradient(self) -> torch.Tensor | None:
        """Once it has been reduce-scattered."""
        return None if self.working.grad is None else self.own_shard(self.working.grad)

    def give_gradient(self) -> None:
        gradient, self.working.grad = self.working.grad, None
        if gradient is not None:
            self._give_to_user(self.own_shard(gradient.to_dense()))

    def full(self) -> torch.Tensor:
        """In its original layout. The whole tensor-parallel group must ask."""
        return self._moved(self.working.detach(), self.tp, REPLICATE)

    def own_shard(self, tensor: torch.Tensor) -> torch.Tensor:
        return replica_shard(tensor, self.dp, self.state_mesh, self.ranks.rank)

    def _take_from_user(self, name: str, takes_gradient: bool, brings_gradient: bool) -> torch.Tensor | None:
        user = self.slot.get()
        self.working.requires_grad_(user.requires_grad)
        if user.untyped_storage() is not self.storage:  # a DTensor ignores an assignment to .data
            raise InputError(f"{name} is sharded, and has been given new memory. Change it in place.")
        if not takes_gradient or user.grad is None:
            return None
        start, user.grad = local_part(user.grad), None
        return self._moved(start, self.user_tp, self.tp) if brings_gradient else None

    def _give_to_user(self, own_gradient: torch.Tensor) -> None:
        part = self._moved(own_gradient, self.tp, self.user_tp).contiguous()
        self.slot.get().grad = distributed(part, self.shape, self.mesh, self.placements)

    def _moved(self, part: torch.Tensor, source: Placement, target: Placement) -> torch.Tensor:
        if source == target or not isinstance(source, Shard):
            return part
        return self.ranks.along(self.state_mesh, "tp").redistribute(part, source, target, self.shape[source.dim])


def replica_shard(tensor: torch.Tensor, dp: Placement, mesh: Mesh, rank: int) -> torch.Tensor:
    """A view of this rank's shard along `dp`."""
    if not isinstance(dp, Shard):
        return tensor
    [span] = dp.spans(tensor.shape[dp.dim], mesh.coordinate(rank, "dp_shard"), mesh["dp_shard"])
    return tensor.narrow(dp.dim, span.start, len(span))


def _as_dtensor_placement(placement: Placement, shape: torch.Size) -> dtensor.Placement:
    if not isinstance(placement, Shard):
        return dtensor.Replicate()
    return shard_by_segment(placement.dim, shape[placement.dim] // sum(placement.segments))
