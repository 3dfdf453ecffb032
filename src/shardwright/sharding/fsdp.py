"""Fully sharded specs. Shapes are enough for them, though under XLA the graph shows a second choice."""

from collections.abc import Collection, Mapping

from shardwright.core.dimension_relations import Relations
from shardwright.core.param_tree import ParamTree
from shardwright.core.partition_specs import Mesh, Spec, degree, names_in, padded, parse_axes
from shardwright.sharding.ilp_solver import REPLICATED_SHARE


def with_fsdp(
    tree: ParamTree,
    specs: Mapping[str, Spec],
    axes: tuple[str, ...],
    mesh: Mesh,
    allowed: Mapping[str, Collection[int]] | None = None,
) -> dict[str, Spec]:
    """Adds the axes to each tensor's largest dimension that they divide, a whole one if there is one.

    Vectors are gathered one by one for little gain, so they stay whole while they are a small share of the model.
    `allowed` has the only dimensions that may be split, for some of the tensors.
    """
    vector_bytes = sum(tensor.size_bytes for tensor in tree if len(tensor.shape) == 1 and not tensor.tied_to)
    least_rank = 1 if vector_bytes * degree(axes, mesh) > REPLICATED_SHARE * tree.size_bytes * 2 else 2
    result = {}
    for tensor in tree:
        spec = list(padded(specs.get(tensor.name, ()), len(tensor.shape)))
        for axis in [axes, *((one,) for one in axes if len(axes) > 1)] if len(spec) >= least_rank else ():
            if set(axis).isdisjoint(name for entry in spec for name in names_in(entry)):
                fitting = [
                    (spec[dim] is None, size, -dim)
                    for dim, size in enumerate(tensor.shape)
                    if size > 1 and size % (degree(spec[dim], mesh) * degree(axis, mesh)) == 0
                    if not allowed or dim in allowed.get(tensor.name, [dim])
                ]
                if fitting:
                    dim = -max(fitting)[2]
                    spec[dim] = parse_axes((*names_in(spec[dim]), *axis))
        result[tensor.name] = tuple(spec) if any(spec) else ()
    return result


def quiet_dims(graph: Relations, parts: int) -> dict[str, list[int]]:
    """Dimensions that keep a split to their parameter: a table's rows, and none of a small term such as positions.

    XLA passes a split of a table's width on to the activations, in place of the batch's. It then sums activations
    rather than gather weights, which is cheaper for a small batch and far dearer for a large one.
    """
    source = {value: name for name, value in graph.parameters.items()}  # also of casts, transposes and layers
    tables: dict[str, list[int]] = {}
    multiplied: set[str] = set()
    for op in graph.ops:
        arrays = [value for value in op.operands if graph.values[value].shape]
        if op.lookup and op.operands[0] in source:
            tables[source[op.operands[0]]] = [
                strategy.dims[0] or 0 for strategy in op.strategies or () if strategy.sums
            ]
        elif op.flops:
            multiplied.update(source[value] for value in arrays if value in source)
        elif len(arrays) == 1 and arrays[0] in source:
            source.update(dict.fromkeys(op.results, source[arrays[0]]))
    values = {name: graph.values[value] for name, value in graph.parameters.items()}
    quiet = {name: dims for name, dims in tables.items() if any(values[name].shape[dim] % parts == 0 for dim in dims)}
    others = [name for name in values if name not in quiet and name not in multiplied]
    total_bytes = sum(value.size_bytes for value in values.values())
    if sum(values[name].size_bytes for name in others) < REPLICATED_SHARE * total_bytes:
        quiet |= {name: [] for name in others}
    return quiet
