"""Finds the weights of a mixture's experts from how the model uses them, and the dimension that counts the experts."""

from collections.abc import Callable

from shardwright.core.dimension_relations import Relations
from shardwright.sharding.tensor_parallel_regions import Region, Regions

_CHOOSING = ("top_k", "topk", "approx_top_k", "argmax", "sort", "argsort")
_GROUPED = ("ragged_dot", "grouped_mm")


def find_experts(graph: Relations, regions_of_degree: Callable[[int], Regions]) -> dict[str, int]:
    """A stack of matrices holds experts if a router chooses among as many things, or weighs each of them.

    Layers may be stacked too, and so may attention heads. A bias goes with its matrices.
    """
    counts = {size for op in graph.ops if op.kind in _CHOOSING for size in graph.values[op.operands[0]].shape[-1:]}
    scanned = {op.operands[0] for op in graph.ops if op.kind == "scan_read"}
    names = {value: name for name, value in graph.parameters.items()}
    dims = {value: range(int(value in scanned), len(graph.values[value].shape)) for value in names}
    found: dict[str, int] = {}
    candidates = [(value, dim) for value in names if len(dims[value]) == 3 for dim in dims[value]]
    for value, dim in candidates:
        shape = graph.values[value].shape
        is_chosen, may_be_weighed = shape[dim] in counts, dim == dims[value][0] and shape[dim] <= min(shape[-2:])
        if names[value] in found or shape[dim] == 1 or not (is_chosen or may_be_weighed):
            continue
        regions = regions_of_degree(next(n for n in range(2, shape[dim] + 1) if shape[dim] % n == 0))
        if (region := regions.of(value, dim)) is None:
            continue
        along = {each: shard.dim for each, shard in region.shards.items() if each in names}
        vectors = {each: its for each, its in along.items() if len(dims[each]) == 2}
        has_router = is_chosen or any(its == dims[each][-1] for each, its in vectors.items())
        if has_router and _multiplies_apart(regions, region, sum(len(dims[each]) == 3 for each in along)):
            found |= {names[value]: dim} | {names[each]: its for each, its in vectors.items() if its == dims[each][0]}
    return found


def _multiplies_apart(regions: Regions, region: Region, stacks: int) -> bool:
    """Whether products take the region's stacks of matrices, with no attention between those of the forward pass."""
    ops, activations = regions.graph.ops, regions.propagator.activations
    if any(kind in ops[index].kind for index, _ in region.boundary for kind in _GROUPED):
        return True
    for index in sorted(index for index in region.choices if ops[index].flops):
        if not activations.issuperset(ops[index].operands[:2]):
            stacks -= max(len(regions.graph.values[each].shape) for each in set(ops[index].operands) - activations) > 2
        elif None not in region.choices[index].strategy.dims:
            return False
        if not stacks:
            return True
    return False
