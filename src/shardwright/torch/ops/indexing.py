"""Ops that read or write at the places that a tensor names: embeddings, indexing, gathers and scatters."""

from typing import Any

import sympy
import torch
from torch import fx

from shardwright.core.graph import Work
from shardwright.torch.internals import arguments
from shardwright.torch.kernels import vocabulary
from shardwright.torch.nodes import contiguous, ndim, spec
from shardwright.torch.ops.cost_types import Cost, CostQuery
from shardwright.torch.ops.factors import WHOLE, Factor, OpCall, all_but, all_but_last, no_factors, trailing
from shardwright.torch.ops.registry import Indexing, Trait, register
from shardwright.torch.ops.sharded_op import ShardedOp
from shardwright.torch.program import Product, facts

aten = torch.ops.aten


def _embedding(call: OpCall) -> list[Factor]:
    if call.named["scale_grad_by_freq"]:
        return []
    tokens = call.named["indices"]
    places = range(ndim(tokens))
    terms = [(call.first, ("token", "width")), (tokens, places)]
    factors = call.factors(terms, [*places, "width"], {"token": {"vocabulary": True}})
    usual = not call.named["sparse"] and bool(spec(call.first).shape[0].is_Integer)
    return [factor._replace(shardable=usual) for factor in factors]


def _local_embedding(op: ShardedOp) -> fx.Node:
    """With a stretch of the vocabulary, a rank looks up its own tokens and has zeros for the others."""
    local, named = op.local, arguments(op.local)
    if not op.strategy.sums:
        return local
    start, stop, _ = stretch = op.stretch(op.whole.args[0])
    tokens, padding = named["indices"], named["padding_idx"]
    with local.graph.inserting_before(local):
        absent = op.add(vocabulary.elsewhere, tokens, *stretch, spec=spec(tokens)._replace(dtype=torch.bool))
        own = op.add(vocabulary.own_tokens, tokens, absent, start, spec=spec(tokens))
    local.args, local.kwargs = (named["weight"], own, padding - start if start <= padding < stop else -1), {}
    column = contiguous((*spec(tokens).shape, sympy.S.One), spec(absent))
    absent = op.add(aten.unsqueeze.default, absent, -1, spec=column, view=True)
    return op.completed(op.add(aten.masked_fill.Scalar, local, absent, 0))


def _lookup_product(node: fx.Node, weight: fx.Node) -> Product | None:
    """Adding row by row into a 16-bit gradient would round more than torch does."""
    named = arguments(node)
    usual = spec(node).dtype in (torch.float32, torch.float64) and not (named["sparse"] or named["scale_grad_by_freq"])
    return Product("lookup", named["indices"], weight, named["padding_idx"]) if usual else None


def _lookup_cost(query: CostQuery) -> Cost | None:
    """The cost of the runtime's own lookup, which adds straight into the weight's gradient."""
    size_bytes = query.result.size_bytes
    cost = Cost(Work(0, 2 * size_bytes, 1), Work(kernels=2), saves=(1,), weight=Work(0, 3 * size_bytes, 2))
    return cost if facts(query.node).product else None


def is_mask(index: Any) -> bool:
    return index is not None and spec(index).dtype == torch.bool


def _subscripts(call: OpCall) -> Indexing:
    """A mask covers as many dimensions as it has."""
    by_dim = [index for index in call.named["indices"] for _ in range(ndim(index) if is_mask(index) else 1)]
    return Indexing(call.first, {dim: index for dim, index in enumerate(by_dim) if index}, call.named.get("values"))


def _index(call: OpCall) -> list[Factor]:
    """In `table[indices]`, the indices' broadcast dimensions take the place of those that they index."""
    table, indices, written = _subscripts(call)
    labels = all_but(indices, ndim(table))
    positions = [index for index in indices.values() if not is_mask(index)]
    places: list[Any] = [("place", at) for at in range(max(1 if is_mask(i) else ndim(i) for i in indices.values()))]
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0  # indices that lie apart go to the front
    kept = [label for label in labels if label is not None]
    selected = [*kept[:first], *places, *kept[first:]]
    if written is not None:
        written_labels = [None if label in places else label for label in selected]
        return call.factors([(table, labels), *trailing([written], written_labels)], labels)
    if any(map(is_mask, indices.values())):  # which broadcasts with the others along the last of those dimensions
        selected[first + len(places) - 1] = places[-1] = None
    terms = [(table, labels), *trailing(positions, places)]
    return call.factors(terms, selected, dict.fromkeys(places, WHOLE))


