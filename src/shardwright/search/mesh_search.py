"""Estimates every mesh in closed form, simulates the most promising quickly, and searches the best of those in full."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from math import inf
from typing import NamedTuple

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.graph import Graph, require_replicable
from shardwright.core.mesh import LayerAxes, Mesh
from shardwright.core.state_sharding import REPLICATED, StateSharding
from shardwright.core.workload import Workload
from shardwright.cost.optimizer import keeps_moments
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.pipeline.recompute_instead_of_send import choose_copies, with_copies
from shardwright.search.closed_form_estimate import ClosedFormEstimator, Score
from shardwright.search.evaluator import Candidate, Evaluator
from shardwright.search.layer_axes import candidate_degrees, climb
from shardwright.search.mesh_candidates import candidate_meshes, divisors
from shardwright.search.pinned_options import Pins
from shardwright.search.pipeline_search import BUDGET, best_pipeline, quick_pipeline

GraphAt = Callable[[int, LayerAxes], Graph]
"""One device's part of the model, for a microbatch of so many examples."""

FEWEST_QUICK, MOST_QUICK = 4, 8  # quick simulations, each of one mesh
QUICK_BUDGET, FULL_BUDGET = 4 * BUDGET, 2 * BUDGET
MARGIN = 1.12  # what a closed-form estimate may be wrong by
HOPELESS = 1.3  # an estimate that is fuller than this cannot be made to fit
MOST_SIZES = 4
MOST_SHARDINGS = 2  # of the state, for one mesh
# Sharded parameters are DTensors, and FSDP and ep keep the replicas in step: nuisances for a smaller gain.
PENALTIES = {"replicated": 1.0, "sharded": 1.02, "fully-sharded": 1.03}


class MeshOption(NamedTuple):
    estimated: Score
    mesh: Mesh
    axes: LayerAxes
    sharding: StateSharding
    sizes: tuple[int, ...]  # of the microbatch, the most promising first


class MeshResult(NamedTuple):
    mesh: Mesh
    best: Candidate
    evaluator: Evaluator

    @property
    def score(self) -> Score:
        return _penalised(Score(*self.best.score), self.best.model.sharding, self.axes)

    @property
    def axes(self) -> LayerAxes:
        return self.best.model.graph.axes


