"""The norm of a split model's gradients, for `Split.clip_grad_norm_` and for torch's own functions.

Under a pipeline, torch's functions would see one stage's gradients. A script cannot know whether the planner will
choose a pipeline, so they are made to ask the other ranks. Any call that is not about a pipeline goes on to torch.
So do a single bare tensor and `clip_grad_value_`, which need no other rank.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.torch.internals import intercept_gradient_norms
from shardwright.torch.runtime.broadcasts import gather_numbers
from shardwright.torch.runtime.dtensor_shards import local_part
from shardwright.torch.runtime.local_weights import Weights

_CLIPPERS: WeakKeyDictionary["Clipper", None] = WeakKeyDictionary()  # the split that trained most recently comes last
_LEFT_TO_TORCH = ContextVar("left_to_torch", default=False)


class Clipper:
    def __init__(self, weights: Weights, device: torch.device) -> None:
        self.weights, self.ranks, self.device = weights, weights.ranks, device
        self.stands_in = weights.plan.pp * weights.plan.ep > 1  # torch sees one stage, or cannot join two meshes
        if self.stands_in:
            _intercept_torch()
        self.make_current()

    def make_current(self) -> None:
        """Torch's functions ask this split first: an earlier one may have the same model."""
        _CLIPPERS.pop(self, None)
        _CLIPPERS[self] = None

    def parameters(self) -> list[Tensor]:
        """All of the model's, also those that this rank does not hold."""
        return [self.weights.slots[name].get() for name in self.weights.holders]

    def gradients(self) -> dict[str, Tensor]:
        slots = self.weights.slots
        return {name: gradient for name in self.weights.local if (gradient := slots[name].get().grad) is not None}

    def norm(self, norm_type: float) -> Tensor:
        """The whole model's, bit for bit the same on every rank. All ranks must ask."""
        weights, ranks = self.weights, self.ranks
        counted = [
            local_part(gradient)
            for name, gradient in self.gradients().items()
            if weights.is_first_replica(name) and (ranks.tp_rank == 0 or name in weights.shards)
        ]
        parts = [part for part in counted if part.numel()]
        neutral = torch.full((), math.inf if norm_type < 0 else 0.0, device=self.device)
        with _leaving_to_torch():
            own = nn.utils.get_total_norm(parts, norm_type) if parts else neutral
        total = torch.linalg.vector_norm(gather_numbers(ranks, own), norm_type)
        has_doubles = any(parameter.dtype == torch.float64 for parameter in self.parameters())
        return total.to(self.device, torch.float64 if has_doubles else torch.float32)

    def clip(self, max_norm: float, norm: Tensor) -> None:
        factor = (max_norm / (norm + 1e-6)).clamp(max=1.0)
        if factor.is_cuda or factor != 1:  # to look at it would make the host wait for a GPU
            for gradient in self.gradients().values():
                local_part(gradient).mul_(factor)

    def agreed_norm(self, call: str, norm_type: float, given: Collection[Tensor] | None = None) -> Tensor:
        """The norm, for a public call. If that was `given` gradients, they must be all that this rank has."""
        with self.ranks.meeting(call):
            if norm_type == 0:
                raise InputError("norm_type=0 counts tensors, which a split cuts up. Use another norm.")
            if given is not None:
                self._require_all(given)
        with self.ranks.connected():
            return self.norm(norm_type)

    def _require_all(self, given: Collection[Tensor]) -> None:
        own = {_identity(gradient): name for name, gradient in self.gradients().items() if gradient.numel()}
        passed = {_identity(gradient) for gradient in given if gradient.numel()}
        if passed != own.keys():
            missing = [name for identity, name in own.items() if identity not in passed]
            fault = f"leaves out {abridge(missing)}" if missing else "has other tensors too"
            fault = "has other tensors, such as copies of them" if passed.isdisjoint(own) and passed else fault
            raise InputError(
                f"The stages of a pipeline can take the norm only of all the model's gradients, and this call {fault}. "
                "Use split.clip_grad_norm_(max_norm), or plan with pp=1 and ep=1."
            )


