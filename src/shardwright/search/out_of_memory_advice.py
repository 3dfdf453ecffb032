"""When nothing fits: the smallest changes that would."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from itertools import groupby
from math import log2, prod
from typing import Any, NamedTuple

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.graph import Graph, Parameter
from shardwright.core.mesh import LayerAxes
from shardwright.core.names import size_text
from shardwright.core.workload import Optimizer, Precision, Workload
from shardwright.cost import optimizer
from shardwright.search.mesh_candidates import candidate_meshes
from shardwright.search.mesh_search import GraphAt, MeshSearch
from shardwright.search.pinned_options import Pins

MOST_GROWTH = 4  # of the cluster, or of the one that the parameters alone would need
MOST_COUNTS, COUNTS_PER_DOUBLING = 256, 8  # each that is tried takes a search, which is slow on a large cluster
_MESH_PINS = ("pp", "tp", "dp", "cp", "ep", "state", "shard_degree")
LORA_RANK = 16

GraphsWith = Callable[[Precision, int | None], GraphAt]
"""The model's graphs in a precision, with adapters of a rank or as it is. It may raise an `InputError`."""


class _Change(NamedTuple):
    """Of the options that say how the model is trained. `None` leaves one as it is."""

    lora: int | None = None
    precision: Precision | None = None
    optimizer: Optimizer | None = None

    def __str__(self) -> str:
        return "with " + " ".join(f"--{name} {value}" for name, value in self._asdict().items() if value)


_NO_CHANGE = _Change()


def find_remedy(
    graph_at: GraphAt, cluster: Cluster, workload: Workload, pins: Pins, graphs_with: GraphsWith | None = None
) -> str:
    """Each change that is named went through the search that it will get when the user makes it."""
    whole = graph_at(pins.microbatch or 1, LayerAxes())
    other_graphs = graphs_with and cache(lambda precision, lora: cache(graphs_with(precision, lora)))

    def fits(cluster: Cluster, workload: Workload, pins: Pins, change: _Change = _NO_CHANGE) -> bool:
        if _least_bytes(whole, cluster, workload, change) > cluster.memory_bytes:
            return False
        precision, graphs = change.precision or workload.precision, graph_at
        workload = replace(workload, precision=precision, optimizer=change.optimizer or workload.optimizer)
        with suppress(InputError):  # the change does not go with the rest
            if change.precision or change.lora:
                if other_graphs is None:
                    return False
                graphs = other_graphs(precision, change.lora)
            return MeshSearch(graphs, graphs, cluster, workload, pins).finds_room()
        return False

    for change, changed in _other_pins(pins):
        if fits(cluster, workload, changed):
            return f"It would fit {change}."
    # Which of these costs less is the user's to say.
    changes = []
    for ladder in _training_changes(whole, workload):
        if found := next((change for change in ladder if fits(cluster, workload, pins, change)), None):
            changes.append(str(found))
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


def _training_changes(graph: Graph, workload: Workload) -> list[list[_Change]]:
    """For the same optimizer, for Adafactor and for LoRA: the smallest change first."""
    precisions: list[Precision] = []
    if any(_in_16_bits(parameter).size_bytes < parameter.size_bytes for parameter in graph.parameters.values()):
        precisions = ["bf16", "bf16-true"] if workload.precision == "fp32" else ["bf16-true"]
    precisions = [] if workload.precision == "bf16-true" else precisions
    same = [_Change(precision=precision) for precision in precisions]
    if workload.optimizer == "adamw":
        same = [_Change(optimizer="adamw-fused"), *same, *(each._replace(optimizer="adamw-fused") for each in same)]
    # Autocast saves only activations, and each precision that is tried takes a capture.
    lighter = [None, *precisions[-1:]]
    adafactor = [_Change(precision=precision, optimizer="adafactor") for precision in lighter]
    lora = [_Change(LORA_RANK, precision) for precision in lighter]
    return [same, adafactor if optimizer.keeps_moments(workload.optimizer) else [], lora]


def _without(*names: str) -> str:
    return "without " + " and ".join(f"--{name.replace('_', '-')}" for name in names) if names else ""


def _least_bytes(graph: Graph, cluster: Cluster, workload: Workload, change: _Change = _NO_CHANGE) -> int:
    """What the devices hold together during the update, however the model is split. `graph` is before the change.

    Neither 16-bit copies of the weights nor fp32 sums of 16-bit gradients count, since FSDP need not keep them.
    """
    parameters, name = list(graph.parameters.values()), change.optimizer or workload.optimizer
    if change.precision == "bf16-true":
        parameters = list(map(_in_16_bits, parameters))
    trained = [] if change.lora else [parameter for parameter in parameters if parameter.trained]
    weight_bytes = sum(parameter.size_bytes for parameter in parameters)
    training_bytes = sum(parameter.size_bytes + optimizer.state_bytes(parameter, name) for parameter in trained)
    return weight_bytes + training_bytes + optimizer.scratch_bytes(trained, name, cluster.platform)


def _in_16_bits(parameter: Parameter) -> Parameter:
    return replace(parameter, size_bytes=min(parameter.size_bytes, 2 * prod(parameter.shape)))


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
