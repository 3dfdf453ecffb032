"""Turns measured times into a cluster, with the rates at which the time model predicts those times."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import chain
from math import gcd, sqrt
from statistics import median
from typing import Any

from shardwright.core.cluster import Cluster, Device, Link
from shardwright.core.graph import Work
from shardwright.cost.device_catalogue import cluster_of
from shardwright.cost.gpu_data_sheets import CARDS
from shardwright.cost.time import computing_s

NOISE = 1.2  # devices whose rates are within this factor count as equal
ETHERNET = Link(1.2e9, 1e-4)  # 10 Gbit/s
_RATES = ("fp32_flops_per_s", "half_flops_per_s", "memory_bytes_per_s")
MEASURED = (*_RATES, "fp16_flops_per_s", "op_overhead_s")  # the fields of a device that come from timing it


@dataclass(frozen=True)
class Calibration:
    """A cluster whose figures were measured."""

    cluster: Cluster
    backend: str  # what the links were measured over
    node_sizes: tuple[int, ...]
    assumed: tuple[str, ...]  # the cluster's links that no two ranks had between them

    def to_dict(self) -> dict[str, Any]:
        """A cluster file. Its reader passes over `calibration`, which is for people."""
        about = {"backend": self.backend, "node_sizes": self.node_sizes, "assumed": self.assumed}
        return asdict(self.cluster) | {"calibration": about}


def with_rate(device: Device, rate: str, work: Work, time_s: float) -> Device:
    """Sets one rate so that `work` is predicted to take `time_s`.

    The model adds the time to launch and to load, so the rate is above the plain quotient. It is kept below twice that,
    since what is left of the time is then mostly noise.
    """
    low = (work.moved_bytes if rate == "memory_bytes_per_s" else work.flops) / time_s
    high = 2 * low
    for _ in range(20):
        device = replace(device, **{rate: (middle := sqrt(low * high))})  # type: ignore[arg-type]
        low, high = (middle, high) if computing_s(work, device) > time_s else (low, middle)
    return device


def link_of(small_s: float, large_s: float, large_bytes: int) -> Link:
    """Fits a link to the times of an all but empty message and of a large one."""
    return Link(large_bytes / max(large_s - small_s, large_s / 2), small_s)


def assemble(nodes: Sequence[Sequence[Device]], within: Link | None, between: Link | None, backend: str) -> Calibration:
    """Builds the cluster from each node's devices, in rank order. A link is `None` if it could not be measured."""
    runs = equal_runs(chain.from_iterable(map(_pooled, nodes)), lambda run, device: _alike(_typical(run), device))
    entries = tuple(replace(_typical(run), count=len(run)) for run in runs)
    sizes = tuple(map(len, nodes))
    usual = cluster_of(1, entries[0].name) if entries[0].name in CARDS else None
    assumed = tuple(name for name, link in (("within_node", within), ("between_nodes", between)) if link is None)
    between = between or (usual.between_nodes if usual else ETHERNET)
    within = _rounded_link(within or between)
    # A cluster has one size of node. With this one, no slow link is taken for a fast one.
    return Calibration(Cluster(entries, gcd(*sizes), within, _rounded_link(between)), backend, sizes, assumed)


def equal_runs(devices: Iterable[Device], fits: Callable[[list[Device], Device], bool]) -> list[list[Device]]:
    """Groups each device with those before it if it `fits` them. A cluster's entry is a run of adjacent ranks."""
    runs: list[list[Device]] = []
    for device in devices:
        if runs and fits(runs[-1], device):
            runs[-1].append(device)
        else:
            runs.append([device])
    return runs


def _pooled(node: Sequence[Device]) -> Sequence[Device]:
    """Averages CPU ranks that have equally many threads on one machine, since they differ only by luck."""
    shared = all(device.platform == "cpu" and device.threads == node[0].threads for device in node)
    return [_typical(node)] * len(node) if shared else node


def _alike(one: Device, other: Device) -> bool:
    """Whether two devices count as equal. A small kernel's time is left out: it is the host's, and the noisiest."""
    pairs = {name: sorted((getattr(one, name), getattr(other, name))) for name in (*_RATES, "memory_bytes")}
    close = all(high <= low * (NOISE if name in _RATES else 1.05) for name, (low, high) in pairs.items())
    return close and (one.name, one.threads) == (other.name, other.threads)


def _typical(devices: Sequence[Device]) -> Device:
    names = [name for name in MEASURED if getattr(devices[0], name) is not None]
    figures = {name: _rounded(median(getattr(device, name) for device in devices)) for name in names}
    return replace(devices[0], memory_bytes=min(device.memory_bytes for device in devices), **figures)  # type: ignore[arg-type]


def _rounded_link(link: Link) -> Link:
    return Link(_rounded(link.bytes_per_s), _rounded(link.latency_s))


def _rounded(figure: float) -> float:
    return float(f"{figure:.3g}")