@cache
def _intercept_torch() -> None:
    intercept_gradient_norms(_clip_grad_norm, _get_total_norm)


def _clip_grad_norm(
    torchs: Callable[..., Tensor],
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    if _CLIPPERS and not isinstance(parameters, Tensor):
        parameters = list(parameters)
        if clipper := _pipeline_of(parameters, Clipper.parameters):
            gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
            norm = _whole_norm(clipper, gradients, norm_type, error_if_nonfinite)
            clipper.clip(float(max_norm), norm)
            return norm
    with _leaving_to_torch():
        return torchs(parameters, max_norm, norm_type, error_if_nonfinite, foreach)


def _get_total_norm(
    torchs: Callable[..., Tensor],
    tensors: Tensor | Iterable[Tensor],
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    if _CLIPPERS and not (_LEFT_TO_TORCH.get() or isinstance(tensors, Tensor)):
        tensors = list(tensors)
        if clipper := _pipeline_of(tensors, lambda each: each.gradients().values()) or _pipeline_shaped_like(tensors):
            return _whole_norm(clipper, tensors, norm_type, error_if_nonfinite)
    return torchs(tensors, norm_type, error_if_nonfinite, foreach)


def _whole_norm(clipper: Clipper, gradients: list[Tensor], norm_type: float, error_if_nonfinite: bool) -> Tensor:
    call = "torch's clip_grad_norm_ or get_total_norm (which under a pipeline work as split.clip_grad_norm_ does)"
    norm = clipper.agreed_norm(call, float(norm_type), gradients)
    if error_if_nonfinite:
        nn.utils.get_total_norm(norm, error_if_nonfinite=True)  # for torch's own error
    return norm


def _pipeline_of(tensors: list[Tensor], members: Callable[[Clipper], Iterable[Tensor]]) -> Clipper | None:
    """The pipeline whose ranks must take this norm together, if there is one.

    A rank with nothing to train passes no tensors, or an empty one. That can only be meant for the current split.
    """
    clippers, given = list(_CLIPPERS)[::-1], {_identity(tensor) for tensor in tensors if tensor.numel()}
    if not given:
        return next((each for each in clippers[:1] if each.stands_in and not each.gradients()), None)
    owner = next((each for each in clippers if not given.isdisjoint(map(_identity, members(each)))), None)
    if owner is None or not owner.stands_in:
        return None
    if len(tensors) > 1:
        return owner
    # A tensor's own norm needs no other rank, unless the tensor is all that the stage, or the model, trains.
    slots = owner.weights.slots
    trained_here = [slots[name].get() for name in owner.gradients()]
    trainable = [parameter for parameter in owner.parameters() if parameter.requires_grad]
    wholes = trained_here, trainable, owner.gradients().values()
    return owner if any(given == set(map(_identity, whole)) for whole in wholes) else None


def _pipeline_shaped_like(tensors: list[Tensor]) -> Clipper | None:
    """Copies of a stage's gradients would give that stage's norm, so they are refused too."""
    current, shapes = list(_CLIPPERS)[-1], [tensor.shape for tensor in tensors]
    alike = len(shapes) > 1 and shapes == [gradient.shape for gradient in current.gradients().values()]
    is_part = len(shapes) < sum(parameter.requires_grad for parameter in current.parameters())
    return current if current.stands_in and alike and is_part else None


def _identity(tensor: Tensor) -> Any:
    """A gradient is known by its memory, so that `grad.detach()` and `grad.data` count as it."""
    if isinstance(tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
        return id(tensor)
    if type(part := local_part(tensor)) is not Tensor:  # a subclass need not have memory
        return id(tensor)
    return part.device, part.untyped_storage().data_ptr(), part.storage_offset(), tensor.numel()


@contextmanager
def _leaving_to_torch() -> Iterator[None]:
    token = _LEFT_TO_TORCH.set(True)
    try:
        yield
    finally:
        _LEFT_TO_TORCH.reset(token)
