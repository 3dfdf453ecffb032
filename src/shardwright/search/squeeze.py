"""The split that needs the least memory, for when the splits that were balanced for time do not fit."""

from collections.abc import Sequence
from dataclasses import replace

from shardwright.pipeline.layouts import Balancer, Layout, Outlook
from shardwright.pipeline.problem import Problem
from shardwright.search.judge import Candidate, Judge

ROUNDS = 4


def squeeze(judge: Judge, balancer: Balancer, placement: Sequence[int]) -> Candidate | None:
    """The tables leave out temporaries, which differ by device. So each round's simulated peaks correct the next."""
    outlook = Outlook(judge.pins.recompute, judge.pins.schedule == "gpipe", lag=0)
    starved, aside = _starved(balancer.problem), Judge(judge.pins)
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
    return best and judge.thoroughly(judge.stage(balancer.problem, best), best)


def _starved(problem: Problem) -> Problem:
    """A device with room spends it on speed. Without any, its peak is the least that it needs."""
    devices = tuple(replace(kind, memory_bytes=1) for kind in problem.cluster.devices)
    return replace(problem, cluster=replace(problem.cluster, devices=devices))
