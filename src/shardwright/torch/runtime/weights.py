"""Which rank keeps which parameter."""

from collections.abc import Collection, Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.core.plan import Plan
from shardwright.torch.runtime.ranks import Ranks
from shardwright.torch.runtime.shards import Shards, local_part
from shardwright.torch.state import Slot


class Weights:
    def __init__(self, slots: Mapping[str, Slot], plan: Plan, ranks: Ranks) -> None:
        self.slots, self.ranks, self.sharded = slots, ranks, plan.sharded
        devices: dict[str, set[int]] = {name: set() for name, slot in slots.items() if slot.kind == "parameter"}
        for stage in plan.stages:
            for name in stage.parameters:
                if name not in devices:
                    raise InputError(f"The plan lists the parameter {name}, which the model does not have.")
                devices[name].add(stage.device)
        homeless = [name for name, group in devices.items() if not group]
        if homeless:
            raise InputError(f"No stage of the plan holds {abridge(homeless)}. Plan again.")
        self.holders = {name: ranks.on_devices(group) for name, group in devices.items()}
        self._require_own_memory()
        self.local = [name for name, group in self.holders.items() if ranks.rank in group]
        self.own = [name for name in slots if ranks.rank in self.holders.get(name, ranks.everyone)]  # with the buffers
        self.shards: Shards | None = None

    def whole(self, name: str) -> torch.Tensor:
        """The tensor that the stages compute with."""
        return self.shards.wholes[name] if self.shards and name in self.shards.wholes else self.slots[name].get()

    def refresh(self) -> None:
        """Makes the whole tensors current."""
        if self.shards:
            self.shards.gather()

    def is_first_holder(self, name: str) -> bool:
        """Of one replica's ranks that have the tensor. Every rank has the buffers."""
        return self.ranks.device == self.ranks.device_of(self.holders.get(name, (0,))[0])

    def _require_own_memory(self) -> None:
        first: dict[int, str] = {}
        for name in self.holders:
            tensor = self.slots[name].get()
            address = 0 if isinstance(tensor, DTensor) else tensor.data_ptr()
            if address and first.setdefault(address, name) != name:
                raise InputError(
                    f"{first[address]} and {name} are different parameters in the same memory, which a split would "
                    "part. Tie them by assigning one Parameter to both names, or clone one."
                )

    def find_sources(self) -> dict[str, int]:
        """For each tensor that has values, a rank that has them. After an earlier split, not every rank does."""
        for slot in self.slots.values():
            if isinstance(tensor := slot.get(), DTensor):
                slot.set(nn.Parameter(tensor.full_tensor().detach(), tensor.requires_grad))
        present = self.ranks.share({name for name, slot in self.slots.items() if not slot.get().is_meta})
        preferred = {name: self.holders.get(name, ()) + self.ranks.everyone for name in self.slots}
        found = {name: next((r for r in ranks if name in present[r]), None) for name, ranks in preferred.items()}
        return {name: rank for name, rank in found.items() if rank is not None}

    def distribute(self, sources: Mapping[str, int], alike: Collection[str], device: torch.device) -> None:
        """Moves this rank's parameters and all buffers to `device`, with equal copies, and lets go of the rest.

        The rest go to the meta device. That frees them, and nothing can use or save their stale values by mistake.
        The tensors in `alike` are known to be equal already.
        """
        for group in dict.fromkeys(self.holders.values()):
            if len(group) > 1:
                self.ranks.group(group)
        for name, slot in self.slots.items():
            tensor, holders = slot.get(), self.holders.get(name, self.ranks.everyone)
            if self.ranks.rank in holders and slot.kind == "parameter":
                if tensor.is_meta:
                    slot.set(nn.Parameter(torch.empty_like(tensor, device=device), tensor.requires_grad))
                else:  # the same object, so that an optimizer or a hook that already has it still works
                    tensor.data = tensor.data.to(device)
                    tensor.grad = None if tensor.grad is None else tensor.grad.to(device)
            elif slot.kind == "buffer" or (slot.kind == "attribute" and tensor.ndim):
                slot.set(tensor.to(device))
            if name not in alike:
                self.ranks.copy(slot.get(), sources.get(name, holders[0]), holders)
            if self.ranks.rank not in holders:
                slot.set(nn.Parameter(torch.empty_like(tensor, device="meta"), tensor.requires_grad))
        if self.sharded:
            self.shards = Shards({name: self.slots[name] for name in self.local}, self.ranks, device)

    def trainable(self) -> list[bool]:
        return [self.slots[name].get().requires_grad for name in self.holders]

    def adopt_freezing(self, flags: torch.Tensor) -> None:
        """`flags` is every rank's `trainable()`. The ranks that hold a parameter say whether it is frozen."""
        for name, column in zip(self.holders, flags.T.tolist(), strict=True):
            self.slots[name].get().requires_grad_(all(column[rank] for rank in self.holders[name]))

    def clip_grad_norm(self, max_norm: float, norm_type: float, device: torch.device) -> torch.Tensor:
        gradients = {name: gradient for name in self.local if (gradient := self.slots[name].get().grad) is not None}
        counted = [
            local_part(gradient)
            for name, gradient in gradients.items()
            if self.is_first_holder(name) and (self.ranks.replica == 0 or (self.sharded and gradient.ndim))
        ]
        own = nn.utils.get_total_norm([part for part in counted if part.numel()], norm_type)
        total = torch.linalg.vector_norm(self.ranks.gather([float(own)]), norm_type)
        if (factor := max_norm / (float(total) + 1e-6)) < 1 or factor != factor:
            for gradient in gradients.values():
                local_part(gradient).mul_(factor)
        dtypes = {self.slots[name].get().dtype for name in self.holders}
        return total.to(device, torch.float64 if torch.float64 in dtypes else torch.float32)
