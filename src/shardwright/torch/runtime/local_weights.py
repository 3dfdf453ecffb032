"""The parameters that this rank holds, and which other ranks hold them too."""

import copy
from collections.abc import Collection, Mapping, Sequence
from functools import reduce
from math import prod
from operator import or_

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright.core.errors import InputError
from shardwright.core.mesh import Group, Mesh
from shardwright.core.names import abridge
from shardwright.core.placement import REPLICATE
from shardwright.core.plan import Plan
from shardwright.pipeline.block_collectives import WeightUse
from shardwright.pipeline.collective_buckets import ParameterLayout
from shardwright.pipeline.step_collectives import StepCollectives, outside_blocks
from shardwright.torch.frozen_models import frozen_owner
from shardwright.torch.internals import has_gradient_hooks
from shardwright.torch.model_state import Slot
from shardwright.torch.runtime.absent_parameters import release
from shardwright.torch.runtime.broadcasts import broadcast, broadcast_to_replicas, copy_on_host, relay
from shardwright.torch.runtime.dtensor_parameters import DTensorParameter, make_device_mesh, replica_shard
from shardwright.torch.runtime.earlier_shards import is_stranded, make_whole
from shardwright.torch.runtime.fully_sharded_parameters import FullyShardedParameter
from shardwright.torch.runtime.rank_coordination import Ranks
from shardwright.torch.runtime.step_metadata import as_bits, from_bits


