"""The collectives that one training step takes under some specs."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

from shardwright.core.check_findings import Traffic
from shardwright.core.dimension_relations import Relations
from shardwright.core.partition_specs import Mesh, Roles, Spec, axes_of, degree, names_in
from shardwright.core.placement import Shard
from shardwright.cost.time import ring_bytes
from shardwright.sharding.dimension_groups import Regions
from shardwright.sharding.op_propagation import Follower
from shardwright.sharding.propagation import Collective, runtime_collectives
from shardwright.sharding.xla_partitioner import xla_collectives, xla_layouts


def batch_shares(graph: Relations, replicas: int) -> dict[int, float]:
    """What one replica has of each value that has the examples."""
    if replicas == 1:
        return {}
    if graph.compiled:  # the backward pass starts from a scalar, so the examples must be followed in both directions
        layouts = xla_layouts(graph, {}, {"data": replicas}, ("data",))
        return {value: 1 / replicas for value, layout in enumerate(layouts) if any(layout)}
    found = dict.fromkeys(graph.inputs, 0)  # along which dimension
    for op in graph.ops:
        for strategy in op.strategies or ():
            if any(
                value in found and found[value] == dim for value, dim in zip(op.operands, strategy.dims, strict=False)
            ):
                pairs = zip(op.results, strategy.dims[len(op.operands) :], strict=True)
                found |= {value: dim for value, dim in pairs if dim is not None and value not in found}
    return dict.fromkeys(found, 1 / replicas)


def price(
    regions_at: Callable[[int], Regions],
    graph: Relations,
    specs: Mapping[str, Spec],
    mesh: Mesh,
    roles: Roles,
    batch_share: Mapping[int, float],
) -> Traffic:
    if graph.compiled:
        found = list(xla_collectives(graph, xla_layouts(graph, specs, mesh, roles.data + roles.fsdp)))
    else:
        found = [*_of_weights(graph, specs, mesh, roles)]
        found += _of_activations(regions_at, graph, _model_splits(graph, specs, mesh, roles), mesh, batch_share)
    counts: Counter[str] = Counter()
    sent_bytes = 0.0
    for (kind, size_bytes, repeats), ranks in found:
        counts[kind] += repeats
        sent_bytes += repeats * ring_bytes(kind, size_bytes, ranks)
    return Traffic(dict(sorted(counts.items())), round(sent_bytes))


def _of_activations(
    regions_at: Callable[[int], Regions],
    graph: Relations,
    splits: Mapping[tuple[str, ...], Mapping[str, int]],
    mesh: Mesh,
    batch_share: Mapping[int, float],
) -> Iterator[tuple[Collective, int]]:
    """Each group of model axes is priced by itself, on one replica's share of the batch."""
    values = [v._replace(size_bytes=int(v.size_bytes * batch_share.get(at, 1))) for at, v in enumerate(graph.values)]
    for axes, dims in splits.items():
        parts = degree(axes, mesh)
        shards: dict[str, Shard] = {}
        for name, dim in dims.items():
            if region := regions_at(parts).of(graph.parameters[name], dim):
                shards[name] = region.shards[graph.parameters[name]]
        for collective in runtime_collectives(Follower(replace(graph, values=values), parts), shards):
            yield collective, parts


def _model_splits(
    graph: Relations, specs: Mapping[str, Spec], mesh: Mesh, roles: Roles
) -> dict[tuple[str, ...], dict[str, int]]:
    splits: dict[tuple[str, ...], dict[str, int]] = defaultdict(dict)
    for name, value in graph.parameters.items():
        for dim, entry in enumerate(specs.get(name, ())[: len(graph.values[value].shape)]):
            if axes := tuple(axis for axis in names_in(entry) if axis in roles.model and mesh[axis] > 1):
                splits[axes][name] = dim
    return splits


def _of_weights(
    graph: Relations, specs: Mapping[str, Spec], mesh: Mesh, roles: Roles
) -> Iterator[tuple[Collective, int]]:
    """A weight that is split over the batch's axes is gathered for each pass. Gradients are summed over all of them."""
    for name, value in graph.parameters.items():
        used = axes_of(specs.get(name, ()))
        size_bytes = graph.values[value].size_bytes // degree(tuple(a for a in used if a in roles.model), mesh)
        shards = degree(tuple(axis for axis in roles.data + roles.fsdp if axis in used), mesh)
        replicas = degree(roles.data + roles.fsdp, mesh) // shards
        trained = graph.values[value].differentiable
        if shards > 1:
            yield Collective("all-gather", size_bytes, 2), shards
            yield from [(Collective("reduce-scatter", size_bytes), shards)] * trained
        if replicas > 1 and trained:
            yield Collective("all-reduce", size_bytes // shards), replicas
