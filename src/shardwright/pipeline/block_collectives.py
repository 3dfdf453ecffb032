"""FSDP's collectives, which start within passes: each block's all-gather, and the reduction of its gradients.

Their order follows from the plan's blocks alone. So replicas whose captures differ, or that have no examples, still
make the same calls.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from shardwright.core.graph import Graph
from shardwright.core.schedule import Collective, Phase
from shardwright.core.state_sharding import ShardedBlock
from shardwright.pipeline.recompute_segments import Segment


class WeightUse(NamedTuple):
    """What a capture needs of the parameters, by name. A step provides for the union over all its captures."""

    forward: frozenset[str] = frozenset()
    backward: frozenset[str] = frozenset()  # the backward pass reads their values
    own_dtype: frozenset[str] = frozenset()  # the others are only ever used in bf16
    outside_block: frozenset[str] = frozenset()  # so they must stay gathered for the whole step

    @staticmethod
    def union(uses: Iterable["WeightUse"]) -> "WeightUse":
        return WeightUse(*(frozenset().union(*each) for each in zip(*uses, strict=True)))


def parameters_of(graph: Graph, segment: Segment) -> list[str]:
    return list(dict.fromkeys(name for index in segment.ops for name in graph.ops[index].parameters))


def read_by_backward(graph: Graph, segment: Segment) -> frozenset[str]:
    """Any op's result may be a view of its parameter, which a later op saves."""
    ops = [graph.ops[index] for index in segment.ops]
    if not any(op.differentiable for op in ops):
        return frozenset()
    return frozenset(name for op in ops if segment.recomputed or not op.lookup for name in op.parameters)


def match_blocks(
    graph: Graph, segments: Sequence[Segment], blocks: Sequence[ShardedBlock]
) -> tuple[list[int], WeightUse]:
    """The block that each of a stage's segments runs within, and what the stage needs. It never goes back a block."""
    planned = {name: number for number, block in enumerate(blocks) for name in block.parameters}
    numbers, uses = [0], []
    for segment in segments:
        names = parameters_of(graph, segment)
        sizes_bytes: Counter[int] = Counter()
        for name in names:
            if planned.get(name, -1) >= numbers[-1]:
                sizes_bytes[planned[name]] += graph.parameters[name].size_bytes
        numbers.append(max(sizes_bytes, key=sizes_bytes.__getitem__, default=numbers[-1]))
        updated = {name for index in segment.ops for name in graph.ops[index].updates}
        own_dtype = frozenset(name for name in names if not graph.parameters[name].only_in_bf16)
        outside = frozenset(name for name in names if planned.get(name) != numbers[-1] or name in updated)
        uses.append(WeightUse(frozenset(names), read_by_backward(graph, segment), own_dtype, outside))
    return numbers[1:], WeightUse.union(uses)


class BlockCollectives:
    """Those of one stage. `gathered` has the parameters that go block by block in this step.

    Of those, the backward pass needs the values of `regathered`. The gradients of `trained` are reduce-scattered, and
    the shards of `replicated` are then summed over the groups that each have a copy of the state.
    """

    def __init__(
        self,
        blocks: Sequence[ShardedBlock],
        device: int,
        gathered: Collection[str],
        regathered: Collection[str],
        trained: Collection[str],
        replicated: Collection[str],
    ) -> None:
        self.blocks, self.device = blocks, device
        own = [[name for name in block.parameters if name in gathered] for block in blocks]
        self.gathered, self.regathered, self.trained, self.replicated = (
            [tuple(name for name in names if name in chosen) for names in own]
            for chosen in (gathered, regathered, trained, replicated)
        )

    def within(self, phase: Phase, is_first: bool, is_last: bool) -> list[Collective]:
        """Those of a pass, in the order in which they start. It may be the stage's first or last of the step.

        A block is gathered while the one before it runs, and reduced while the one after it does.
        """
        found = []
        for position, number in enumerate(block_order(len(self.blocks), phase)):
            block = self.blocks[number]
            gathers = is_first if block.keeps_weights else phase != "weight"
            reduces = phase != "forward" and (is_last or not block.keeps_gradients)
            weights = self.gathered[number] if phase == "forward" else self.regathered[number]
            gather = Collective("all-gather", "dp_shard", (self.device,), weights, True, number, max(position - 1, 0))
            scatter = gather._replace(kind="reduce-scatter", parameters=self.trained[number], starts_after=position + 1)
            total = scatter._replace(kind="all-reduce", axis="dp_replicate", parameters=self.replicated[number])
            found += [gather] if gathers else []
            found += [scatter] if reduces else []
            found += [total._replace(starts_after=position + 2)] if reduces and is_last else []
        # A gather holds up the next block, so it goes before a reduction that starts at the same point.
        found.sort(key=lambda each: (each.starts_after, each.kind != "all-gather"))
        return [each for each in found if each.parameters]


def block_order(blocks: int, phase: Phase) -> range:
    return range(blocks) if phase == "forward" else range(blocks - 1, -1, -1)
