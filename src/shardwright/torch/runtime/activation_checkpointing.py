"""Runs a segment without keeping its activations, and runs it again when the backward pass gets there."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from shardwright.torch.kernels.weight_gradients import Context

Run = Callable[[Context, Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


def recomputed(context: Context, run: Run, state: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """`run(context, state, inputs)` may change `state`. The replay gets the same random numbers, and the old state."""
    return _Recomputed.apply((context, run, len(state)), context.anchor, *state, *inputs)


def _run_on_leaves(context: Context, run: Run, states: int, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Any:
    leaves = [tensor.detach().requires_grad_(wants) for tensor, wants in zip(tensors, wanted, strict=True)]
    with torch.enable_grad():
        return leaves, run(context, leaves[:states], leaves[states:])


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rest: Any, anchor: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        context, run, states = ctx.rest = rest
        ctx.draws = [generator.get_state() for generator in context.generators]
        ctx.save_for_backward(*(tensor.clone() for tensor in tensors[:states]), *tensors[states:])
        # Gradients stay enabled, as in the replay. Without them torch may choose kernels that draw other masks.
        with torch.autograd.graph.saved_tensors_hooks(lambda tensor: None, lambda nothing: nothing):
            _, results = _run_on_leaves(
                context._replace(loss_weight=None), run, states, tensors, ctx.needs_input_grad[2:]
            )
        outputs = tuple(result.detach() for result in results)
        ctx.mark_non_differentiable(
            *(out for out, result in zip(outputs, results, strict=True) if not result.requires_grad)
        )
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        context, run, states = ctx.rest
        for generator, draws in zip(context.generators, ctx.draws, strict=True):
            generator.set_state(draws)
        with context.autocast():
            replaying = context._replace(replaying=True)
            leaves, results = _run_on_leaves(replaying, run, states, ctx.saved_tensors, ctx.needs_input_grad[2:])
        roots = [
            (torch.autograd.graph.get_gradient_edge(result), gradient)
            for result, gradient in zip(results, gradients, strict=True)
            if gradient is not None
        ]
        del results
        if roots:
            torch.autograd.backward([edge for edge, _ in roots], [gradient for _, gradient in roots])
        return None, None, *(leaf.grad for leaf in leaves)
