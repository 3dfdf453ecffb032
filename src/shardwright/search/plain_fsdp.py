"""What users run by hand: FSDP over all the devices, with the microbatch and the recomputation that suit it best."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from itertools import accumulate
from math import ceil

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.graph import Graph
from shardwright.core.mesh import Mesh
from shardwright.core.state_sharding import REPLICATED, Keeping, StateSharding
from shardwright.core.workload import Workload
from shardwright.pipeline.balancer import Layout
from shardwright.pipeline.cuts import block_cuts
from shardwright.pipeline.memory_fitting import MemoryFitter, ScheduleChoice
from shardwright.pipeline.performance_model import PerformanceModel, Recompute
from shardwright.pipeline.recompute_segments import Checkpointing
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
    cluster, mesh = as_alike(cluster), Mesh(pp=1, dp=cluster.size, cp=1, tp=1)
    sharding = StateSharding("fully-sharded", mesh.dp) if mesh.dp > 1 else REPLICATED
    graph_at = cache(graph_at)

    @cache
    def candidate(rows: int, recompute: Recompute, profiled: bool = False) -> Candidate:
        model = PerformanceModel.on_mesh(graph_at(rows, profiled), cluster, workload, rows, mesh, sharding)
        return plain_candidate(model, recompute)

    def largest_that_fits(recompute: Recompute) -> int:
        sizes = [microbatch] if microbatch else divisors(workload.rows(mesh.dp))
        return sizes[bisect_left(sizes[1:], True, key=lambda rows: not candidate(rows, recompute).estimate.fits)]

    modes: tuple[Recompute, ...] = "none", "full"
    best = min(((largest_that_fits(mode), mode) for mode in modes), key=lambda each: candidate(*each).score)
    return candidate(*best, True)


def as_alike(cluster: Cluster) -> Cluster:
    """Where every device has the same work, the slowest sets the pace and the smallest the limit."""
    slowest = min(cluster.devices, key=lambda kind: kind.fp32_flops_per_s)
    alike = replace(slowest, count=cluster.size, memory_bytes=min(kind.memory_bytes for kind in cluster.devices))
    return replace(cluster, devices=(alike,))


def plain_candidate(
    model: PerformanceModel, recompute: Recompute | int, keeps: Keeping = "nothing", layers: Sequence[int] = ()
) -> Candidate:
    """With nothing fitted to memory. The stages of a pipeline have so many `layers`, and go round the devices.

    A number for `recompute` counts the layers that each stage recomputes.
    """
    pp, stages = model.cluster.size, len(layers) or 1
    between = block_cuts(model.graph, 1) if layers else []
    if layers and len(between) + 1 != sum(layers):
        raise InputError("The model cannot be cut between all of its layers.")
    cuts = tuple(between[end - 1] for end in accumulate(layers[:-1]))
    layout = Layout(cuts, tuple(stage % pp for stage in range(stages)))
    choice = ScheduleChoice("interleaved" if stages > pp else "1f1b")
    costs = Evaluator(Pins()).costs_of(model, layout)
    if isinstance(recompute, int):  # what comes before the first layer is a block too
        counts = (
            min(recompute + 1 if at == 0 else recompute, len(model.blocks(ops)))
            for at, ops in enumerate(costs.split.ops)
        )
        fitter = MemoryFitter(costs, choice, tuple(Checkpointing((1,) * count) for count in counts))
    else:
        fitter = MemoryFitter(costs, choice, recompute)
    if stages > pp:  # in sum, the stages of a device hold what Megatron-LM's and torch's warm-up gives it
        shares = ((2 * (stages - stage) - 1) * pp / stages for stage in range(stages))
        fitter.in_flight = [min(ceil(share), model.microbatches) for share in shares]
    settings = fitter.unfitted(kept=1)  # FSDP2 too keeps the head for its backward
    if keeps != "nothing":
        kept = (own.count if keeps == "weights" else own.most_kept for own, _ in settings.blocks(costs))
        settings = settings._replace(kept=tuple(kept))
    return Candidate(costs, layout, choice, settings, simulate(costs, settings))
