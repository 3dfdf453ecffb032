"""The splits that people make by hand, to compare with. Each is `None` if the model has too few blocks."""

from shardwright.core.graph import Graph
from shardwright.pipeline.cost_tables import Band, Units
from shardwright.pipeline.cuts import block_cuts


def even_cuts(graph: Graph, stages: int) -> list[int] | None:
    """Equally many whole blocks in each stage; the first stages take what is left over."""
    cuts = block_cuts(graph, stages)
    each, extra = divmod(len(cuts) + 1, stages)
    return [cuts[stage * each + min(stage, extra) - 1] for stage in range(1, stages)] if each else None


def parameter_cuts(graph: Graph, stages: int) -> list[int] | None:
    """Whole blocks, with as few parameter bytes as possible in the fullest stage."""
    units = Units(graph, block_cuts(graph, stages))
    sizes = units.table(units.parameter_shares(lambda name: graph.parameters[name].size_bytes))
    band = Band(units, 0, units.count, stages)
    starts = band.balance([band.of(sizes)] * stages)
    return [units.cuts[start - 1] for start in starts] if len(starts) + 1 == stages else None
