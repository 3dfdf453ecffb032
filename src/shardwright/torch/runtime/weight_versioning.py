"""Weight stashing and weight prediction: which weights each batch of an asynchronous pipeline computes with."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW, Optimizer

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.pipeline.weight_versioning import WeightPrediction, WeightStashing, WeightVersioning
from shardwright.torch.internals import has_gradient_hooks
from shardwright.torch.kernels.fp32_accumulation import keep_gradient_in, summing_dtype
from shardwright.torch.kernels.weight_gradients import Context


def require_no_hooks(parameters: Mapping[str, torch.Tensor]) -> None:
    if hooked := [name for name, each in parameters.items() if has_gradient_hooks(each)]:
        raise InputError(f"{abridge(hooked)}: a stream would not run its gradient hook. Use the optimizer's step hook.")


class Version:
    """Stand-ins for the parameters, which at first share their memory. With stashing they keep it to the end."""

    def __init__(self, parameters: Mapping[str, torch.Tensor]) -> None:
        self.parameters = parameters
        self.own = {name: nn.Parameter(each.data, each.requires_grad) for name, each in parameters.items()}
        for own in self.own.values():
            keep_gradient_in(own, summing_dtype(own))

    def add_gradients(self) -> None:
        """Adds the batch's gradients to the parameters', and lets go of the old weights."""
        for name, own in self.own.items():
            parameter, own.data = self.parameters[name], own.new_empty(0)
            if own.grad is not None:
                parameter.grad, own.grad = own.grad if parameter.grad is None else parameter.grad + own.grad, None


class Stashing:
    """Each batch keeps the weights that it started with."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], optimizer: Optimizer) -> None:
        self.parameters, self.optimizer = parameters, optimizer

    def context_for(self, context: Context, version: Version, updates_ahead: Callable[[], int]) -> Context:
        """For the passes of the batch with that version."""
        return context

    def before_update(self, in_flight: bool) -> None:
        """Moves the parameters that are about to be updated, and leaves their old memory to the batches in flight."""
        for parameter in self.parameters.values():
            if in_flight and parameter.grad is not None:
                parameter.data = parameter.data.clone()


class Prediction(Stashing):
    """In place of a stash, each block runs with weights carried on as far as its batch's update is away."""

    def __init__(self, parameters: Mapping[str, torch.Tensor], optimizer: Optimizer) -> None:
        super().__init__(parameters, optimizer)
        plain_sgd = type(optimizer) is SGD and not all(group["momentum"] for group in optimizer.param_groups)
        if type(optimizer) not in (SGD, Adam, AdamW) or plain_sgd:
            raise InputError(
                f"Weights can be predicted for Adam, AdamW and SGD with momentum, and not for this "
                f"{type(optimizer).__name__}. Plan with schedule='async', which stashes them."
            )
        self.lent: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.before_update(in_flight=False)

    def context_for(self, context: Context, version: Version, updates_ahead: Callable[[], int]) -> Context:
        pairs = {id(own): (own, self.parameters[name]) for name, own in version.own.items()}

        def predict(sources: Sequence[Any]) -> None:
            context.casts.clear()
            self._lend([pairs[id(each)] for each in sources if id(each) in pairs], updates_ahead())

        return context._replace(before_segment=predict)

    def before_update(self, in_flight: bool) -> None:
        """Takes the predicted weights back, and notes the optimizer's groups, to which the user may have added."""
        self._lend((), 0)
        groups = enumerate(self.optimizer.param_groups)
        self.group_numbers = {id(each): number for number, group in groups for each in group["params"]}

    @torch.no_grad()
    def _lend(self, pairs: Sequence[tuple[torch.Tensor, torch.Tensor]], updates: int) -> None:
        """Each pair is a stand-in and its parameter. Only one block's predicted weights exist at a time."""
        for own, parameter in self.lent:
            own.data = parameter.data
        self.lent = [pair for pair in pairs if updates and self.optimizer.state.get(pair[1])]
        for own, parameter in self.lent:
            group = self.optimizer.param_groups[self.group_numbers[id(parameter)]]
            direction = _direction(parameter, self.optimizer.state[parameter], group)
            own.data = torch.add(parameter, direction, alpha=-updates * float(group["lr"]))


POLICIES: dict[type[WeightVersioning], type[Stashing]] = {WeightStashing: Stashing, WeightPrediction: Prediction}


def _direction(parameter: torch.Tensor, state: Mapping[str, Any], group: Mapping[str, Any]) -> torch.Tensor:
    """The last update, over its learning rate."""
    if "momentum_buffer" in state:
        return state["momentum_buffer"]
    first, second = (1 - float(beta) ** float(state["step"]) for beta in group["betas"])
    scale = (state.get("max_exp_avg_sq", state["exp_avg_sq"]) / second).sqrt_().add_(group["eps"]).mul_(first)
    direction = torch.div(state["exp_avg"], scale, out=scale)
    return direction.add_(parameter, alpha=group["weight_decay"]) if group["decoupled_weight_decay"] else direction
