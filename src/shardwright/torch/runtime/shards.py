"""Parameters whose updates, and so whose optimizer state, are shared out among a pipeline's replicas.

The user sees DTensors, split by rows as FSDP2 splits them. A pipeline needs a stage's whole weights and gradients for
all of a step, so each shard is a view of the whole tensor, and takes no memory of its own.
"""

from collections.abc import Mapping

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from shardwright.core.errors import InputError
from shardwright.torch.runtime.ranks import Ranks
from shardwright.torch.state import Slot


def local_part(tensor: torch.Tensor) -> torch.Tensor:
    part = tensor.detach()
    return part.to_local() if isinstance(part, DTensor) else part


def rows_of(shape: torch.Size, replica: int, replicas: int) -> tuple[slice, ...]:
    """As `torch.chunk` cuts: the last parts may be short or empty. Every replica has all of a scalar."""
    each = -(-shape[0] // replicas) if shape else 0
    return (slice(min(replica * each, shape[0]), min((replica + 1) * each, shape[0])),) if shape else ()


def sharded(part: torch.Tensor, shape: torch.Size, mesh: DeviceMesh) -> DTensor:
    strides = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(part, mesh, [Shard(0) if shape else Replicate()], shape=shape, stride=strides)


class Shards:
    def __init__(self, slots: Mapping[str, Slot], ranks: Ranks, device: torch.device) -> None:
        self.slots, self.ranks = slots, ranks
        group = ranks.group(ranks.twins)  # its name keeps DTensor's caches from answering with an earlier split's mesh
        self.mesh = DeviceMesh.from_group(group, device.type, mesh_dim_names=(f"replicas-{group.group_name}",))
        self.wholes: dict[str, nn.Parameter] = {}
        self.storages: dict[str, torch.UntypedStorage] = {}
        for name, slot in slots.items():
            before = slot.get()
            self.wholes[name] = whole = nn.Parameter(before.detach().contiguous(), before.requires_grad)
            slot.set(shard := nn.Parameter(self._shard(whole), whole.requires_grad))
            self.storages[name] = shard.untyped_storage()
            shard.ranks = ranks  # type: ignore[attr-defined]  # its group must outlast the split

    def gather(self) -> None:
        """Brings in what the other replicas' optimizers have done, and the flags that the user has set."""
        ranks = self.ranks
        for name, whole in self.wholes.items():
            shard = self.slots[name].get()
            whole.requires_grad_(shard.requires_grad)
            if shard.untyped_storage() is not self.storages[name]:  # a DTensor ignores an assignment to .data
                raise InputError(f"{name} is sharded, and has been given new memory. Change it in place.")
            if not whole.ndim:
                continue
            parts = [whole.detach()[rows_of(whole.shape, replica, ranks.replicas)] for replica in range(ranks.replicas)]
            if len(whole) % ranks.replicas == 0 and whole.device == ranks.wire:
                dist.all_gather(parts, parts[ranks.replica].clone(), ranks.group(ranks.twins))
            else:
                for owner, part in zip(ranks.twins, parts, strict=True):
                    ranks.copy(part, owner, ranks.twins)

    def take_gradient(self, name: str) -> None:
        """Makes what the user's gradient holds the start of the whole one's sum over the replicas."""
        shard, whole = self.slots[name].get(), self.wholes[name]
        if shard.grad is not None and (whole.ndim or self.ranks.replica == 0):
            whole.grad = torch.zeros_like(whole)
            local_part(self._shard(whole.grad)).copy_(local_part(shard.grad))
        shard.grad = None

    def give_gradient(self, name: str) -> None:
        whole = self.wholes[name]
        assert whole.grad is not None
        self.slots[name].get().grad, whole.grad = self._shard(whole.grad), None

    def _shard(self, whole: torch.Tensor) -> DTensor:
        return sharded(
            whole.detach()[rows_of(whole.shape, self.ranks.replica, self.ranks.replicas)], whole.shape, self.mesh
        )
