"""What users run by hand: FSDP over all the devices, with the microbatch and the recomputation that suit it best."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import cache

from shardwright.core.cluster import Cluster
from shardwright.core.graph import Graph
from shardwright.core.mesh import Mesh
from shardwright.core.state_sharding import REPLICATED, StateSharding
from shardwright.core.workload import Workload
from shardwright.pipeline.balancer import Layout
from shardwright.pipeline.memory_fitting import MemoryFitter, ScheduleChoice
from shardwright.pipeline.performance_model import PerformanceModel, Recompute
from shardwright.pipeline.simulator import simulate
from shardwright.search.evaluator import Candidate, Evaluator
from shardwright.search.mesh_candidates import divisors
from shardwright.search.pinned_options import Pins

PlainGraphAt = Callable[[int, bool], Graph]
"""The model as it is written, with its padding and whole logits, for a microbatch of so many examples.

The flag asks for profiled costs, if the plan has those.
"""


def plain_fsdp(graph_at: PlainGraphAt, cluster: Cluster, workload: Workload, microbatch: int | None) -> Candidate:
    """If nothing fits, the leanest. `microbatch` is for a model whose result depends on it."""
    # Every device has the same work, so the slowest sets the pace and the smallest the limit.
    slowest = min(cluster.devices, key=lambda kind: kind.fp32_flops_per_s)
    alike = replace(slowest, count=cluster.size, memory_bytes=min(kind.memory_bytes for kind in cluster.devices))
    cluster, mesh = replace(cluster, devices=(alike,)), Mesh(pp=1, dp=cluster.size, cp=1, tp=1)
    sharding = StateSharding("fully-sharded", mesh.dp) if mesh.dp > 1 else REPLICATED
    layout, choice, graph_at = Layout((), (0,)), ScheduleChoice("1f1b"), cache(graph_at)

    @cache
    def candidate(rows: int, recompute: Recompute, profiled: bool = False) -> Candidate:
        model = PerformanceModel.on_mesh(graph_at(rows, profiled), cluster, workload, rows, mesh, sharding)
        costs = Evaluator(Pins()).costs_of(model, layout)
        settings = MemoryFitter(costs, choice, recompute).unfitted(kept=1)  # FSDP2 too keeps the head for its backward
        return Candidate(costs, layout, choice, settings, simulate(costs, settings))

    def largest_that_fits(recompute: Recompute) -> int:
        sizes = [microbatch] if microbatch else divisors(workload.rows(mesh.dp))
        return sizes[bisect_left(sizes[1:], True, key=lambda rows: not candidate(rows, recompute).estimate.fits)]

    modes: tuple[Recompute, ...] = "none", "full"
    best = min(((largest_that_fits(mode), mode) for mode in modes), key=lambda each: candidate(*each).score)
    return candidate(*best, True)
