"""Searches microbatch size, schedule and cuts, and writes the winner down as a plan."""

from collections.abc import Callable, Iterator
from typing import get_args

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.graph import Graph
from shardwright.core.plan import Baseline, ModelRecord, Plan, Stage
from shardwright.core.schedule import ScheduleName
from shardwright.core.workload import Workload
from shardwright.pipeline.anchors import assign, list_modules
from shardwright.pipeline.baselines import even_cuts, parameter_cuts
from shardwright.pipeline.contiguous import Units, contiguous_candidates
from shardwright.pipeline.cuts import possible_cuts
from shardwright.pipeline.partition import held_parameters
from shardwright.pipeline.simulate import Problem
from shardwright.search.cutting import Candidate, evaluate, evaluate_cuts, refine
from shardwright.search.pins import Pins

BASELINES = {"even": even_cuts, "parameters": parameter_cuts}


def make_plan(
    graph_at: Callable[[int], Graph], model: ModelRecord, cluster: Cluster, workload: Workload, pins: Pins
) -> Plan:
    """`graph_at(rows)` describes the model on a microbatch of that many examples."""
    pins.check(cluster, workload)
    finalists = []
    for microbatch in _microbatch_sizes(workload.batch, cluster.size, pins):
        graph = graph_at(microbatch)
        if graph.mixing and pins.microbatch is None and workload.batch > 1:
            raise InputError(
                f"This model mixes the examples of a batch: {graph.mixing}. Its result depends on the microbatch "
                "size, so that is yours to choose: pass --microbatch (microbatch= in Python). Training will then "
                "equal gradient accumulation at that size."
            )
        for schedule in (pins.schedule,) if pins.schedule else get_args(ScheduleName):
            problem = Problem(graph, cluster, workload, microbatch, schedule)
            finalists.append(min(_candidates(problem, pins), key=lambda candidate: candidate.badness))
    finalists.sort(key=lambda candidate: candidate.badness)
    if pins.stages is None and pins.split in (None, "contiguous"):
        finalists = [refine(candidate, possible_cuts(candidate.problem.graph)) for candidate in finalists[:2]]
    return _write_down(min(finalists, key=lambda candidate: candidate.badness), model, pins)


def _microbatch_sizes(batch: int, devices: int, pins: Pins) -> list[int]:
    """Divisors of the batch, at least half as large again as the last one tried."""
    if pins.microbatch:
        return [pins.microbatch]
    sizes = [1]
    for size in range(2, max(2 * batch // (devices + 1), 1) + 1):  # any larger, and most devices would stand idle
        if batch % size == 0 and size >= 1.5 * sizes[-1]:
            sizes.append(size)
    return sizes


def _candidates(problem: Problem, pins: Pins) -> Iterator[Candidate]:
    graph = problem.graph
    if pins.stages is not None:
        assignment = assign(graph, [piece.modules for piece in pins.stages])
        idle = set(range(len(pins.stages))).difference(assignment)
        if idle:
            raise InputError(f"Stage {min(idle)} has nothing to run: no module that it lists contributes to the loss.")
        yield evaluate(problem, [piece.device for piece in pins.stages], assignment)
        return
    placement = list(range(problem.cluster.size)) * (pins.stages_per_device or 1)
    options = [
        cut(graph, len(placement)) for name, cut in BASELINES.items() if pins.split in (name, None, "contiguous")
    ]
    if pins.split not in BASELINES and len(placement) <= len(graph.ops):
        options += contiguous_candidates(problem, Units(graph, possible_cuts(graph)), placement)
    distinct = dict.fromkeys(tuple(cuts) for cuts in options if cuts is not None)
    if not distinct:
        raise InputError(f"This model has too few layers to make {len(placement)} stages. Use fewer devices.")
    for cuts in distinct:
        yield evaluate_cuts(problem, placement, cuts)


def _write_down(best: Candidate, model: ModelRecord, pins: Pins) -> Plan:
    problem, graph = best.problem, best.problem.graph
    if pins.stages is None:
        modules = list_modules(graph, best.assignment, len(best.placement))
    else:
        modules = [piece.modules for piece in pins.stages]
    columns = zip(best.placement, modules, held_parameters(graph, best.split), best.costs, strict=True)
    baselines = []
    for name, cut in BASELINES.items():
        cuts = cut(graph, problem.cluster.size)
        if cuts is not None:
            estimate = evaluate_cuts(problem, range(problem.cluster.size), cuts).estimate
            baselines.append(Baseline(name, estimate.step_s, estimate.fits))
    return Plan(
        workload=problem.workload,
        microbatch=problem.microbatch,
        microbatch_pinned=pins.microbatch is not None,
        schedule=problem.schedule,
        split=pins.split or ("contiguous" if pins.stages is None else "given"),
        estimate=best.estimate,
        baselines=tuple(baselines),
        stages=tuple(Stage(d, names, held, cost.forward_s, cost.backward_s) for d, names, held, cost in columns),
        cluster=problem.cluster,
        model=model,
    )