def _one_subscript(call: OpCall) -> Indexing:
    written = call.named.get("source", call.named.get("src", call.named.get("value")))
    return Indexing(call.first, dict.fromkeys(call.dims(ndim(call.first)), call.named["index"]), written)


def _scatter(call: OpCall) -> Indexing:
    """A source of which only the start is used is not described."""
    table, indices, written = _one_subscript(call)
    fits = not isinstance(written, fx.Node) or spec(written).shape == spec(call.named["index"]).shape
    return Indexing(table, indices if fits else {}, written)


def _index_along(call: OpCall) -> list[Factor]:
    """The index is a vector of positions along one dimension."""
    table, indices, written = _one_subscript(call)
    labels = all_but(indices, ndim(table))
    result = labels if written is not None else ["place" if label is None else label for label in labels]
    places = [(call.named["index"], ["place"])] if written is None else []
    return call.factors([(table, labels), (written, labels), *places], result, {"place": WHOLE})


def _gather(call: OpCall) -> list[Factor]:
    """An index for each entry. Only `take_along_dim` broadcasts: the others use the start of a longer operand."""
    rank, dims = ndim(call.first), call.dims(ndim(call.first))
    if any(ndim(each) != rank for each in (*call.operands, call.node)):
        return []
    sizes = zip(*(call.sizes.shape(spec(each).shape) for each in call.operands), strict=True)
    uneven = [dim for dim, own in enumerate(sizes) if len(set(own)) > 1 and call.name != "take_along_dim"]
    labels = all_but([*dims, *uneven], rank)
    if "scatter" in call.name or len(dims) > 1:
        return call.factors([(each, labels) for each in call.operands], labels)
    result = ["place" if dim in dims else label for dim, label in enumerate(labels)]
    return call.factors([(call.first, labels), (call.named.get("index", call.args[1]), result)], result)


def _select_scatter(call: OpCall) -> list[Factor]:
    labels = all_but(call.dims(ndim(call.first)), ndim(call.first))
    return call.factors([(call.first, labels), (call.args[1], [dim for dim in labels if dim is not None])], labels)


def _masked_select(call: OpCall) -> Indexing:
    """The mask may be broadcast. A table that is broadcast is not described."""
    table, mask = call.args
    own, masked = (call.sizes.shape(spec(each).shape) for each in call.args)
    dims = {dim: size for dim, size in enumerate(masked, len(own) - len(masked)) if size != 1}
    return Indexing(table, dict.fromkeys(dims, mask) if all(dim >= 0 and own[dim] > 1 for dim in dims) else {})


def _each_key(call: OpCall) -> list[Factor]:
    """Every entry of one operand is looked up in all of the other, or in its own row of that for `searchsorted`."""
    table, keys = call.args[:2] if call.name in ("take", "searchsorted") else reversed(call.args[:2])
    labels = range(ndim(call.node))
    return call.factors([(keys, labels), (table, labels[: ndim(table) - 1] if "sorted" in call.name else ())], labels)


register(
    "embedding",
    _embedding,
    Trait.LOOKUP | Trait.OWN_GRADIENT,
    _local_embedding,
    cost=_lookup_cost,
    product=_lookup_product,
)
register("embedding_bag", traits=Trait.OWN_GRADIENT)
register("index", _index, Trait.LOOKUP | Trait.REARRANGES, indexing=_subscripts)
register("index_put", _index, Trait.UNSHARDED, indexing=_subscripts)
register("index_select", _index_along, Trait.LOOKUP | Trait.REARRANGES, indexing=_one_subscript)
register("index_add index_copy index_fill index_reduce", _index_along, Trait.UNSHARDED, indexing=_one_subscript)
register("gather", _gather, Trait.UNSHARDED | Trait.LOOKUP)
register("take_along_dim slice_scatter", _gather, Trait.UNSHARDED)
register("scatter scatter_add scatter_reduce", _gather, Trait.UNSHARDED, indexing=_scatter)
register("select_scatter", _select_scatter)
register("masked_select", no_factors, indexing=_masked_select)
register("masked_scatter", no_factors)
register("nonzero nonzero_numpy argwhere where.default", no_factors, Trait.FINDS_POSITIONS)
register("searchsorted", _each_key, Trait.UNSHARDED | Trait.FINDS_POSITIONS)
register("take bucketize isin", _each_key, Trait.UNSHARDED)
register("one_hot", lambda call: all_but_last(0)(call) if call.named["num_classes"] != -1 else [], Trait.UNSHARDED)
