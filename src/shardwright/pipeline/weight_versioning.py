"""Which weights a batch computes with when updates happen while it is in flight, and what that costs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from shardwright.core.errors import InputError
from shardwright.core.graph import Graph

PREDICTING_PASSES = 15  # over memory of a weight's size, to work out Adam's next step


class VersioningCost(NamedTuple):
    extra_bytes: int = 0
    passes: int = 0  # over the trained weights' memory, in each step


class WeightVersioning:
    """One version: each batch is finished before the update."""

    recomputes_everything = False

    def require_options(self, optimizer: str, recompute: str | None) -> None:
        """Raises if it cannot train with these."""

    def require_model(self, graph: Graph) -> None:
        """Raises if it cannot train this model."""

    def cost(
        self, graph: Graph, blocks: Sequence[Collection[str]], staleness: int, microbatches: int
    ) -> VersioningCost:
        """On a device whose blocks use these parameters."""
        return VersioningCost()


class WeightStashing(WeightVersioning):
    """Each batch in flight keeps the weights that it started with, and its own casts of them."""

    def require_model(self, graph: Graph) -> None:
        if changed := [name for op in graph.ops for name in op.updates if name in graph.parameters]:
            raise InputError(f"The forward pass changes {changed[0]}, which an asynchronous schedule would lose.")
        if opaque := next((op.opaque for op in graph.ops if op.opaque), None):
            raise InputError(f"An asynchronous schedule cannot run an opaque call ({opaque}). Choose another.")

    def cost(
        self, graph: Graph, blocks: Sequence[Collection[str]], staleness: int, microbatches: int
    ) -> VersioningCost:
        parameters = [graph.parameters[name] for name in {name for block in blocks for name in block}]
        version_bytes = sum(each.cast_bytes + (each.size_bytes if each.trained else 0) for each in parameters)
        return VersioningCost(staleness * version_bytes, passes=2)


class WeightPrediction(WeightStashing):
    """In place of a stash, each pass of a block extrapolates its weights, which takes a temporary too."""

    recomputes_everything = True  # nothing that a forward pass saves would suit the later weights

    def require_options(self, optimizer: str, recompute: str | None) -> None:
        if optimizer == "adafactor" or recompute == "none":
            raise InputError("async-predict needs AdamW or SGD, and recomputes every block. Use --schedule async.")

    def cost(
        self, graph: Graph, blocks: Sequence[Collection[str]], staleness: int, microbatches: int
    ) -> VersioningCost:
        largest_bytes = max(sum(graph.parameters[name].size_bytes for name in block) for block in blocks)
        return VersioningCost(2 * largest_bytes, passes=2 * microbatches * PREDICTING_PASSES)
