"""Which rank keeps which parameter, and what it takes to keep the copies of a tied one equal."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
import torch.distributed as dist
from torch import nn

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.core.plan import Plan
from shardwright.torch.runtime.ranks import Ranks
from shardwright.torch.state import Slot


class Weights:
    def __init__(self, slots: Mapping[str, Slot], plan: Plan, ranks: Ranks) -> None:
        self.slots, self.ranks = slots, ranks
        holders: dict[str, set[int]] = {name: set() for name, slot in slots.items() if slot.kind == "parameter"}
        for stage in plan.stages:
            for name in stage.parameters:
                if name not in holders:
                    raise InputError(f"The plan lists the parameter {name}, which the model does not have.")
                holders[name].add(stage.device)
        homeless = [name for name, group in holders.items() if not group]
        if homeless:
            raise InputError(f"No stage of the plan holds {abridge(homeless)}. Plan again.")
        self.holders = {name: tuple(sorted(group)) for name, group in holders.items()}
        self._require_own_memory()
        self.local = [name for name, group in self.holders.items() if ranks.rank in group]
        self.tied = [name for name in self.local if len(self.holders[name]) > 1]

    def _require_own_memory(self) -> None:
        first: dict[int, str] = {}
        for name in self.holders:
            address = self.slots[name].get().data_ptr()
            if address and first.setdefault(address, name) != name:
                raise InputError(
                    f"{first[address]} and {name} are different parameters in the same memory, which a split would "
                    "part. Tie them by assigning one Parameter to both names, or clone one."
                )

    def find_sources(self) -> dict[str, int]:
        """For each tensor, a rank that has its values. After an earlier split, not every rank does."""
        with self.ranks.connected():
            present = self.ranks.share({name for name, slot in self.slots.items() if not slot.get().is_meta})
        missing = [name for name in self.slots if not any(name in names for names in present)]
        if missing:
            raise InputError(
                f"{abridge(missing)}: on the meta device, so there are no values to train. Load the weights."
            )
        everyone = self.ranks.everyone
        return {
            name: next(r for r in self.holders.get(name, ()) + everyone if name in present[r]) for name in self.slots
        }

    def distribute(self, sources: Mapping[str, int], device: torch.device) -> None:
        """Moves this rank's parameters and all buffers to `device`, with equal copies, and lets go of the rest.

        The rest go to the meta device. That frees them, and nothing can use or save their stale values by mistake.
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
            self.ranks.copy(slot.get(), sources[name], holders)
            if self.ranks.rank not in holders:
                slot.set(nn.Parameter(torch.empty_like(tensor, device="meta"), tensor.requires_grad))

    def trainable(self) -> list[bool]:
        return [self.slots[name].get().requires_grad for name in self.holders]

    def adopt_freezing(self, flags: torch.Tensor) -> None:
        """`flags` is every rank's `trainable()`. The ranks that hold a parameter say whether it is frozen."""
        for name, column in zip(self.holders, flags.T.tolist(), strict=True):
            self.slots[name].get().requires_grad_(all(column[rank] for rank in self.holders[name]))

    @contextmanager
    def summing_ties(self, trained: Collection[str], timed: AbstractContextManager[None]) -> Iterator[None]:
        """Sums over the ranks what the block adds to tied gradients. What was there before is already a sum."""
        tied = {name: self.slots[name].get() for name in self.tied if name in trained}
        earlier = {name: parameter.grad for name, parameter in tied.items()}
        for parameter in tied.values():
            parameter.grad = None
        yield
        with timed if tied else nullcontext():
            for name, parameter in tied.items():
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.to_dense()
                total = own.to(self.ranks.wire).contiguous()
                dist.all_reduce(total, group=self.ranks.group(self.holders[name]))
                if total is not own:
                    own.copy_(total)
                before = earlier.pop(name)
                parameter.grad = own if before is None else before.add_(own)

    def clip_grad_norm(self, max_norm: float, norm_type: float, device: torch.device) -> torch.Tensor:
        parameters = {name: self.slots[name].get() for name in self.local}
        counted = [
            p.grad for name, p in parameters.items() if p.grad is not None and self.holders[name][0] == self.ranks.rank
        ]
        own = nn.utils.get_total_norm(counted, norm_type)
        total = torch.linalg.vector_norm(self.ranks.gather([float(own)]), norm_type)
        nn.utils.clip_grads_with_norm_(parameters.values(), max_norm, total)
        dtypes = {self.slots[name].get().dtype for name in self.holders}
        return total.to(device, torch.float64 if torch.float64 in dtypes else torch.float32)
