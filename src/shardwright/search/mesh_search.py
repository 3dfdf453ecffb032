"""Sketches every grid, and has the pipeline search simulate the most promising."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from math import inf
from typing import NamedTuple

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.graph import Graph, require_replicable
from shardwright.core.schedule import is_asynchronous
from shardwright.core.workload import Workload
from shardwright.pipeline.performance_model import PerformanceModel, Replicas
from shardwright.pipeline.rematerialization import choose_copies, with_copies
from shardwright.search.closed_form_estimate import ClosedFormEstimator, Rough
from shardwright.search.evaluator import Candidate, Evaluator
from shardwright.search.mesh_candidates import Grid, candidate_meshes, divisors
from shardwright.search.pinned_options import Pins
from shardwright.search.pipeline_search import BUDGET, best_pipeline, quick_pipeline

GraphAt = Callable[[int, int], Graph]
"""One device's part of the model, for a microbatch of so many examples and a team of so many devices."""

FEWEST_HEATS, MOST_HEATS = 4, 8  # quick simulations, each of one grid
HEATS_BUDGET, FINALS_BUDGET = 4 * BUDGET, 2 * BUDGET
MARGIN = 1.12  # what a sketch may be wrong by
HOPELESS = 1.3  # a sketch that is fuller than this cannot be made to fit
MOST_SIZES = 4
SHARDING_TOLL = 1.02  # sharded parameters are DTensors, which is a nuisance for a smaller gain


class Entry(NamedTuple):
    rough: Rough
    grid: Grid
    sharded: bool
    sizes: tuple[int, ...]  # of the microbatch, the most promising first


class Finalist(NamedTuple):
    grid: Grid
    best: Candidate
    evaluator: Evaluator

    @property
    def badness(self) -> tuple[float, float]:
        fullness, step_s = self.best.badness
        return fullness, step_s * (SHARDING_TOLL if self.best.problem.state_shards > 1 else 1)


