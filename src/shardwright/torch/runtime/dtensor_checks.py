"""Keeps scripts and optimizers that were written for whole tensors from going wrong on a split's DTensors."""

from functools import cache

import torch
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from shardwright.core.errors import InputError
from shardwright.torch.internals import intercept_dtensor_numbers
from shardwright.torch.runtime.absent_parameters import REPLACED
from shardwright.torch.runtime.rank_coordination import Ranks


@cache
def watch_dtensors() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)
    intercept_dtensor_numbers(_whole_number)


def _check_optimizer(optimizer: Optimizer, *_: object) -> None:
    """A split never sees the user's optimizer. Of Adafactor, DTensor's own error would name only a kernel."""
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    dtensors = [parameter for parameter in parameters if isinstance(getattr(parameter, "ranks", None), Ranks)]
    if any("replaced" in vars(shard) for shard in dtensors):
        raise InputError(REPLACED)
    if dtensors and any(kind.__name__ == "Adafactor" for kind in type(optimizer).__mro__):  # torch's or transformers'
        raise InputError("Adafactor needs whole matrices, and this plan shards them. Plan with optimizer='adafactor'.")


def _whole_number(number: DTensor) -> torch.Tensor:
    """DTensor would give this rank's own term of a norm or a sum. Those of other libraries are left so."""
    ranks = getattr(number.device_mesh, "split_ranks", lambda: None)()
    if ranks is None or all(placement.is_replicate() for placement in number.placements):
        return number.to_local()
    if ranks.mesh.pp == 1:  # the stages of a pipeline have different parameters, and so need not read alike
        ranks.require_same_call("item() on a sum or norm of sharded values")
    return number.full_tensor()
