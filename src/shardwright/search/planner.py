"""Sets the search its problems, and writes the winner down as a plan."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from shardwright.core.cluster import Cluster
from shardwright.core.graph import Graph
from shardwright.core.names import starred
from shardwright.core.placement import Shard
from shardwright.core.plan import Flow, ModelRecord, Plan, RunnerUp, Stage
from shardwright.core.schedule import Edge, is_asynchronous
from shardwright.core.workload import Workload
from shardwright.pipeline.bound import lower_bound_s
from shardwright.pipeline.cuts import assign_contiguous
from shardwright.pipeline.module_assignment import list_modules
from shardwright.pipeline.partition import Partition
from shardwright.pipeline.partition_costs import PartitionCosts
from shardwright.search.evaluator import Evaluator
from shardwright.search.mesh_search import Finalist, GraphAt, MeshSearch
from shardwright.search.out_of_memory_advice import find_remedy
from shardwright.search.pinned_options import Pins
from shardwright.search.pipeline_search import BASELINES, by_hand

KEPT_ALTERNATIVES = 6


def make_plan(
    graph_at: GraphAt,
    model: ModelRecord,
    cluster: Cluster,
    workload: Workload,
    pins: Pins,
    sketched_at: GraphAt | None = None,
) -> Plan:
    search = MeshSearch(graph_at, sketched_at or graph_at, cluster, workload, pins)
    winner, *others = search.run()
    plan = _write_down(winner, others, model, cluster)
    return (
        plan if plan.estimate.fits else replace(plan, remedy=find_remedy(search.sketched_at, cluster, workload, pins))
    )


def _write_down(winner: Finalist, others: Sequence[Finalist], model: ModelRecord, cluster: Cluster) -> Plan:
    grid, best, evaluator = winner
    problem, (cuts, placement), pins = best.problem, best.layout, evaluator.pins
    graph, staging, own = problem.graph, best.staging, best.as_alternative("given" if pins.stages else None)
    if pins.stages is None:
        modules = list_modules(graph, assign_contiguous(graph, cuts), len(placement))
    else:
        modules = [piece.modules for piece in pins.stages]
    usual = Evaluator(Pins(schedule="gpipe" if pins.schedule == "gpipe" else "1f1b", recompute=pins.recompute))
    by_others = {name: by_hand(usual, problem, name, range(problem.cluster.size)) for name in BASELINES}
    tried = [other for kind, other in evaluator.seen.items() if kind != (own.split, own.microbatch, own.schedule)]
    tried.sort(key=lambda other: (not other.fits, other.step_s))
    sources = _sources(graph, staging.split)
    stale = [staging.rounds.staleness if is_asynchronous(best.pacing.schedule) else 0] * len(placement)
    columns = zip(
        placement, modules, staging.parameters, best.pacing.runs, sources, best.pacing.paces, stale, strict=True
    )
    return Plan(
        workload=problem.workload,
        tp=grid.tp,
        dp=problem.dp,
        sharded=problem.state_shards > 1,
        microbatch=problem.microbatch,
        microbatch_pinned=pins.microbatch is not None,
        schedule=best.pacing.schedule,
        split=pins.split or own.split,
        costs="profiled" if any(op.forward.measured_s is not None for op in graph.ops) else "analytic",
        estimate=best.estimate,
        lower_bound_s=lower_bound_s(problem, pins.recompute == "full"),
        baselines=tuple(other.as_alternative(name) for name, other in by_others.items() if other),
        alternatives=tuple(replace(other, split=pins.split or other.split) for other in tried[:KEPT_ALTERNATIVES]),
        runners_up=tuple(_runner_up(other) for other in others),
        copied=graph.copied,
        splits=_over_layers(graph),
        stages=tuple(Stage(*column) for column in columns),
        flows=tuple(_flow(staging, edge) for edge in staging.split.edges),
        cluster=cluster,
        model=model,
    )


def _runner_up(finalist: Finalist) -> RunnerUp:
    grid, best, _ = finalist
    estimate = best.estimate
    return RunnerUp(
        *grid,
        sharded=best.problem.state_shards > 1,
        microbatch=best.problem.microbatch,
        schedule=best.pacing.schedule,
        recomputes=any(best.pacing.runs),
        step_s=estimate.step_s,
        tokens_per_s=estimate.tokens_per_s,
        utilisation=estimate.utilisation,
        peak_bytes=max(estimate.peak_bytes),
        fits=estimate.fits,
    )


def _over_layers(graph: Graph) -> dict[str, Shard]:
    kinds: dict[str, set[Shard | None]] = defaultdict(set)
    for name in graph.parameters:
        kinds[starred(name)].add(graph.shards.get(name))
    return {starred(name) if len(kinds[starred(name)]) == 1 else name: its for name, its in graph.shards.items()}


def _flow(staging: PartitionCosts, edge: Edge) -> Flow:
    there, back = (edge.source, edge.target), (edge.target, edge.source)
    backward_s = staging.traffic_s[back] if edge.differentiable else None
    return Flow(*there, staging.traffic_bytes[there], staging.traffic_bytes[back], staging.traffic_s[there], backward_s)


def _sources(graph: Graph, split: Partition) -> list[tuple[int, ...]]:
    """As the model was written, with each op where it stands. Ops after the last parameter, such as the loss, aside."""
    starts = [next(index for index in ops if not graph.ops[index].rematerialized) for ops in split.ops]
    stage_of = [max(bisect_right(starts, index) - 1, 0) for index in range(len(graph.ops))]
    feeding: set[int] = set()
    sources: list[set[int]] = [set() for _ in starts]
    for index in reversed(range(len(graph.ops))):
        op = graph.ops[index]
        if op.parameters or index in feeding:
            is_loss = op.kind == "linear_cross_entropy"  # of which only the layer counts, and not the labels
            inputs, reads_batch = (op.inputs[:1], False) if is_loss else (op.inputs, op.reads_batch)
            feeding.update(inputs)
            sources[stage_of[index]].update([-1] * reads_batch, (stage_of[operand] for operand in inputs))
    return [tuple(sorted(each - {stage})) for stage, each in enumerate(sources)]
