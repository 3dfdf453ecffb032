"""The passes. Each is a function from a program and a context to a program that gives the same gradients."""

from collections.abc import Callable, Collection

from shardwright.torch.passes.attention import simplify_attention
from shardwright.torch.passes.chunked_loss import chunk_losses
from shardwright.torch.passes.context_parallel import split_positions
from shardwright.torch.passes.expert_parallel import place_experts
from shardwright.torch.passes.grouped_expert_matmul import group_experts
from shardwright.torch.passes.loss_scaling import scale_loss
from shardwright.torch.passes.rewriting import PassContext
from shardwright.torch.passes.sequence_parallel import split_sequence
from shardwright.torch.passes.tensor_parallel import split_layers
from shardwright.torch.passes.unpadding import unpad
from shardwright.torch.program import Program

Pass = Callable[[Program, PassContext], Program]

PASSES: tuple[Pass, ...] = (
    scale_loss,
    chunk_losses,
    split_layers,  # Shards are chosen for the ops that come before this. Later passes see one rank's part of a tensor.
    simplify_attention,
    unpad,
    split_positions,  # These two deal out the packed tokens.
    split_sequence,
    place_experts,
    group_experts,
)


def run_passes(
    program: Program,
    context: PassContext,
    start: Pass | None = None,
    stop: Pass | None = None,
    without: Collection[Pass] = (),
) -> Program:
    """All the passes in order, or those from `start` up to but not including `stop`."""
    for each in PASSES[PASSES.index(start) if start else None : PASSES.index(stop) if stop else None]:
        program = program if each in without else each(program, context)
    return program


def with_passes(capture: Callable[..., Program], context: PassContext) -> Callable[..., Program]:
    """`capture`, followed by all the passes."""
    return lambda *args: run_passes(capture(*args), context)