class MeshSearch:
    def __init__(
        self, graph_at: GraphAt, estimated_at: GraphAt, cluster: Cluster, workload: Workload, pins: Pins
    ) -> None:
        """`estimated_at` serves the closed-form estimates, and may be a cheaper `graph_at`."""
        self.cluster, self.workload, self.pins = cluster, workload, pins
        self.graph_at = cache(graph_at)
        self.estimated_at = self.graph_at if estimated_at == graph_at else cache(estimated_at)
        self.refusals: list[InputError] = []
        self._options_with, self._simulate = cache(self._estimated_options), cache(self._simulated)

    def run(self) -> list[MeshResult]:
        """The best of each mesh that was simulated, the fastest first."""
        options = self._options(self.pins)
        quick = dict(self._simulate_quickly(options))
        fullness = min((each.score.fullness for each in quick.values()), default=1.0)
        is_hopeless = bool(quick) and min(fullness, options[0].estimated.fullness) > HOPELESS
        results = list((quick if is_hopeless else self._search_fully(options, quick)).values())
        if not any(result.best.estimate.fits for result in results):
            results += filter(None, [self._fitting_with_whole_layers()])
        if not results:
            raise self.refusals[0]
        worst_first = sorted(results, key=lambda each: each.score, reverse=True)
        return sorted({(each.mesh, each.axes): each for each in worst_first}.values(), key=lambda each: each.best.score)

    def finds_room(self) -> bool:
        """Whether the winner of `run` fits. This takes the same steps, and stops once the answer is plain."""
        if self._fitting_with_whole_layers():
            return True
        options, quick = self._options(self.pins), {}
        if not options or options[0].estimated.fullness > HOPELESS:
            return False
        for option, result in self._simulate_quickly(options):
            if result.best.estimate.fits:
                return True
            quick[option] = result
        return any(result.best.estimate.fits for result in self._search_fully(options, quick).values())

    def _fitting_with_whole_layers(self) -> MeshResult | None:
        """This is quick to find, since each way to split the layers takes a graph of its own."""
        pins = self.pins
        with suppress(InputError):  # the pins leave the devices no other use
            options = self._options(replace(pins, tp=pins.tp or 1, cp=pins.cp or 1, ep=pins.ep or 1))
            if options and options[0].estimated.fullness == 1:
                return next((own for _, own in self._simulate_quickly(options) if own.best.estimate.fits), None)
        return None

    def _simulate_quickly(self, options: list[MeshOption]) -> Iterator[tuple[MeshOption, MeshResult]]:
        """The options that could win, and a few other meshes to show beside them."""
        results: list[MeshResult] = []
        for option in options if len(options) > 1 else ():
            fullness, step_s = min((each.score for each in results), default=(inf, inf))
            estimated = option.estimated
            hopeful = estimated.fullness < 1.1 * fullness and (fullness > 1 or estimated.step_s < MARGIN * step_s)
            affordable = sum(each.evaluator.spent for each in results) < QUICK_BUDGET and len(results) < MOST_QUICK
            another = estimated.fullness == 1 and all(each.mesh != option.mesh for each in results)
            due = (hopeful and affordable) or (another and len(results) < FEWEST_QUICK)
            if due and (result := self._simulate(option, quick=True)):
                results.append(result)
                yield option, result

    def _search_fully(
        self, options: list[MeshOption], quick: dict[MeshOption, MeshResult]
    ) -> dict[MeshOption, MeshResult]:
        """The quick results, of which the best and those close to it are replaced by a full search."""
        results, spent = dict(quick), 0
        for option in sorted(quick, key=lambda option: quick[option].score) or options[:1]:
            fullness, step_s = min((each.score for each in results.values()), default=(inf, inf))
            reach = MARGIN if option.mesh.pp > 1 else 1.0  # the full search gains most on a long pipeline
            due = not spent or (spent < FULL_BUDGET and quick[option].score <= (fullness, reach * step_s))
            if due and (full := self._simulate(option, quick=False)):
                results[option] = min(full, quick.get(option, full), key=lambda each: each.score)
                spent += full.evaluator.spent
        return results

    def _model(self, option: MeshOption, microbatch: int) -> PerformanceModel:
        graph = self.graph_at(microbatch, option.axes)
        if self.pins.split != "blocks":
            graph = with_copies(graph, choose_copies(graph, self.cluster.along_pipeline(option.mesh.stride("pp"))))
        return PerformanceModel.on_mesh(graph, self.cluster, self.workload, microbatch, option.mesh, option.sharding)

    def _simulated(self, option: MeshOption, quick: bool) -> MeshResult | None:
        evaluator, model = Evaluator(self.pins), partial(self._model, option)
        try:
            if quick:
                return MeshResult(option.mesh, quick_pipeline(model(option.sizes[0]), evaluator), evaluator)
            return MeshResult(option.mesh, best_pipeline([*map(model, sorted(option.sizes))], evaluator), evaluator)
        except InputError as refusal:
            self.refusals.append(refusal)
            return None

    def _options(self, pins: Pins) -> list[MeshOption]:
        """The most promising first."""
        meshes = candidate_meshes(self.cluster, self.workload, pins)
        options: list[MeshOption] = []

        def best_with(axes: LayerAxes) -> Score | None:
            fitting = [mesh for mesh in meshes if axes[:2] == (mesh.tp, mesh.cp) and mesh.stride("pp") % axes.ep == 0]
            options.extend(new := self._options_with(tuple(fitting), axes) if fitting else [])
            return min((each.estimated for each in new), default=None)

        try:
            degrees = candidate_degrees(meshes, self.estimated_at, self.workload, pins)
        except InputError as refusal:
            self.refusals.append(refusal)
            return []
        climb(degrees, best_with, MARGIN)
        return sorted(options, key=lambda each: (each.estimated, each.mesh.pp, each.axes, each.sharding))

    def _estimated_options(self, meshes: Sequence[Mesh], axes: LayerAxes) -> list[MeshOption]:
        pins, workload = self.pins, self.workload
        rows = [pins.microbatch] if pins.microbatch else [1, 2][: workload.batch]
        try:
            graph = self.estimated_at(rows[0], axes)
            _require_chosen_microbatch(graph, workload, pins)
            pins.schedule_type.versioning.require_model(graph)
            if graph.unpooled and not (meshes := [mesh for mesh in meshes if mesh.dp == 1]):
                require_replicable(graph)
            estimator = ClosedFormEstimator(
                [self.estimated_at(size, axes) for size in rows], self.cluster, workload, pins
            )
        except InputError as refusal:
            self.refusals.append(refusal)
            return []
        meshes = [mesh for mesh in meshes if mesh.pp <= estimator.units] or meshes[:1]
        ways = ([self._option(estimator, mesh, each) for each in self._shardings(mesh)] for mesh in meshes)
        return [option for own in ways for option in sorted(own, key=lambda each: each.estimated)[:MOST_SHARDINGS]]

    def _shardings(self, mesh: Mesh) -> list[StateSharding]:
        """FSDP shards over all the replicas, or over those in one node, in 8 nodes, in 64 and so on."""
        pins, optimizer, replicas = self.pins, self.workload.optimizer, mesh.replicas
        if pins.state == "replicated" or pins.shard_degree == 1 or replicas == 1:
            return [REPLICATED]
        in_node = max(self.cluster.devices_per_node // mesh.tp, 1)
        groups = [size for power in range(4) if 1 < (size := in_node * 8**power) < replicas and replicas % size == 0]
        zero1 = [StateSharding("sharded", pins.shard_degree or replicas)]
        fsdp = [
            StateSharding("fully-sharded", each)
            for each in ([pins.shard_degree] if pins.shard_degree else [replicas, *groups])
        ]
        if pins.shards_state:
            return [each for each in zero1 + fsdp if pins.state in (None, each.state)]
        if optimizer == "adafactor" or pins.schedule_type.refusal(mesh, sharded=True):
            return [REPLICATED]
        # ZeRO-1 only helps an optimizer with much state. Other tools take a split by blocks, and gather nothing.
        return [REPLICATED, *(zero1 if keeps_moments(optimizer) else ()), *(() if pins.split == "blocks" else fsdp)]

    def _option(self, estimator: ClosedFormEstimator, mesh: Mesh, sharding: StateSharding) -> MeshOption:
        pins, rows = self.pins, self.workload.rows(mesh.dp)
        sizes = [pins.microbatch] if pins.microbatch else _microbatch_sizes(rows, pins.schedule_type.depth(mesh.pp))
        ranked = sorted((estimator.estimate(mesh, size, sharding), size) for size in sizes)
        fullness, step_s = best = ranked[0][0]
        margins = (MARGIN if at > 1 else MARGIN**2 for at in range(len(ranked)))
        good = [
            size for (score, size), margin in zip(ranked, margins, strict=True) if score <= (fullness, margin * step_s)
        ]
        axes = estimator.graph.axes
        return MeshOption(_penalised(best, sharding, axes), mesh, axes, sharding, tuple(good[:MOST_SIZES]))


def _penalised(score: Score, sharding: StateSharding, axes: LayerAxes) -> Score:
    return score._replace(step_s=score.step_s * PENALTIES["fully-sharded" if axes.ep > 1 else sharding.state])


def _require_chosen_microbatch(graph: Graph, workload: Workload, pins: Pins) -> None:
    if graph.mixing and pins.microbatch is None and workload.batch > 1:
        raise InputError(
            f"This model mixes the examples of a batch: {graph.mixing}. Its result depends on the microbatch "
            "size, so that is yours to choose: pass --microbatch (microbatch= in Python). Training will then "
            "equal gradient accumulation at that size."
        )


def _microbatch_sizes(batch: int, depth: int) -> list[int]:
    """Divisors of the batch, at least half as large again as the last one tried."""
    sizes = [1]
    for size in divisors(batch):
        if 1.5 * sizes[-1] <= size <= 2 * batch // (depth + 1):  # any larger, and most devices would stand idle
            sizes.append(size)
    return sizes
