"""Improves a layout by local search under the simulator, which also sees filling, draining, ties and overlap."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, combinations, pairwise, product
from math import comb, inf

from shardwright.pipeline.balancer import Layout
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.search.evaluator import Candidate, Evaluator

MOST_LOOPS = 3  # each further loop gains less, and sends as much again
CHEAP = 400  # the price of a simulation, below which more of them are run
_DISTANCES = (1, -1, 2, -2, 3, -3, 4, -4, 6, -6, 8, -8, 12, -12)


class LocalSearch:
    """With `mixed`, stages may also move, split and merge. It stops once the evaluator has spent `until`."""

    def __init__(
        self, evaluator: Evaluator, model: PerformanceModel, cuts: Sequence[int], mixed: bool, until: int
    ) -> None:
        self.evaluator, self.model, self.cuts, self.mixed, self.until = evaluator, model, cuts, mixed, until
        self.free = mixed and not evaluator.pins.stages_per_device
        ops, cluster = model.graph.ops, model.cluster
        self.parameter_ops = [0, *accumulate(bool(op.parameters) and not op.rematerialized for op in ops)]
        sums_s = {}
        for kind in cluster.devices:
            totals_s = zip(ops, model.op_totals_s(kind, evaluator.pins.recompute), strict=True)
            own_s = (0.0 if op.rematerialized else time_s for op, time_s in totals_s)
            sums_s[kind] = [0.0, *accumulate(own_s)]
        self.sums_s = [sums_s[cluster.device(device)] for device in range(cluster.size)]
        self.tried: set[Layout] = set()

    def score(self, candidate: Candidate) -> tuple[float, float]:
        return candidate.score_with_traffic if self.mixed else candidate.score

    def refine(self, start: Candidate) -> Candidate:
        """Tries every layout if there are few, and then takes any one move that helps, for as long as one does."""
        self.tried.add(start.layout)
        best = min([start, *self._improvements(start, self._all_layouts_if_few(start.layout))], key=self.score)
        while better := next(self._improvements(best, self._moves(best.layout)), None):
            best = better
        return best

    def _improvements(self, best: Candidate, layouts: Iterable[Layout]) -> Iterator[Candidate]:
        """Each is better than the last. The best balanced are tried first, and the hopeless ones not at all."""
        if self.evaluator.spent >= self.until:
            return
        fresh: set[Layout] = set()
        spent = self.evaluator.spent
        for layout in layouts:
            if layout not in self.tried:
                fresh.add(layout)
                self.evaluator.spent = spent + len(fresh) * len(best.layout.placement) // 8
            if self.evaluator.spent >= self.until:  # a long pipeline has more moves than memory could list
                return
        for busiest_s, _, layout in sorted((*loads, layout) for layout in fresh if (loads := self._loads(layout))):
            if self.evaluator.spent >= self.until or (best.estimate.fits and busiest_s >= self.score(best)[1]):
                return
            self.tried.add(layout)
            candidate = self._evaluate(layout, best)
            if self.score(candidate) < self.score(best):
                yield (best := candidate)

    def _evaluate(self, layout: Layout, best: Candidate) -> Candidate:
        """Where simulations are cheap, a layout that comes close gets every schedule."""
        candidate = self.evaluator.with_one_schedule(self.model, layout, best.choice)
        cheap = self.evaluator.price(self.model, len(best.layout.placement)) < CHEAP
        if cheap and (candidate.estimate.step_s < 1.25 * best.estimate.step_s or not best.estimate.fits):
            return self.evaluator.with_best_schedule(
                candidate.costs, layout, self.score(best)[1] if best.estimate.fits else inf
            )
        return candidate

    def _loads(self, layout: Layout) -> tuple[float, float] | None:
        """The least that the busiest device works, and a measure of unevenness. `None` for an impossible layout."""
        loads_s: dict[int, float] = {}
        spans = pairwise((0, *layout.cuts, len(self.parameter_ops) - 1))
        for (start, end), device in zip(spans, layout.placement, strict=True):
            if self.parameter_ops[end] <= self.parameter_ops[start]:
                return None
            loads_s[device] = loads_s.get(device, 0.0) + self.sums_s[device][end] - self.sums_s[device][start]
        devices, pins = self.model.cluster.size, self.evaluator.pins
        if len(loads_s) < devices or (pins.schedule == "interleaved" and len(layout.placement) == devices):
            return None
        return self.model.microbatches * max(loads_s.values()), sum(load_s**2 for load_s in loads_s.values())

    def _all_layouts_if_few(self, start: Layout) -> Iterator[Layout]:
        devices, stages = self.model.cluster.size, len(start.placement)
        trials = (self.until - self.evaluator.spent) // self.evaluator.price(self.model, stages)
        if self.free and devices ** len(self.cuts) <= 4 * trials:
            for placement in product(range(devices), repeat=len(self.cuts) + 1):
                yield canonical(self.model, Layout(tuple(self.cuts), placement), merge=True)
        elif comb(len(self.cuts), stages - 1) <= trials:
            yield from (Layout(cuts, start.placement) for cuts in combinations(self.cuts, stages - 1))

    def _moves(self, layout: Layout) -> Iterator[Layout]:
        cuts, placement = layout
        positions = [bisect_left(self.cuts, cut) for cut in cuts]
        # One cut, or a few in a row, which passes work along the stages between them.
        for first, length, distance in product(range(len(cuts)), (1, 2, 3), _DISTANCES):
            moved = [position + distance for position in positions[first : first + length]]
            if moved[0] >= 0 and moved[-1] < len(self.cuts):
                yield Layout((*cuts[:first], *(self.cuts[at] for at in moved), *cuts[first + length :]), placement)
        if self.mixed:
            yield from (canonical(self.model, other, self.free) for other in self._rearrangements(layout, positions))

    def _rearrangements(self, layout: Layout, positions: Sequence[int]) -> Iterator[Layout]:
        cuts, placement = layout
        for first, second in combinations(range(len(placement)), 2):
            swapped = list(placement)
            swapped[first], swapped[second] = placement[second], placement[first]
            yield Layout(cuts, tuple(swapped))
        if not self.free:
            return
        may_split = len(placement) < max(MOST_LOOPS * self.model.cluster.size, 12)
        for stage, (start, end) in enumerate(pairwise((-1, *positions, len(self.cuts)))):
            inner = {self.cuts[at] for at in (start + 1, start + 2, end - 2, end - 1) if start < at < end and may_split}
            for device in range(self.model.cluster.size):
                yield Layout(cuts, (*placement[:stage], device, *placement[stage + 1 :]))
                for cut, side in product(sorted(inner), (0, 1)):  # a piece from either end goes elsewhere
                    at = stage + side
                    yield Layout((*cuts[:stage], cut, *cuts[stage:]), (*placement[:at], device, *placement[at:]))


def canonical(model: PerformanceModel, layout: Layout, merge: bool) -> Layout:
    """Joins neighbours on one device, and numbers interchangeable devices in the order in which they start."""
    cuts, placement = layout
    if merge:
        kept = [at for at in range(len(cuts)) if placement[at] != placement[at + 1]]
        cuts, placement = tuple(cuts[at] for at in kept), (placement[0], *(placement[at + 1] for at in kept))
    cluster = model.cluster
    if len(cluster.devices) == 1 and cluster.size <= cluster.devices_per_node:
        number = {device: order for order, device in enumerate(dict.fromkeys(placement))}
        placement = tuple(number[device] for device in placement)
    return Layout(cuts, placement)
