"""When nothing fits: the smallest changes that would."""

from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from math import log2
from typing import Any

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.graph import Graph
from shardwright.core.names import size_text
from shardwright.core.workload import Workload
from shardwright.cost import optimizer
from shardwright.search.mesh_candidates import candidate_meshes
from shardwright.search.mesh_search import GraphAt, MeshSearch
from shardwright.search.pinned_options import Pins

MOST_GROWTH = 4  # of the cluster, or of the one that the parameters alone would need
MOST_COUNTS, COUNTS_PER_DOUBLING = 256, 8  # each that is tried takes a search, which is slow on a large cluster
_MESH_PINS = ("pp", "tp", "dp", "state")


def find_remedy(graph_at: GraphAt, cluster: Cluster, workload: Workload, pins: Pins) -> str:
    """Each change that is named went through the search that it will get when the user makes it."""
    whole = graph_at(pins.microbatch or 1, 1)

    def fits(cluster: Cluster, workload: Workload, pins: Pins) -> bool:
        if _least_bytes(whole, cluster, workload) <= cluster.memory_bytes:
            with suppress(InputError):  # the change does not go with the rest
                return MeshSearch(graph_at, graph_at, cluster, workload, pins).finds_room()
        return False

    for change, changed in _other_pins(pins):
        if fits(cluster, workload, changed):
            return f"It would fit {change}."
    # Which of these costs less is the user's to say.
    changes = []
    if workload.optimizer == "adamw" and fits(cluster, replace(workload, optimizer="adafactor"), pins):
        changes.append("with --optimizer adafactor")
    freer = replace(pins, pp=None, stages=None)
    larger = _larger_clusters(cluster, _least_bytes(whole, cluster, workload), workload, freer)
    for skipped, tried in _strides(len(larger)):
        if fits(larger[tried], workload, freer):
            fewest = larger[bisect_left(larger, True, skipped, tried, key=lambda each: fits(each, workload, freer))]
            dropped = _without(*(name for name in ("pp", "stages") if getattr(pins, name)))
            changes.append(f"on {fewest.size} such devices at the same batch {dropped}".strip())
            break
    if changes:
        return f"It would fit {', or '.join(changes)}."
    name, parameter = max(whole.parameters.items(), key=lambda item: item[1].size_bytes)
    if parameter.size_bytes + optimizer.gradient_bytes(parameter) > max(kind.memory_bytes for kind in cluster.devices):
        sizes = size_text(parameter.size_bytes), size_text(optimizer.gradient_bytes(parameter))
        return f"No pipeline fits: {name} alone takes {sizes[0]}, and its gradient {sizes[1]}."
    tried_too = f", and nor are {larger[-1].size} such devices" if larger else ""
    return f"Changing one option is not enough to make it fit{tried_too}."


def _other_pins(pins: Pins) -> Iterator[tuple[str, Pins]]:
    """The least costly first."""
    if pins.schedule == "async":
        yield "with --schedule async-predict", replace(pins, schedule="async-predict")
    of_mesh = tuple(name for name in _MESH_PINS if getattr(pins, name) and not pins.stages)
    for names in of_mesh, ("schedule",), ("stages_per_device",), ("split",), ("stages",), ("recompute",):
        if any(getattr(pins, name) for name in names):
            freed: dict[str, Any] = dict.fromkeys(names)
            yield _without(*names), replace(pins, **freed)
    microbatch = pins.microbatch or 1
    while microbatch := microbatch // 2:
        yield f"with --microbatch {microbatch}", replace(pins, microbatch=microbatch)


def _without(*names: str) -> str:
    return "without " + " and ".join(f"--{name.replace('_', '-')}" for name in names) if names else ""


def _least_bytes(graph: Graph, cluster: Cluster, workload: Workload) -> int:
    """What the devices hold together during the update, however the model is split."""
    parameters = list(graph.parameters.values())
    resident_bytes = sum(optimizer.resident_bytes(parameter, workload.optimizer) for parameter in parameters)
    return resident_bytes + optimizer.update_bytes(parameters, workload.optimizer, cluster.platform)


def _larger_clusters(cluster: Cluster, least_bytes: int, workload: Workload, pins: Pins) -> list[Cluster]:
    """Those that could do: any count up to two nodes, and then whole nodes."""
    if len(cluster.devices) > 1 or cluster.platform == "cpu":  # more processes would share the same memory
        return []
    [kind], node, found = cluster.devices, cluster.devices_per_node, []
    fewest = max(cluster.size + 1, -(-least_bytes // kind.memory_bytes))
    for count in range(fewest, MOST_GROWTH * max(fewest - 1, node) + 1):
        if count <= 2 * node or count % node == 0:
            with suppress(InputError):  # the pins cannot lay it out
                larger = replace(cluster, devices=(replace(kind, count=count),))
                candidate_meshes(larger, workload, pins)
                found.append(larger)
    return found if len(found) <= MOST_COUNTS else _roundest(found)


def _roundest(clusters: list[Cluster]) -> list[Cluster]:
    """Of each few that are about as large, the one whose size halves most often, since that has the most meshes."""
    alike = groupby(clusters, lambda each: int(COUNTS_PER_DOUBLING * log2(each.size)))
    return [max(group, key=lambda each: each.size & -each.size) for _, group in alike]


def _strides(count: int) -> Iterator[tuple[int, int]]:
    """The first index that was skipped, and the next to try: 0, 1, 3, 7 and so on, since the answer is mostly near."""
    skipped = 0
    while skipped < count:
        tried = min(max(2 * skipped - 1, 0), count - 1)
        yield skipped, tried
        skipped = tried + 1