class MeshSearch:
    def __init__(
        self, graph_at: GraphAt, sketched_at: GraphAt, cluster: Cluster, workload: Workload, pins: Pins
    ) -> None:
        """`sketched_at` may be a cheaper `graph_at`."""
        self.cluster, self.workload, self.pins = cluster, workload, pins
        self.graph_at = cache(graph_at)
        self.sketched_at = self.graph_at if sketched_at == graph_at else cache(sketched_at)
        self.refusals: list[InputError] = []

    def run(self) -> list[Finalist]:
        """The best of each grid that was simulated, the fastest first."""
        entries = sorted(self._entries())
        results = dict(self._heats(entries))
        results |= self._finals(entries, results)
        if not results:
            raise self.refusals[0]
        worst_first = sorted(results.values(), key=lambda each: each.badness, reverse=True)
        return sorted({each.grid: each for each in worst_first}.values(), key=lambda each: each.best.badness)

    def finds_room(self) -> bool:
        """Whether the winner of `run` fits. This takes the same steps, and stops once the answer is plain."""
        entries, heats = sorted(self._entries()), {}
        if not entries or entries[0].rough.fullness > HOPELESS:
            return False
        for entry, heat in self._heats(entries):
            if heat.best.estimate.fits:
                return True
            heats[entry] = heat
        return any(final.best.estimate.fits for final in self._finals(entries, heats).values())

    def _heats(self, entries: list[Entry]) -> Iterator[tuple[Entry, Finalist]]:
        """Quick simulations of the entries that could win, and of a few other grids to show beside them."""
        heats: list[Finalist] = []
        for entry in entries if len(entries) > 1 else ():
            fullness, step_s = min((heat.badness for heat in heats), default=(inf, inf))
            hopeful = entry.rough.fullness < 1.1 * fullness and (fullness > 1 or entry.rough.step_s < MARGIN * step_s)
            affordable = sum(heat.evaluator.spent for heat in heats) < HEATS_BUDGET and len(heats) < MOST_HEATS
            another = entry.rough.fullness == 1 and all(heat.grid != entry.grid for heat in heats)
            due = (hopeful and affordable) or (another and len(heats) < FEWEST_HEATS)
            if due and (heat := self._simulate(entry, quick=True)):
                heats.append(heat)
                yield entry, heat

    def _finals(self, entries: list[Entry], heats: dict[Entry, Finalist]) -> dict[Entry, Finalist]:
        """The heats, of which the best and those close to it are replaced by a full search."""
        results, spent = dict(heats), 0
        for entry in sorted(heats, key=lambda entry: heats[entry].badness) or entries[:1]:
            fullness, step_s = min((each.badness for each in results.values()), default=(inf, inf))
            reach = MARGIN if entry.grid.pp > 1 else 1.0  # the full search gains most on a long pipeline
            due = not spent or (spent < FINALS_BUDGET and heats[entry].badness <= (fullness, reach * step_s))
            if due and (final := self._simulate(entry, quick=False)):
                results[entry] = min(final, heats.get(entry, final), key=lambda each: each.badness)
                spent += final.evaluator.spent
        return results

    def _problem(self, grid: Grid, sharded: bool, microbatch: int) -> PerformanceModel:
        graph, pipeline = self.graph_at(microbatch, grid.tp), self.cluster.along_pipeline(grid.tp * grid.dp)
        graph = with_copies(graph, () if self.pins.split == "blocks" else choose_copies(graph, pipeline))
        replicas = Replicas(grid.dp, self.cluster.link_among(grid.dp, grid.tp), sharded) if grid.dp > 1 else None
        return PerformanceModel(graph, pipeline, self.workload, microbatch, replicas)

    def _simulate(self, entry: Entry, quick: bool) -> Finalist | None:
        evaluator, problem = Evaluator(self.pins), partial(self._problem, entry.grid, entry.sharded)
        try:
            if quick:
                return Finalist(entry.grid, quick_pipeline(problem(entry.sizes[0]), evaluator), evaluator)
            return Finalist(entry.grid, best_pipeline([*map(problem, sorted(entry.sizes))], evaluator), evaluator)
        except InputError as refusal:
            self.refusals.append(refusal)
            return None

    def _entries(self) -> Iterator[Entry]:
        """Teams grow for as long as that helps."""
        grids, leader = candidate_meshes(self.cluster, self.workload, self.pins), None
        for tp in sorted({grid.tp for grid in grids}):
            entries = self._with_teams([grid for grid in grids if grid.tp == tp])
            yield from entries
            best = min((entry.rough for entry in entries), default=leader)
            if leader and best and leader.fullness == 1 and best > (1, MARGIN * leader.step_s):
                return
            leader = min(filter(None, (leader, best)), default=None)

    def _with_teams(self, grids: list[Grid]) -> list[Entry]:
        pins, workload, asynchronous = self.pins, self.workload, is_asynchronous(self.pins.schedule)
        rows = [pins.microbatch] if pins.microbatch else [1, 2][: workload.batch]
        try:
            graphs = [self.sketched_at(rows[0], grids[0].tp)]
            _require_chosen_microbatch(graphs[0], workload, pins)
            if asynchronous and (
                changed := [n for op in graphs[0].ops for n in op.updates if n in graphs[0].parameters]
            ):
                raise InputError(f"The forward pass changes {changed[0]}, which an asynchronous schedule would lose.")
            if graphs[0].unpooled and not (grids := [grid for grid in grids if grid.dp == 1]):
                require_replicable(graphs[0])
            graphs += [self.sketched_at(size, grids[0].tp) for size in rows[1:]]
        except InputError as refusal:
            self.refusals.append(refusal)
            return []
        sketch, entries = ClosedFormEstimator(graphs, self.cluster, workload, pins), []
        for grid in [grid for grid in grids if grid.pp <= sketch.units] or grids[:1]:
            may_shard = grid.dp > 1 and workload.optimizer == "adamw" and not asynchronous  # others have little state
            depth = 2 * grid.pp - 1 if asynchronous else grid.pp  # a microbatch for each device bounds the staleness
            sizes = rows if pins.microbatch else _microbatch_sizes(grid.share(workload.batch), depth)
            for sharded in [pins.state == "sharded"] if pins.state else [False, True][: 1 + may_shard]:
                ranked = sorted((sketch.rough(grid, size, sharded), size) for size in sizes)
                fullness, step_s = ranked[0][0]
                good = [
                    size
                    for at, (rough, size) in enumerate(ranked)
                    if rough <= (fullness, (MARGIN if at > 1 else MARGIN**2) * step_s)
                ]
                tolled = Rough(fullness, step_s * (SHARDING_TOLL if sharded else 1))
                entries.append(Entry(tolled, grid, sharded, tuple(good[:MOST_SIZES])))
        return entries


def _require_chosen_microbatch(graph: Graph, workload: Workload, pins: Pins) -> None:
    if graph.mixing and pins.microbatch is None and workload.batch > 1:
        raise InputError(
            f"This model mixes the examples of a batch: {graph.mixing}. Its result depends on the microbatch "
            "size, so that is yours to choose: pass --microbatch (microbatch= in Python). Training will then "
            "equal gradient accumulation at that size."
        )


def _microbatch_sizes(batch: int, devices: int) -> list[int]:
    """Divisors of the batch, at least half as large again as the last one tried."""
    sizes = [1]
    for size in divisors(batch):
        if 1.5 * sizes[-1] <= size <= 2 * batch // (devices + 1):  # any larger, and most devices would stand idle
            sizes.append(size)
    return sizes
