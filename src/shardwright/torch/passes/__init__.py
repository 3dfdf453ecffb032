"""The passes. Each is a function from a program and a context to a program that gives the same gradients.

The context has the rank's groups, the parameters' shards, and whether to unpad. The loss, the counts that it divides by
and the outputs are edges of the graph's output node, and a parameter's placement is a mark on its node. `with_graph`
derives the `Graph` from those, so a pass only edits the fx graph.

Several passes work on packed tensors, which keep their dimensions: `[rows, heads, positions, width]` becomes `[1,
heads, tokens, width]`, and scores become `[1, heads, 1, pairs]`. Most ops therefore stay as they are. An op is packed
only if all its users need only some tokens. One that picks tokens or multiplies by a mask stays whole, and gets zeros
for the tokens that it does not read.

Each sequence, such as an encoder's, has two sets of tokens: those that the loss reads, and those that any attention
needs. The second includes all that its own tokens see, so it serves every layer. Every rank finds both sets before the
step, so the ranks know the shapes of their transfers, and a new length needs no capture.

Only the step knows how many rows lie between the two all-to-alls of expert parallelism, so no cut falls there.
"""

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
