"""Runs the search, and turns its best candidate into a plan."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from shardwright.core.cluster import Cluster
from shardwright.core.graph import EXPERT_LOAD, Call, Graph
from shardwright.core.names import starred
from shardwright.core.plan import Flow, ModelRecord, Plan, RecomputedLayers, RunnerUp, Stage
from shardwright.core.schedule import Edge
from shardwright.core.state_sharding import StateSharding
from shardwright.core.workload import Workload
from shardwright.cost.device_catalogue import PROCESS_BYTES
from shardwright.cost.error_ranges import step_range_s
from shardwright.pipeline.cuts import assign_contiguous
from shardwright.pipeline.module_assignment import list_modules
from shardwright.pipeline.partition_costs import PartitionCosts
from shardwright.pipeline.stage_contents import Partition
from shardwright.search.closed_form_estimate import lower_bound_s
from shardwright.search.evaluator import Candidate, Evaluator
from shardwright.search.mesh_search import GraphAt, MeshResult, MeshSearch
from shardwright.search.out_of_memory_advice import find_remedy
from shardwright.search.pinned_options import Pins
from shardwright.search.whole_block_split import BASELINES, evaluate_baseline

KEPT_ALTERNATIVES = 6
T = TypeVar("T")


def make_plan(
    graph_at: GraphAt,
    record: ModelRecord,
    cluster: Cluster,
    workload: Workload,
    pins: Pins,
    estimated_at: GraphAt | None = None,
    advise: bool = True,
) -> Plan:
    """With `advise`, a plan that does not fit says what would."""
    search = MeshSearch(graph_at, estimated_at or graph_at, cluster, workload, pins)
    winner, *others = search.run()
    plan = _as_plan(winner, others, record, cluster)
    if smaller := _without_processes(plan):
        winner, *others = MeshSearch(search.graph_at, search.estimated_at, smaller, workload, pins).run()
        plan = _as_plan(winner, others, record, cluster) if winner.best.estimate.fits else plan
    if plan.estimate.fits or not advise:
        return plan
    return replace(plan, remedy=find_remedy(search.estimated_at, cluster, workload, pins))


def _without_processes(plan: Plan) -> Cluster | None:
    """FSDP spends all the memory that it is given. On a CPU, it should leave what the process takes if it can."""
    cluster, pipeline = plan.cluster, plan.pipeline
    free_bytes = min(pipeline.device(at).memory_bytes - peak for at, peak in enumerate(plan.estimate.peak_bytes))
    if not (plan.fully_sharded and cluster.platform == "cpu" and 0 <= free_bytes < PROCESS_BYTES):
        return None
    if any(kind.memory_bytes <= PROCESS_BYTES for kind in cluster.devices):
        return None
    return replace(
        cluster,
        devices=tuple(replace(kind, memory_bytes=kind.memory_bytes - PROCESS_BYTES) for kind in cluster.devices),
    )


def _as_plan(winner: MeshResult, others: Sequence[MeshResult], record: ModelRecord, cluster: Cluster) -> Plan:
    mesh, best, evaluator = winner
    model, (cuts, placement), pins = best.model, best.layout, evaluator.pins
    graph, costs, own = model.graph, best.costs, best.as_alternative("given" if pins.stages else None)
    if pins.stages is None:
        modules = list_modules(graph, assign_contiguous(graph, cuts), len(placement))
    else:
        modules = [piece.modules for piece in pins.stages]
    usual = Evaluator(Pins(schedule="gpipe" if pins.schedule == "gpipe" else "1f1b", recompute=pins.recompute))
    baselines = {name: evaluate_baseline(usual, model, name, range(model.cluster.size)) for name in BASELINES}
    tried = [other for kind, other in evaluator.seen.items() if kind != (own.split, own.microbatch, own.schedule)]
    tried.sort(key=lambda other: (not other.fits, other.step_s))
    sources = _sources(graph, costs.split)
    staleness, settings = costs.schedule(best.settings.schedule).staleness(), best.settings
    blocks = [own.blocks(kept) for own, kept in settings.blocks(costs)]
    stages = tuple(
        Stage(device, modules[at], costs.parameters[at], runs, sources[at], pace, staleness, blocks[at], selective)
        for at, (device, (runs, selective), pace) in enumerate(
            zip(placement, settings.checkpointing, settings.paces, strict=True)
        )
    )
    experts = {name: True for name, each in graph.parameters.items() if each.experts and graph.ep > 1}
    return Plan(
        workload=model.workload,
        tp=mesh.tp,
        dp=mesh.dp,
        **_state_fields(model.sharding),
        microbatch=model.microbatch,
        microbatch_pinned=pins.microbatch is not None,
        schedule=best.settings.schedule,
        split=pins.split or own.split,
        costs="profiled" if any(op.forward.measured_s is not None for op in graph.ops) else "analytic",
        estimate=replace(best.estimate, step_range_s=step_range_s(best.estimate.step_s, cluster.platform)),
        lower_bound_s=lower_bound_s(model, pins.recompute),
        baselines=tuple(other.as_alternative(name) for name, other in baselines.items() if other),
        alternatives=tuple(replace(other, split=pins.split or other.split) for other in tried[:KEPT_ALTERNATIVES]),
        runners_up=tuple(runner_up(other.best) for other in others),
        copied=graph.copied,
        splits=_over_layers(graph, graph.shards),
        stages=stages,
        flows=tuple(_flow(costs, edge) for edge in costs.split.edges),
        cluster=cluster,
        model=record,
        unpadding=graph.unpadding,
        cp=mesh.cp,
        cp_attention=graph.cp_attention,
        ep=graph.ep,
        experts=tuple(_over_layers(graph, experts)),
        expert_load=EXPERT_LOAD if experts else None,
        recomputed_layers=_recomputed_layers(best),
    )


def _recomputed_layers(best: Candidate) -> RecomputedLayers:
    """A layer is an outermost numbered module. Stages may share one, and then recompute it differently."""
    ops, ways = best.model.graph.ops, defaultdict[Call, set[str]](set)
    for stage, checkpointing in enumerate(best.settings.checkpointing):
        for segment in best.costs.of_stage(stage, checkpointing).segments:
            way = "whole" if segment.recomputed_whole else "partly" if segment.recomputed else "not"
            for calls in {ops[index].calls for index in segment.ops if ops[index].parameters}:
                if layer := next((call for call in calls if call.path.rpartition(".")[2].isdigit()), None):
                    ways[layer].add(way)
    whole, plain = (sum(own == {way} for own in ways.values()) for way in ("whole", "not"))
    return RecomputedLayers(len(ways), whole, len(ways) - whole - plain)


def _state_fields(sharding: StateSharding) -> dict[str, Any]:
    sharded = sharding.degree > 1
    return {"sharded": sharded, "fully_sharded": sharding.is_full, "shard_degree": sharding.degree if sharded else None}


def runner_up(best: Candidate) -> RunnerUp:
    mesh, estimate = best.model.mesh, best.estimate
    return RunnerUp(
        pp=mesh.pp,
        tp=mesh.tp,
        dp=mesh.dp,
        **_state_fields(best.model.sharding),
        microbatch=best.model.microbatch,
        schedule=best.settings.schedule,
        recomputes=any(best.settings.checkpointing),
        step_s=estimate.step_s,
        tokens_per_s=estimate.tokens_per_s,
        utilisation=estimate.utilisation,
        peak_bytes=max(estimate.peak_bytes),
        fits=estimate.fits,
        cp=mesh.cp,
        ep=best.model.graph.ep,
    )


def _over_layers(graph: Graph, by_name: Mapping[str, T]) -> dict[str, T]:
    """With `*` for the layer's number, where all layers agree."""
    kinds: dict[str, set[T | None]] = defaultdict(set)
    for name in graph.parameters:
        kinds[starred(name)].add(by_name.get(name))
    return {starred(name) if len(kinds[starred(name)]) == 1 else name: its for name, its in by_name.items()}


def _flow(costs: PartitionCosts, edge: Edge) -> Flow:
    there, back = (edge.source, edge.target), (edge.target, edge.source)
    backward_s = costs.traffic_s[back] if edge.differentiable else None
    return Flow(*there, costs.traffic_bytes[there], costs.traffic_bytes[back], costs.traffic_s[there], backward_s)


def _sources(graph: Graph, split: Partition) -> list[tuple[int, ...]]:
    """As the model was written, with each op where it stands. Ops after the last parameter, such as the loss, aside."""
    starts = [next(index for index in ops if not graph.ops[index].rematerialized) for ops in split.ops]
    stage_of = [max(bisect_right(starts, index) - 1, 0) for index in range(len(graph.ops))]
    feeding: set[int] = set()
    sources: list[set[int]] = [set() for _ in starts]
    for index in reversed(range(len(graph.ops))):
        op = graph.ops[index]
        if op.parameters or index in feeding:
            inputs, reads_batch = (op.inputs[:1], False) if op.fused_loss else (op.inputs, op.reads_batch)
            feeding.update(inputs)
            sources[stage_of[index]].update([-1] if reads_batch else [], (stage_of[operand] for operand in inputs))
    return [tuple(sorted(each - {stage})) for stage, each in enumerate(sources)]
