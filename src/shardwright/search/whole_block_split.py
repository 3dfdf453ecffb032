"""Splits between whole blocks: those that people make by hand, and the best one that other tools can take."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

from shardwright.core.errors import InputError
from shardwright.core.graph import Graph
from shardwright.pipeline.balancer import Assumptions, Balancer, Layout
from shardwright.pipeline.cuts import block_cuts
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.stage_cost_tables import Band, Units
from shardwright.search.evaluator import Candidate, Evaluator
from shardwright.search.local_search import canonical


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


BASELINES = {"even": even_cuts, "parameters": parameter_cuts}


def evaluate_baseline(
    evaluator: Evaluator, model: PerformanceModel, name: str, placement: Sequence[int]
) -> Candidate | None:
    """`None` if the model has too few blocks."""
    if (cuts := BASELINES[name](model.graph, len(placement))) is None:
        return None
    layout = Layout(tuple(cuts), tuple(placement))
    return evaluator.with_best_schedule(evaluator.costs_of(model, layout), layout)


def best_of_whole_blocks(evaluator: Evaluator, model: PerformanceModel, budget: int) -> Candidate | None:
    """With each parameter on one device."""
    devices, until = model.cluster.size, evaluator.spent + budget
    possible = block_cuts(model.graph, 1)
    if len(possible) + 1 < devices:
        raise InputError(f"This model has {len(possible) + 1} whole blocks, too few for {devices} devices.")
    assumed = Assumptions(evaluator.pins.recompute, evaluator.pins.schedule_type, lag=0)
    balanced = [layout.cuts for _, layout in Balancer(model, possible).patterned(range(devices), assumed)]
    starts = [*balanced, even_cuts(model.graph, devices), parameter_cuts(model.graph, devices)]
    tried: set[tuple[int, ...]] = set()
    pending = [tuple(cuts) for cuts in starts if cuts is not None]
    best = None
    while pending and (best is None or evaluator.spent < until):
        cuts = pending.pop(0)
        if cuts not in tried:
            tried.add(cuts)
            layout = _with_ties_gathered(model, cuts)
            found = evaluator.with_one_schedule(model, layout) if len(set(layout.placement)) == devices else None
            if found and (best is None or found.score < best.score):
                best = found
                pending += _shifts(cuts, possible)
    return best and evaluator.with_best_schedule(best.costs, best.layout)


def _with_ties_gathered(model: PerformanceModel, cuts: Sequence[int]) -> Layout:
    """A module whose parameter an earlier device has, such as a tied head, runs there."""
    fine = model.cuts
    placement = [bisect_right(cuts, start) for start in (0, *fine)]
    home: dict[str, int] = {}
    for index, op in enumerate(model.graph.ops):
        unit = bisect_right(fine, index)
        for name in op.parameters:
            placement[unit] = home.setdefault(name, placement[unit])
    return canonical(model, Layout(tuple(fine), tuple(placement)), merge=True)


def _shifts(cuts: tuple[int, ...], possible: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The first few or the last few cuts, or any one, moved by a block."""
    positions, count = [possible.index(cut) for cut in cuts], len(cuts)
    for at in range(count):
        for moved in range(at, at + 1), range(at + 1), range(at, count):
            for step in -1, 1:
                new = [position + (step if which in moved else 0) for which, position in enumerate(positions)]
                if all(left < right for left, right in pairwise((-1, *new, len(possible)))):
                    yield tuple(possible[position] for position in new)
