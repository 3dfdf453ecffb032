"""The split that needs the least memory, for when the splits that were balanced for time do not fit."""

from collections.abc import Sequence
from dataclasses import replace

from shardwright.pipeline.balancer import Balancer, Layout, Outlook
from shardwright.pipeline.performance_model import PerformanceModel
from shardwright.search.evaluator import Candidate, Evaluator

ROUNDS = 4


def squeeze(evaluator: Evaluator, balancer: Balancer, placement: Sequence[int]) -> Candidate | None:
    """The tables leave out temporaries, which differ by device. So each round's simulated peaks correct the next."""
    outlook = Outlook(evaluator.pins.recompute, evaluator.pins.schedule == "gpipe", lag=0)
    starved, aside = _starved(balancer.problem), Evaluator(evaluator.pins)
    unforeseen_bytes = [0.0] * len(balancer.capacities)
    fullness: dict[Layout, float] = {}
    for _ in range(ROUNDS):
        layout = balancer.leanest(placement, outlook, unforeseen_bytes)
        if layout is None or layout in fullness:
            break
        peaks = aside.thoroughly(aside.stage(starved, layout), layout, briefly=True).estimate.peak_bytes
        fullness[layout] = max(peak / capacity for peak, capacity in zip(peaks, balancer.capacities, strict=True))
        unforeseen_bytes = [peak - own for peak, own in zip(peaks, balancer.least_bytes(layout, outlook), strict=True)]
    best = min(fullness, key=fullness.__getitem__, default=None)
    return best and evaluator.thoroughly(evaluator.stage(balancer.problem, best), best)


def _starved(problem: PerformanceModel) -> PerformanceModel:
    """A device with room spends it on speed. Without any, its peak is the least that it needs."""
    devices = tuple(replace(kind, memory_bytes=1) for kind in problem.cluster.devices)
    return replace(problem, cluster=replace(problem.cluster, devices=devices))
