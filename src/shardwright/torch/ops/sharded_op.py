"""What an entry's `localize` works on: an op that one rank of a tensor-parallel group runs on its own shards."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import fx

from shardwright.core.dimension_relations import Strategy
from shardwright.core.placement import PARTIAL, REPLICATE, Redistribution
from shardwright.torch.collectives import AxisGroup
from shardwright.torch.nodes import add, spec
from shardwright.torch.program import Sizes, Spec, facts


@dataclass(frozen=True)
class ShardedOp:
    whole: Any  # the node as the model called it
    local: Any  # its copy, which has this rank's operands and result, and still the whole op's other arguments
    strategy: Strategy
    placements: Mapping[Any, Any]  # of the whole op's operands
    tp_group: AxisGroup
    known: Sizes
    redistribute: Callable[[fx.Node, Redistribution, Spec], fx.Node]  # of a tensor, given its whole shape

    def completed(self, result: fx.Node | None = None) -> fx.Node:
        """The local op's result, or another in its place, summed over the ranks if each has only a term of it."""
        result, total = result or self.local, Redistribution(PARTIAL, REPLICATE)
        return self.redistribute(result, total, spec(self.whole)) if self.strategy.sums else result

    def add(self, target: Any, *args: Any, **changes: Any) -> fx.Node:
        """A new op in the whole op's module and mode. Its result is like that op's, but for the `changes`."""
        return add(self.local.graph, target, args, facts(self.whole), mode=facts(self.whole).mode, **changes)

    def stretch(self, operand: fx.Node) -> tuple[int, int, int]:
        """Where this rank's part of an operand's vocabulary starts and stops, and the size of the whole."""
        shard = self.placements[operand]
        size = sum(shard.segments)
        [span] = shard.spans(size, self.tp_group.rank, self.tp_group.size)
        return span.start, span.stop, size
