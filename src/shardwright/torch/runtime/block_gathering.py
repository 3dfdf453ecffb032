"""Takes a pass through its stage's blocks under FSDP: each is gathered, run, freed and reduced."""

from collections import deque
from collections.abc import Iterator, Sequence

from shardwright.core.schedule import Collective, Phase
from shardwright.core.state_sharding import ShardedBlock
from shardwright.pipeline.block_collectives import block_order
from shardwright.torch.collectives import Finish
from shardwright.torch.kernels.weight_gradients import Context, forget_casts
from shardwright.torch.runtime.parameter_collectives import ParameterCollectives


def gathered_blocks(
    blocks: Sequence[ShardedBlock],
    phase: Phase,
    is_last: bool,
    within: Sequence[Collective],
    collectives: ParameterCollectives,
    context: Context,
) -> Iterator[int]:
    """Yields each block's number while its weights are there. `within` has the pass's collectives, in order.

    Only one reduce-scatter is under way at a time, so at most two blocks have whole gradients that are not kept.
    """
    waiting, weights = deque(within), collectives.weights
    gathers: dict[int | None, Finish] = {}
    reductions: dict[str, Finish] = {}  # the latest of each kind

    def finish_reduction(kind: str) -> None:
        if kind in reductions:
            reductions.pop(kind)()

    def start_due(blocks_run: int) -> None:
        finish_reduction("reduce-scatter")  # before a gather takes more memory
        weights.trim_heap()
        while waiting and waiting[0].starts_after <= blocks_run:
            collective = waiting.popleft()
            if collective.kind == "all-gather":
                gathers[collective.block] = collectives.start(collective)
            else:
                finish_reduction(collective.kind)
                reductions[collective.kind] = collectives.start(collective)

    for position, number in enumerate(block_order(len(blocks), phase)):
        start_due(position)
        if number in gathers:
            gathers.pop(number)()
        yield number
        if is_last or not blocks[number].keeps_weights:
            forget_casts(context, weights.free_block(blocks[number]))
    start_due(len(blocks))
    start_due(len(blocks) + 1)  # the last block's all-reduce takes the result of its reduce-scatter
    finish_reduction("all-reduce")