class Weights:
    def __init__(self, slots: Mapping[str, Slot], plan: Plan, ranks: Ranks) -> None:
        self.slots, self.plan, self.ranks = slots, plan, ranks
        devices: dict[str, set[int]] = {name: set() for name, slot in slots.items() if slot.kind == "parameter"}
        for stage in plan.stages:
            for name in stage.parameters:
                if name not in devices:
                    raise InputError(f"The plan lists the parameter {name}, which the model does not have.")
                devices[name].add(stage.device)
        homeless = [name for name, group in devices.items() if not group]
        if homeless:
            raise InputError(f"No stage of the plan holds {abridge(homeless)}. Plan again.")
        self.devices = devices
        self.shapes = {name: slots[name].get().shape for name in devices}
        self.experts = plan.expert_shards(self.shapes)
        self.shards = plan.shards(self.shapes) | self.experts  # over the `tp` of each one's mesh
        self._dense_mesh = plan.state_sharding.divide(ranks.mesh)
        self._expert_mesh = plan.state_sharding.divide_experts(ranks.mesh, plan.ep)
        self.holders = {  # of this rank's part
            name: self.mesh_of(name).group(ranks.rank, "dp_replicate", "dp_shard", pp=group)
            for name, group in devices.items()
        }
        self._require_own_memory()
        self.local = [name for name, group in self.holders.items() if ranks.rank in group]
        self.own = [name for name in slots if ranks.rank in self.holders.get(name, ranks.everyone)]  # with the buffers
        self.dtensors: dict[str, DTensorParameter] = {}
        self.fully_sharded: dict[str, FullyShardedParameter] = {}  # those of the DTensors that FSDP gathers
        self.layouts: dict[str, ParameterLayout] = {}  # of all the parameters, once they are laid out
        self._stages = [(stage.device, stage.parameters, stage.blocks) for stage in plan.stages]
        self.outside_blocks = outside_blocks(self._stages)
        self.in_opaque_step = False  # the user's Python is running, on the working tensors

    def without_frozen_models(self) -> "Weights":
        """A view of those that are loaded and saved."""
        view = copy.copy(self)
        view.slots = {name: slot for name, slot in self.slots.items() if not frozen_owner(name)}
        view.own, view.local = ([name for name in names if name in view.slots] for names in (self.own, self.local))
        return view

    def mesh_of(self, name: str) -> Mesh:
        return self._expert_mesh if name in self.experts else self._dense_mesh

    def coordinate(self, name: str, axis: str) -> int:
        """This rank's, on the tensor's mesh."""
        return self.mesh_of(name).coordinate(self.ranks.rank, axis)

    def working(self, name: str) -> torch.Tensor:
        """The plain tensor that the stages compute with."""
        return self.dtensors[name].working if name in self.dtensors else self.slots[name].get()

    def own_values(self, name: str) -> torch.Tensor:
        """The plain tensor of the values that this rank's optimizer updates."""
        return self.dtensors[name].own if name in self.dtensors else self.slots[name].get()

    def copy_holders(self, name: str) -> tuple[int, ...]:
        """The ranks whose `own_values` must equal this rank's."""
        holders = self.holders[name] if name in self.shards else self._everywhere(name)
        if self.layouts[name].dp != REPLICATE:
            mesh, own = self.mesh_of(name), self.coordinate(name, "dp_shard")
            return tuple(rank for rank in holders if mesh.coordinate(rank, "dp_shard") == own)
        return holders

    def full(self, name: str) -> torch.Tensor:
        """All of a tensor that this rank holds part of. All the ranks that hold its other parts must ask."""
        return self.dtensors[name].full() if name in self.dtensors else self.slots[name].get().detach()

    def is_cut(self, name: str) -> bool:
        """Whether a rank keeps only a part of the tensor."""
        return name in self.shards or self._is_fully_sharded(name)

    def part_of(self, name: str, value: torch.Tensor) -> torch.Tensor:
        """What this rank keeps of a whole tensor. A part has memory of its own."""
        if name in self.shards:
            value = self.ranks.along(self.mesh_of(name), "tp").redistribute(value, REPLICATE, self.shards[name])
        if self._is_fully_sharded(name):
            shard = replica_shard(value.detach(), self.layouts[name].dp, self.mesh_of(name), self.ranks.rank)
            value = shard.clone(memory_format=torch.contiguous_format)
        return value

    def _is_fully_sharded(self, name: str) -> bool:
        return self.plan.fully_sharded and name in self.layouts and self.layouts[name].dp != REPLICATE

    def collectives(self, trained: Collection[str], overlap: bool, use: WeightUse | None = None) -> StepCollectives:
        """`use` is that of a step under FSDP."""
        return StepCollectives(self.layouts, trained, self._stages, overlap, use)

    def require_no_lost_hooks(self) -> None:
        """Autograd sees the working tensors, and never the user's DTensors."""
        if hooked := [name for name in self.dtensors if has_gradient_hooks(self.slots[name].get())]:
            raise InputError(
                f"{abridge(hooked)}: it is sharded, so its gradient hook would not run. Change the gradient before "
                "optimizer.step(), or plan with tp=1, ep=1 and state='replicated'."
            )

    def is_first_holder(self, name: str) -> bool:
        """Of the devices along the pipeline that have the tensor. Every rank has the buffers."""
        return self.ranks.pp_rank == min(self.devices.get(name, (0,)))

    def is_first_replica(self, name: str) -> bool:
        """Of the ranks along `pp`, `dp` and `cp` that hold the same values as this one."""
        axes = ("dp_replicate", "dp_shard") if self.layouts[name].dp == REPLICATE else ("dp_replicate",)
        return self.is_first_holder(name) and not any(self.coordinate(name, axis) for axis in axes)

    def _require_own_memory(self) -> None:
        first: dict[int, str] = {}
        for name in self.holders:
            tensor = self.slots[name].get()
            address = 0 if isinstance(tensor, DTensor) or tensor.is_meta else tensor.data_ptr()
            if address and first.setdefault(address, name) != name:
                raise InputError(
                    f"{first[address]} and {name} are different parameters in the same memory, which a split would "
                    "part. Tie them by assigning one Parameter to both names, or clone one."
                )

    def find_sources(self) -> dict[str, int]:
        """For each tensor that has values, a rank that has them. After an earlier split, not every rank does."""
        present = self.ranks.share({name for name, slot in self.slots.items() if not slot.get().is_meta})
        anywhere = set().union(*present)
        return {
            name: next(rank for rank in self._everywhere(name) + self.ranks.everyone if name in present[rank])
            for name in self.slots
            if name in anywhere
        }

    def distribute(self, sources: Mapping[str, int], alike: Collection[str], device: torch.device) -> None:
        """Moves this rank's parameters and all buffers to `device`, with equal copies, and lets go of the rest.

        The rest become `Absent`. That frees them, and nothing can use or save their stale values by mistake.
        The tensors in `alike` are known to be equal already. Those, and any without a source, are already cut.
        """
        ranks = self.ranks
        stranded = set().union(*ranks.share({name for name, slot in self.slots.items() if is_stranded(slot.get())}))
        for name, slot in self.slots.items():
            if name not in alike:  # one at a time, so that no rank has all that an earlier split had sharded
                make_whole(slot, ranks if name in stranded else None)
            cut = self.is_cut(name) and (name in alike or name not in sources)
            tensor, holders = slot.get(), self.holders[name] if cut else self._everywhere(name)
            if ranks.rank in holders and slot.kind == "parameter":
                if tensor.is_meta:
                    slot.set(nn.Parameter(torch.empty_like(tensor, device=device), tensor.requires_grad))
                else:  # the same object, so that an optimizer or a hook that already has it still works
                    tensor.data = tensor.data.to(device)
                    tensor.grad = None if tensor.grad is None else tensor.grad.to(device)
            elif slot.kind == "buffer" or (slot.kind == "attribute" and tensor.ndim):
                slot.set(tensor.to(device))
            if cut and self._is_fully_sharded(name):
                copies = self.mesh_of(name).group(ranks.rank, "dp_replicate", pp=self.devices[name])
                broadcast(ranks, slot.get(), copies[0], () if name in alike else copies)
            elif cut and name not in alike:
                broadcast_to_replicas(ranks, self.mesh_of(name), slot.get(), holders[0], self.devices[name])
            elif name not in alike:
                copy_on_host(ranks, slot.get(), sources.get(name, holders[0]), holders[0])
                if ranks.tp_ranks[0] == holders[0]:
                    broadcast(ranks, slot.get(), holders[0], ranks.tp_ranks)
                self.spread(name, min(self.devices.get(name, (0,))), 0)
            if ranks.rank not in holders:
                release(slot, name, holders, device)
            elif self.is_cut(name) and not cut:
                slot.get().grad, slot.get().data = None, self.part_of(name, slot.get())
        if self.plan.sharded or self.shards:  # all of them, since an optimizer cannot update a mixture at once
            self._make_dtensors(device)

    def lay_out(self, device: torch.device) -> None:
        """A frozen parameter has no update for ZeRO-1 to shard. Whole, it need not be gathered at every step."""
        sharded: Collection[str] = self.shapes if self.plan.fully_sharded else ()
        if self.plan.state == "sharded":
            sharded = set(from_bits(reduce(or_, self.ranks.share(self.trainable())), self.slots))
        for name, whole in self.shapes.items():
            tp, mesh = self.shards.get(name), self.mesh_of(name)
            shape = tp.local_shape(whole, 0, mesh.tp) if tp else whole
            size_bytes = prod(shape) * self.slots[name].get().itemsize
            self.layouts[name] = ParameterLayout.of(name, shape, size_bytes, tp, name in sharded, mesh, device.type)

    def _make_dtensors(self, device: torch.device) -> None:
        over_replicas = self.plan.sharded or self.plan.ep > 1
        meshes = {
            mesh: make_device_mesh(self.ranks, mesh, over_replicas, device)
            for mesh in self.ranks.connections.state_meshes
        }
        for name in self.local:
            placements = self.shards.get(name, REPLICATE), self.layouts[name]
            arguments = self.slots[name], self.shapes[name], *placements, meshes[self.mesh_of(name)], self.ranks
            if self._is_fully_sharded(name):
                self.dtensors[name] = self.fully_sharded[name] = FullyShardedParameter(*arguments)
            else:
                self.dtensors[name] = DTensorParameter(*arguments)

    def spread(self, name: str, device: int, replica: int) -> None:
        """Copies a tensor from one device of one replica to the other ranks that hold the same part of it."""
        ranks, tensor = self.ranks, self.working(name)
        source = ranks.mesh.moved(ranks.rank, pp=device, dp=replica, cp=0)
        broadcast_to_replicas(ranks, self._dense_mesh, tensor, source, self.devices.get(name, (device,)))
        if name not in self.holders:
            relay(ranks, tensor, device)
        elif name in self.dtensors:
            self.dtensors[name].keep_changes()

    def _everywhere(self, name: str) -> Group:
        """The ranks that hold any part of a tensor."""
        if name not in self.devices:
            return self.ranks.everyone
        return self.ranks.mesh.group(0, "dp", "cp", "tp", pp=self.devices[name])

    def trainable(self) -> int:
        """The parameters that require a gradient on this rank, as a bit for each slot."""
        return as_bits({name for name in self.holders if self.slots[name].get().requires_grad}, self.slots)

    def adopt_freezing(self, trainable: Sequence[int]) -> None:
        """`trainable` is every rank's. The ranks that hold a parameter say whether it is frozen."""
        for position, (name, slot) in enumerate(self.slots.items()):
            if name in self.holders:
                slot.get().requires_grad_(all(trainable[rank] >> position & 1 for rank in self._everywhere(name)))
