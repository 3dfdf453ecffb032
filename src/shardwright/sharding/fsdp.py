"""Adds FSDP axes to partition specs. Shapes are enough for that, but under XLA the graph can give better ones."""

from collections.abc import Collection, Mapping

from shardwright.core.dimension_relations import Relations
from shardwright.core.mesh import Mesh
from shardwright.core.param_tree import ParamTree
from shardwright.core.partition_specs import Spec, axes_of, names_in, padded, parse_axes
from shardwright.sharding.op_propagation import parameter_values
from shardwright.sharding.region_selection_ilp import REPLICATED_SHARE


def with_fsdp(
    tree: ParamTree,
    specs: Mapping[str, Spec],
    axes: tuple[str, ...],
    mesh: Mesh,
    allowed: Mapping[str, Collection[int]] | None = None,
) -> dict[str, Spec]:
    """Adds the axes to each tensor's largest dimension that they divide, preferring one that is not sharded yet.

    Vectors are gathered one by one for little gain, so they stay replicated while they are a small share of the model.
    `allowed` has the only dimensions that may be split, for some of the tensors.
    """
    vector_bytes = sum(tensor.size_bytes for tensor in tree if len(tensor.shape) == 1 and not tensor.tied_to)
    least_rank = 1 if vector_bytes * mesh.degree(*axes) > REPLICATED_SHARE * tree.size_bytes * 2 else 2
    result = {}
    for tensor in tree:
        spec = list(padded(specs.get(tensor.name, ()), len(tensor.shape)))
        for axis in [axes, *((one,) for one in axes if len(axes) > 1)] if len(spec) >= least_rank else ():
            if set(axis).isdisjoint(axes_of(tuple(spec))):
                fitting = [
                    (spec[dim] is None, size, -dim)
                    for dim, size in enumerate(tensor.shape)
                    if size > 1 and size % mesh.degree(*names_in(spec[dim]), *axis) == 0
                    if not allowed or dim in allowed.get(tensor.name, [dim])
                ]
                if fitting:
                    dim = -max(fitting)[2]
                    spec[dim] = parse_axes((*names_in(spec[dim]), *axis))
        result[tensor.name] = tuple(spec) if any(spec) else ()
    return result


def non_propagating_dims(graph: Relations, degree: int) -> dict[str, list[int]]:
    """The dimensions whose sharding XLA keeps off the activations: an embedding's rows, and none of a small addend.

    XLA propagates a sharding of an embedding's width to the activations, in place of the batch's. It then all-reduces
    activations rather than gather weights, which is cheaper for a small batch and far dearer for a large one.
    """
    source = {value: name for name, value in graph.parameters.items()}  # also of casts, transposes and layers
    tables: dict[str, list[int]] = {}
    multiplied: set[str] = set()
    for op in graph.ops:
        arrays = [value for value in op.operands if graph.values[value].shape]
        if op.lookup and op.operands[0] in source:
            tables[source[op.operands[0]]] = [each.dims[0] or 0 for each in op.strategies or () if each.sums]
        elif op.flops:
            multiplied.update(source[value] for value in arrays if value in source)
        elif len(arrays) == 1 and arrays[0] in source:
            source.update(dict.fromkeys(op.results, source[arrays[0]]))
    values = parameter_values(graph)
    allowed = {
        name: dims for name, dims in tables.items() if any(values[name].shape[dim] % degree == 0 for dim in dims)
    }
    others = [name for name in values if name not in allowed and name not in multiplied]
    total_bytes = sum(value.size_bytes for value in values.values())
    if sum(values[name].size_bytes for name in others) < REPLICATED_SHARE * total_bytes:
        allowed |= {name: [] for name in others}
    return allowed
