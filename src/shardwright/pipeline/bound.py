"""A step time that no split can beat, at one microbatch size."""

from shardwright.cost.time import step_overhead_s
from shardwright.pipeline.performance_model import PerformanceModel


def lower_bound_s(problem: PerformanceModel, recomputes_all: bool) -> float:
    """The larger of all the work spread perfectly, and one microbatch's way to the loss and back."""
    graph, kinds = problem.graph, problem.cluster.devices
    works_s, trips_s = [], []
    for kind in kinds:
        times, replays_s = problem.times(kind), problem.replays_s(kind, recomputes_all)
        passes_s = list(zip(times.forward_s, times.backward_s, replays_s, times.weight_s, strict=True))
        works_s.append([*(problem.microbatches * sum(each) for each in passes_s), *times.update_s.values()])
        trips_s.append([forward_s + backward_s for forward_s, backward_s, _, _ in passes_s])

    # The busiest device takes at least any weighted mean of the devices' times. Weigh each by its speed.
    speeds = [1 / (sum(work_s) or 1.0) for work_s in works_s]
    weighted = sum(min(map(float.__mul__, speeds, map(float, each))) for each in zip(*works_s, strict=True))
    spread_s = weighted / sum(speed * kind.count for speed, kind in zip(speeds, kinds, strict=True))

    path_s: list[float] = []
    for op, each in zip(graph.ops, zip(*trips_s, strict=True), strict=True):
        path_s.append(min(each) + max((path_s[operand] for operand in op.inputs), default=0.0))
    return max(spread_s, path_s[graph.loss]) + min(map(step_overhead_s, kinds))
