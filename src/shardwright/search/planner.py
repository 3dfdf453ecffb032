"""Sets the search its problems, and writes the winner down as a plan."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.graph import Graph
from shardwright.core.plan import Baseline, ModelRecord, Plan, Stage
from shardwright.core.workload import Workload
from shardwright.pipeline.anchors import list_modules
from shardwright.pipeline.bound import lower_bound_s
from shardwright.pipeline.copies import choose_copies, with_copies
from shardwright.pipeline.cuts import assign_contiguous
from shardwright.pipeline.problem import Problem
from shardwright.search.judge import Candidate, Judge
from shardwright.search.pins import Pins
from shardwright.search.pipelines import BASELINES, best_pipeline, by_hand
from shardwright.search.remedy import find_remedy


def make_plan(
    graph_at: Callable[[int], Graph], model: ModelRecord, cluster: Cluster, workload: Workload, pins: Pins
) -> Plan:
    """`graph_at(rows)` describes the model on a microbatch of that many examples."""
    pins.check(cluster, workload)

    @cache
    def problem_at(microbatch: int) -> Problem:
        graph = graph_at(microbatch)
        if graph.mixing and pins.microbatch is None and workload.batch > 1:
            raise InputError(
                f"This model mixes the examples of a batch: {graph.mixing}. Its result depends on the microbatch "
                "size, so that is yours to choose: pass --microbatch (microbatch= in Python). Training will then "
                "equal gradient accumulation at that size."
            )
        return Problem(with_copies(graph, choose_copies(graph, cluster)), cluster, workload, microbatch)

    sizes = [pins.microbatch] if pins.microbatch else _microbatch_sizes(workload.batch, cluster.size)
    best = best_pipeline(list(map(problem_at, sizes)), pins)
    plan = _write_down(best, model, pins)
    return plan if best.estimate.fits else replace(plan, remedy=find_remedy(best, pins, problem_at))


def _microbatch_sizes(batch: int, devices: int) -> list[int]:
    """Divisors of the batch, at least half as large again as the last one tried."""
    sizes = [1]
    for size in range(2, max(2 * batch // (devices + 1), 1) + 1):  # any larger, and most devices would stand idle
        if batch % size == 0 and size >= 1.5 * sizes[-1]:
            sizes.append(size)
    return sizes


def _write_down(best: Candidate, model: ModelRecord, pins: Pins) -> Plan:
    problem, (cuts, placement) = best.problem, best.layout
    graph, devices = problem.graph, range(problem.cluster.size)
    if pins.stages is None:
        modules = list_modules(graph, assign_contiguous(graph, cuts), len(placement))
        split = pins.split or ("contiguous" if placement == tuple(devices) else "mixed")
    else:
        modules, split = [piece.modules for piece in pins.stages], "given"
    usual = Judge(Pins(schedule="gpipe" if pins.schedule == "gpipe" else "1f1b", recompute=pins.recompute))
    others = {name: by_hand(usual, problem, name, devices) for name in BASELINES}
    columns = zip(placement, modules, best.staging.parameters, best.pacing.runs, best.pacing.paces, strict=True)
    return Plan(
        workload=problem.workload,
        microbatch=problem.microbatch,
        microbatch_pinned=pins.microbatch is not None,
        schedule=best.pacing.schedule,
        split=split,
        costs="profiled" if any(op.forward.measured_s is not None for op in graph.ops) else "analytic",
        estimate=best.estimate,
        lower_bound_s=lower_bound_s(problem, pins.recompute == "full"),
        baselines=tuple(
            Baseline(name, other.pacing.schedule, other.estimate.step_s, other.estimate.fits)
            for name, other in others.items()
            if other
        ),
        copied=graph.copied,
        stages=tuple(Stage(*column) for column in columns),
        cluster=problem.cluster,
        model=model,
    )
