"""A parameter under FSDP. Between its uses, a rank has only its shard of the values and of the gradient.

The working tensor lasts, and only its storage comes and goes, as in FSDP2. So whatever autograd has saved of it in the
forward pass has its values again once it is gathered for the backward pass.
"""

from functools import cache

import torch
from torch import Tensor, nn

from shardwright.core.placement import REPLICATE, Shard
from shardwright.torch.runtime.dtensor_parameters import DTensorParameter


class FullyShardedParameter(DTensorParameter):
    """`slot` holds this rank's shard of its tensor-parallel part at first."""

    dp: Shard

    def _hold(self, part: Tensor) -> Tensor:
        shape = (*part.shape[: self.dp.dim], *self.dp.segments, *part.shape[self.dp.dim + 1 :])

        @cache
        def working_in(dtype: torch.dtype) -> nn.Parameter:
            working = nn.Parameter(part.new_empty(shape, dtype=dtype), requires_grad=False)
            working.untyped_storage().resize_(0)
            return working

        self._working_in, self.working = working_in, working_in(part.dtype)
        self._values = part  # in the layout that the stages compute with
        self._sum: Tensor | None = None  # this rank's shard of the step's gradient so far
        return self._moved(part, self.tp, self.user_tp)

    def compute_in(self, dtype: torch.dtype) -> None:
        """Before a step."""
        self.working = self._working_in(dtype)

    def begin_step(self, name: str, takes_gradient: bool, brings_gradient: bool) -> None:
        self._sum = self._take_from_user(name, takes_gradient, brings_gradient)
        if self.user_tp != self.tp:
            self._values.copy_(self._moved(self.own, self.user_tp, self.tp))

    def to_gather(self) -> Tensor:
        self.working.untyped_storage().resize_(self.working.nbytes)
        whole = self.working.data  # autograd must not take this for a change to what it has saved
        self.own_shard(whole).copy_(self._values)
        return whole

    def update_working(self) -> None:
        """It is gathered in the stages' own layout."""

    def free(self) -> Tensor:
        self.working.untyped_storage().resize_(0)
        return self.working

    def after_reduce_scatter(self) -> None:
        assert self.working.grad is not None
        part, self.working.grad = self.own_shard(self.working.grad), None
        if self._sum is None:
            self._sum = part.clone(memory_format=torch.contiguous_format)
        else:  # an earlier call's may be in 16 bits
            self._sum = self._sum.to(part.dtype).add_(part)

    def own_gradient(self) -> Tensor | None:
        return self._sum

    def give_gradient(self) -> None:
        gradient, self._sum = self._sum, None
        if gradient is not None:
            self._give_to_user(gradient.to(self.own.dtype))

    def full(self) -> Tensor:
        """The ranks that share the parameter along `dp` must ask too."""
        group = self.ranks.along(self.state_mesh, "dp_shard")
        return self._moved(
            group.redistribute(self.own, self.dp, REPLICATE, self.dp.segments[0]), self.user_tp, REPLICATE
        )
