"""The best split that other tools can take: between whole blocks, with each parameter on one device."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import pairwise

from shardwright.core.errors import InputError
from shardwright.pipeline.balancer import Balancer, Layout, Outlook
from shardwright.pipeline.baselines import even_cuts, parameter_cuts
from shardwright.pipeline.cuts import block_cuts
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.search.evaluator import Candidate, Evaluator
from shardwright.search.local_search import tidy


def best_of_whole_blocks(evaluator: Evaluator, problem: PerformanceModel, budget: int) -> Candidate | None:
    devices, until = problem.cluster.size, evaluator.spent + budget
    possible = block_cuts(problem.graph, 1)
    if len(possible) + 1 < devices:
        raise InputError(f"This model has {len(possible) + 1} whole blocks, too few for {devices} devices.")
    outlook = Outlook(evaluator.pins.recompute, evaluator.pins.schedule == "gpipe", lag=0)
    balanced = [layout.cuts for _, layout in Balancer(problem, possible).patterned(range(devices), outlook)]
    starts = [*balanced, even_cuts(problem.graph, devices), parameter_cuts(problem.graph, devices)]
    tried: set[tuple[int, ...]] = set()
    pending = [tuple(cuts) for cuts in starts if cuts is not None]
    best = None
    while pending and (best is None or evaluator.spent < until):
        cuts = pending.pop(0)
        if cuts not in tried:
            tried.add(cuts)
            layout = _with_ties_gathered(problem, cuts)
            found = evaluator.quickly(problem, layout) if len(set(layout.placement)) == devices else None
            if found and (best is None or found.badness < best.badness):
                best = found
                pending += _shifts(cuts, possible)
    return best and evaluator.thoroughly(best.staging, best.layout)


def _with_ties_gathered(problem: PerformanceModel, cuts: Sequence[int]) -> Layout:
    """A module whose parameter an earlier device has, such as a tied head, runs there."""
    fine = problem.cuts
    placement = [bisect_right(cuts, start) for start in (0, *fine)]
    home: dict[str, int] = {}
    for index, op in enumerate(problem.graph.ops):
        unit = bisect_right(fine, index)
        for name in op.parameters:
            placement[unit] = home.setdefault(name, placement[unit])
    return tidy(problem, Layout(tuple(fine), tuple(placement)), merge=True)


def _shifts(cuts: tuple[int, ...], possible: Sequence[int]) -> Iterator[tuple[int, ...]]:
    """The first few or the last few cuts, or any one, moved by a block."""
    positions, count = [possible.index(cut) for cut in cuts], len(cuts)
    for at in range(count):
        for moved in range(at, at + 1), range(at + 1), range(at, count):
            for step in -1, 1:
                new = [position + step * (which in moved) for which, position in enumerate(positions)]
                if all(left < right for left, right in pairwise((-1, *new, len(possible)))):
                    yield tuple(possible[position] for position in new)
