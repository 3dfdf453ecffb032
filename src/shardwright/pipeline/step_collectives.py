"""All the collectives on parameters in one step: the buckets around its passes, and FSDP's blocks within them."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from shardwright.core.placement import REPLICATE
from shardwright.core.schedule import Action, Compute
from shardwright.core.state_sharding import ShardedBlock
from shardwright.pipeline.block_collectives import BlockCollectives, WeightUse
from shardwright.pipeline.collective_buckets import Buckets, ParameterLayout

StageParameters = tuple[int, Sequence[str], Sequence[ShardedBlock]]  # its device, its parameters and their blocks


def outside_blocks(stages: Sequence[StageParameters]) -> frozenset[str]:
    """The parameters that are not in just one block on each device that holds them."""
    listed = Counter((device, name) for device, _, blocks in stages for block in blocks for name in block.parameters)
    return frozenset(name for device, names, _ in stages for name in names if listed[device, name] != 1)


class StepCollectives:
    def __init__(
        self,
        layouts: Mapping[str, ParameterLayout],
        trained: Collection[str],
        stages: Sequence[StageParameters],
        overlap: bool,
        use: WeightUse | None,
    ) -> None:
        """`use` is that of a step under FSDP, which does not gather what no pass needs."""
        placement, parameters = [device for device, _, _ in stages], [names for _, names, _ in stages]
        self.blocks: list[BlockCollectives] = []
        if use is None:
            self.buckets = Buckets(layouts, trained, parameters, placement, overlap)
            return
        parameters = [[name for name in names if name in use.forward] for names in parameters]
        by_block = {name for name in use.forward - use.outside_block if layouts[name].dp != REPLICATE}
        self.buckets = Buckets(layouts, trained, parameters, placement, False, by_block)
        holders = Counter(name for _, name in {(device, name) for device, names, _ in stages for name in names})
        # A tie is summed over its devices and the copies of the state at once, after the passes.
        replicated = {name for name in trained if holders[name] == 1 and layouts[name].mesh["dp_replicate"] > 1}
        self.blocks = [
            BlockCollectives(blocks, device, by_block, use.backward, trained, replicated)
            for device, _, blocks in stages
        ]

    def around(self, actions: Sequence[Action]) -> list[Action]:
        """The passes and transfers of a step, with its collectives. Those that start within a pass follow it."""
        passes = [action for action in actions if isinstance(action, Compute)]
        first, last = ({action.stage: action for action in order} for order in (passes[::-1], passes))
        merged: list[Action] = []
        for action in actions:
            merged.append(action)
            if self.blocks and isinstance(action, Compute):
                stage = action.stage
                merged += self.blocks[stage].within(action.phase, action == first[stage], action == last[stage])
        return self.buckets.around(merged)
