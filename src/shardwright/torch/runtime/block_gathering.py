"""Takes a pass through its stage's blocks under FSDP: each is gathered, run, freed and reduced."""

from collections import deque
from collections.abc import Iterator, Sequence

import torch

from shardwright.core.schedule import Collective, Compute
from shardwright.pipeline.block_collectives import WeightUse, block_order
from shardwright.torch.collectives import Finish
from shardwright.torch.kernels.weight_gradients import Context, forget_casts
from shardwright.torch.runtime.host_memory import heap_trimmer
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.runtime.parameter_collectives import ParameterCollectives


class BlockGatherer:
    """For one step, whose passes on all the replicas together need the weights as `use` says."""

    def __init__(self, weights: Weights, use: WeightUse) -> None:
        self.stages, self.use = weights.plan.stages, use
        self.by_block = {name: each for name, each in weights.fully_sharded.items() if name not in use.outside_block}
        self.trim_heap = heap_trimmer(weights.plan.pipeline.device(weights.ranks.pp_rank))
        narrow = use.forward - use.own_dtype
        for name, parameter in weights.fully_sharded.items():
            parameter.compute_in(torch.bfloat16 if name in narrow else parameter.own.dtype)

    def blocks(
        self,
        action: Compute,
        is_last: bool,
        within: Sequence[Collective],
        collectives: ParameterCollectives,
        context: Context,
    ) -> Iterator[int]:
        """Yields each block's number while its weights are there. `within` has the pass's collectives, in order.

        Only one reduce-scatter is under way at a time, so at most two blocks have whole gradients that are not kept.
        """
        blocks, waiting = self.stages[action.stage].blocks, deque(within)
        gathers: dict[int | None, Finish] = {}
        reductions: dict[str, Finish] = {}  # the latest of each kind

        def finish_reduction(kind: str) -> None:
            if kind in reductions:
                reductions.pop(kind)()

        def finish_gather(block: int) -> None:
            if block in gathers:
                gathers.pop(block)()

        def start_due(blocks_run: int) -> None:
            finish_reduction("reduce-scatter")  # before a gather takes more memory
            self.trim_heap()
            while waiting and waiting[0].starts_after <= blocks_run:
                collective = waiting.popleft()
                if collective.kind == "all-gather":
                    gathers[collective.block] = collectives.start(collective)
                else:
                    finish_reduction(collective.kind)
                    reductions[collective.kind] = collectives.start(collective)

        for position, number in enumerate(block_order(len(blocks), action.phase)):
            finish_gather(number)
            start_due(position)
            finish_gather(number)  # the first block's has only just started
            yield number
            if is_last or not blocks[number].keeps_weights:
                names = filter(self.by_block.__contains__, blocks[number].parameters)
                forget_casts(context, [self.by_block[name].free() for name in names])
        start_due(len(blocks))
        start_due(len(blocks) + 1)  # the last block's all-reduce takes the result of its reduce-scatter
        finish_reduction("all-reduce")
