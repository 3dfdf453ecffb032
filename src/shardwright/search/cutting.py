"""Chooses cuts with the simulator as the judge."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from math import comb

from shardwright.core.plan import Estimate
from shardwright.pipeline.cuts import assign_contiguous
from shardwright.pipeline.partition import Assignment, Partition, partition
from shardwright.pipeline.simulate import Problem, StageCost, simulate, stage_cost

# Ops and passes that one refinement may visit, over all its simulations. It takes a second or two.
REFINEMENT_BUDGET = 600_000


@dataclass(frozen=True)
class Candidate:
    problem: Problem
    placement: tuple[int, ...]
    assignment: Assignment
    split: Partition
    costs: tuple[StageCost, ...]
    estimate: Estimate
    cuts: tuple[int, ...] = ()

    @property
    def badness(self) -> tuple[float, float]:
        """First how far it is from fitting, then its time."""
        capacities = (self.problem.cluster.device(index).memory_bytes for index in range(self.problem.cluster.size))
        fullest = max(peak / capacity for peak, capacity in zip(self.estimate.peak_bytes, capacities, strict=True))
        return max(fullest, 1.0), self.estimate.step_s


def evaluate(problem: Problem, placement: Sequence[int], assignment: Assignment, cuts: Sequence[int] = ()) -> Candidate:
    split = partition(problem.graph, assignment, len(placement))
    costs = tuple(stage_cost(problem, split, stage, device) for stage, device in enumerate(placement))
    estimate = simulate(problem, split, placement, costs)
    return Candidate(problem, tuple(placement), assignment, split, costs, estimate, tuple(cuts))


def evaluate_cuts(problem: Problem, placement: Sequence[int], cuts: Sequence[int]) -> Candidate:
    return evaluate(problem, placement, assign_contiguous(problem.graph, cuts), cuts)


def refine(start: Candidate, possible: Sequence[int]) -> Candidate:
    """Dynamic programming balances the steady state. This also weighs filling, draining, ties and overlap.

    It tries every split if there are few, and otherwise moves one cut at a time while that helps.
    """
    problem, best, tried = start.problem, start, {start.cuts}
    ops = problem.graph.ops
    simulations = REFINEMENT_BUDGET // (len(ops) + 2 * len(start.placement) * problem.microbatches)

    def improves(cuts: tuple[int, ...]) -> bool:
        nonlocal best
        bounds = zip((0, *cuts), (*cuts, len(ops)), strict=True)
        if (
            cuts in tried
            or len(tried) > simulations
            or not all(any(op.parameters for op in ops[a:b]) for a, b in bounds)
        ):
            return False
        tried.add(cuts)
        previous, best = best, min(best, evaluate_cuts(problem, best.placement, cuts), key=lambda c: c.badness)
        return best is not previous

    if comb(len(possible), len(start.cuts)) <= simulations:
        for cuts in combinations(possible, len(start.cuts)):
            improves(cuts)
        return best
    position = {cut: index for index, cut in enumerate(possible)}
    moved = True
    while moved:
        moved = False
        for distance in (1, -1, 2, -2, 3, -3, 4, -4, 6, -6, 8, -8, 12, -12):
            for which in range(len(best.cuts)):
                to = position[best.cuts[which]] + distance
                if 0 <= to < len(possible):
                    moved |= improves((*best.cuts[:which], possible[to], *best.cuts[which + 1 :]))
    return best
