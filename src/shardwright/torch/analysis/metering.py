"""What an op costs, from running it once, forward and backward, on fake tensors."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
from torch import fx
from torch.utils.flop_counter import FlopCounterMode

from shardwright.core.cluster import Arithmetic
from shardwright.core.graph import Work
from shardwright.cost.processors import ENTRY_FLOPS
from shardwright.torch.internals import FakeTensorMode, KernelObserver, quietly, tree_leaves
from shardwright.torch.ops import Trait, has
from shardwright.torch.ops.cost_types import Cost, Operand, allocation_bytes, arithmetic, idle_flops
from shardwright.torch.program import facts


class Meter:
    """Counts the kernels of one pass."""

    def __init__(self, platform: str) -> None:
        self.platform, self.kernels, self.moved_bytes, self.idle_flops = platform, 0, 0, 0
        self.allocations: list[int] = []
        self.dtype: Arithmetic = "fp32"

    def observe(self, op: Any, args: tuple, kwargs: dict, result: Any) -> None:
        name = op.__name__.split(".")[0]
        read, written = ([t for t in tree_leaves(tree) if torch.is_tensor(t)] for tree in ((args, kwargs), result))
        if op.is_view or has(name, Trait.NO_TRAFFIC) or not written:
            return
        self.kernels += 1
        if name in ("mm", "addmm", "bmm", "baddbmm"):
            *batch, rows, columns = written[0].shape
            self.idle_flops += idle_flops(self.platform, rows, read[-1].shape[-2], columns, prod(batch))
        elif self.platform == "cpu":
            kernel = "tanh" if kwargs.get("approximate") == "tanh" else name
            self.idle_flops += ENTRY_FLOPS.get(kernel, 0) * written[0].numel()
        self.dtype = arithmetic(written[0].dtype) if self.dtype == "fp32" else self.dtype
        touched = 2 * written if has(name, Trait.LOOKUP) else read + written
        self.moved_bytes += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in touched)
        new = [tensor.nbytes for tensor in written if not any(tensor is other for other in read)]
        self.moved_bytes += sum(allocation_bytes(self.platform, size_bytes) for size_bytes in new)
        self.allocations += new

    def work(self, flops: int) -> Work:
        return Work(flops, self.moved_bytes, max(self.kernels, 1), self.dtype, idle_flops=self.idle_flops)


def metered_cost(node: fx.Node, target: Any, operands: Sequence[Any], differentiable: bool, platform: str) -> Cost:
    known = facts(node)
    forward, backward, weight, saved = Meter(platform), Meter(platform), Meter(platform), []

    def note_saved(tensor: torch.Tensor) -> torch.Tensor:
        saved.append(tensor)
        return tensor

    def on_cpu(value: Any) -> Any:
        return torch.device("cpu") if isinstance(value, torch.device) else value

    with quietly(), FakeTensorMode(), torch.enable_grad():
        leaves = [
            torch.empty_strided(o.shape, o.strides, dtype=o.dtype, requires_grad=o.differentiable and differentiable)
            if isinstance(o, Operand)
            else o
            for o in operands
        ]
        inputs = [leaves[0].clone(), *leaves[1:]] if known.in_place else leaves
        by_node = dict(zip(node.all_input_nodes, inputs, strict=True))
        args, kwargs = fx.node.map_aggregate(fx.map_arg((node.args, node.kwargs), by_node.__getitem__), on_cpu)
        hooks = torch.autograd.graph.saved_tensors_hooks(note_saved, lambda tensor: tensor)
        with FlopCounterMode(display=False) as forward_flops, KernelObserver(forward.observe), hooks:
            results = [t for t in tree_leaves(known.mode.apply(target)(*args, **kwargs)) if torch.is_tensor(t)]
        roots = [result for result in results if result.requires_grad]
        if not roots:
            return Cost(forward.work(forward_flops.get_total_flops()))
        seeds = [torch.empty_like(root) for root in roots]
        wanted = [
            (value, leaf)
            for value, leaf in zip(node.all_input_nodes, leaves, strict=True)
            if getattr(leaf, "requires_grad", False)
        ]
        works = []
        for meter, of_weights in (backward, False), (weight, True):
            part = [leaf for value, leaf in wanted if bool(known.product and facts(value).source) == of_weights]
            if not part:
                works.append(Work())
                continue
            with (
                FlopCounterMode(display=False) as flops,
                KernelObserver(meter.observe),
                torch.autocast("cpu", enabled=False),
            ):
                torch.autograd.grad(roots, part, seeds, retain_graph=True, allow_unused=True)
            works.append(meter.work(flops.get_total_flops()))

    owners = {id(t.untyped_storage()): which for which, t in enumerate(inputs) if torch.is_tensor(t)}
    owners |= {id(results[0].untyped_storage()): -1} if known.spec and not known.view else {}
    storages = {id(tensor.untyped_storage()): tensor.untyped_storage().nbytes() for tensor in saved}
    return Cost(
        forward.work(forward_flops.get_total_flops()),
        works[0],
        saves=tuple(owners[storage] for storage in storages if storage in owners),
        saved_bytes=sum(size for storage, size in storages.items() if storage not in owners),
        scratch_bytes=sum(sorted(backward.allocations + weight.allocations)[-len(wanted) - 1 :]),
        weight=works[1],
    )
