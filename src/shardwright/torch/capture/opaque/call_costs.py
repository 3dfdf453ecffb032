"""What an opaque call costs, from the kernels that it calls in a probe run and the tensors that it saves."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import flop_registry

from shardwright.torch.analysis.metering import Meter
from shardwright.torch.capture.opaque.made_up_values import tensors_in
from shardwright.torch.program import ProbedCost

_CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"  # for which torch has no formula


class PassMeter(Meter):
    def __init__(self, weights: Collection[torch.UntypedStorage]) -> None:
        super().__init__("cpu")
        self.weights, self.flops, self.weight_bytes = weights, 0, 0

    def observe(self, op: Any, args: tuple, kwargs: dict, result: Any) -> None:
        if not hasattr(op, "is_view") or any(each.layout != torch.strided for each in tensors_in((args, result))):
            return
        before_bytes = self.moved_bytes
        super().observe(op, args, kwargs, result)
        weights = (each for each in tensors_in(args) if each.untyped_storage() in self.weights)
        self.weight_bytes += min(sum(each.nbytes for each in weights), self.moved_bytes - before_bytes)
        if formula := flop_registry.get(op.overloadpacket):
            self.flops += formula(*args, **kwargs, out_val=result)
        elif op.__name__.startswith(_CPU_ATTENTION):
            is_backward = "backward" in op.__name__
            query, key = args[is_backward : is_backward + 2]
            self.flops += (10 if is_backward else 4) * query.numel() * key.shape[-2]


def probed_cost(
    forward: PassMeter, backward: PassMeter, given: Sequence[Tensor], saved: Sequence[Tensor], weights: Sequence[Tensor]
) -> ProbedCost:
    """`given` has the call's tensor arguments."""
    storages = {tensor.untyped_storage() for tensor in saved if tensor.layout == torch.strided}
    saves = tuple(at for at, tensor in enumerate(given) if tensor.untyped_storage() in storages)
    storages.difference_update(forward.weights, (tensor.untyped_storage() for tensor in given))
    of_weights = {weight.nbytes for weight in weights}  # their gradients are counted with the model state
    temporaries = sorted(size for size in backward.allocations if size not in of_weights)
    return ProbedCost(
        forward.work(forward.flops),
        backward.work(backward.flops),
        (forward.weight_bytes, backward.weight_bytes),
        saves,
        sum(storage.nbytes() for storage in storages),
        sum(temporaries[-3:]),  # a gradient comes in, one goes out, and one may wait for a sum
        tuple(tensor.numel() for tensor in given),
    )
