"""Finds out whether a model that mixes examples can be given some of a batch's rows.

Accumulating over microbatches is right only if each input either has a row for each example or is the same for all.
A batch's images, a graph's edges or a list of lengths may be neither. Such a batch stays whole.
"""

from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import fx

from shardwright.torch.batch import Batch
from shardwright.torch.capture.families import CLASS_LOSSES, CONVOLUTIONS, ELEMENTWISE_LOSSES, EXPANDS, names
from shardwright.torch.capture.nodes import is_elementwise, op_name, operations, spec, where
from shardwright.torch.capture.rows import RowFlow, Rows
from shardwright.torch.internals import arguments
from shardwright.torch.program import ROWS, facts

# These give every example all of an operand that has no rows.
_BROADCASTING = (CLASS_LOSSES | CONVOLUTIONS | ELEMENTWISE_LOSSES) | names(
    "linear matmul mm bmm addmm baddbmm einsum scaled_dot_product_attention layer_norm rms_norm group_norm batch_norm "
    "cosine_similarity cdist count_labels"
)
_LOOKING_UP = names("index index_select gather embedding")
_SPREADING, _COMPARING = EXPANDS | names("repeat tile"), names("eq ne lt le gt ge")
_FINDING_POSITIONS = names("sort argsort argmax argmin max min topk nonzero cumsum searchsorted")


def why_indivisible(graph: fx.Graph, batch: Batch, flow: RowFlow, has_rows: bool) -> str | None:
    """`has_rows` is false if the trace does not tell which sizes count examples."""
    if batch.rows > 1 and batch.rows in _list_lengths(batch.keywords()):
        return "a list in the batch may have an item for each example"
    sources = {node: facts(node).source for node in graph.find_nodes(op="placeholder") if node.users}
    inputs = {node: flow.batched[source.key] for node, source in sources.items() if source and source.kind == "input"}
    by_example = {node for node, batched in inputs.items() if batched}
    shared = {node for node, batched in inputs.items() if not batched and spec(node).shape}
    if any(ROWS in size.free_symbols for node in shared for size in spec(node).shape):
        return "an input has its examples along another dimension, or several rows for each"
    if shared and not has_rows:
        return "its ops depend on the number of examples, and an input does not have a row for each"
    given = set(inputs)  # what holds an input's own values, and not positions that the model has found
    numbers: set[fx.Node] = set()  # what comes from the examples' numbers alone
    for node in operations(graph):
        operands, name = node.all_input_nodes, op_name(node)
        counts_rows = any(map(flow.counts_rows, operands)) and (name not in _SPREADING or shared.isdisjoint(operands))
        with_rows = counts_rows or not by_example.isdisjoint(operands)
        with_shared, with_given = (not group.isdisjoint(operands) for group in (shared, given))
        if with_rows and with_shared and not _treats_as_weight(node, by_example, numbers, flow):
            return f"{where(node)} pairs the examples with an input that does not have a row for each"
        names_rows = with_given and not numbers.isdisjoint(operands) and name in _COMPARING
        if names_rows or (with_rows and _moves_rows(node, by_example, given, flow)):
            return f"{where(node)} moves values between the examples, to places that the batch names"
        if with_rows or with_shared:
            (by_example if with_rows else shared).add(node)
        if with_given and name not in _FINDING_POSITIONS:
            given.add(node)
        elif (name == "arange" and counts_rows) or (not with_given and not numbers.isdisjoint(operands)):
            numbers.add(node)
    return None


def _list_lengths(value: Any) -> Iterator[int]:
    if isinstance(value, list | tuple):
        yield len(value)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _list_lengths(item)


def _treats_as_weight(
    node: fx.Node, by_example: Collection[fx.Node], numbers: Collection[fx.Node], flow: RowFlow
) -> bool:
    """Whether each example gets all of the op's operand that has no rows."""
    first, *others = node.all_input_nodes
    if op_name(node) in _LOOKING_UP and first not in by_example:  # a table, and each example's own keys
        return all(isinstance(flow.state.get(key), Rows) and key not in numbers for key in others if key in by_example)
    selected = any(not flow.sizes.knows(spec(each).shape) for each in node.all_input_nodes if facts(each).spec)
    broadcasts = is_elementwise(node) or op_name(node) in _BROADCASTING
    return isinstance(flow.state.get(node), Rows) or (broadcasts and not selected)


def _moves_rows(node: fx.Node, by_example: Collection[fx.Node], given: Collection[fx.Node], flow: RowFlow) -> bool:
    """Whether it indexes along the examples by an input's values, which count the rows of the whole batch."""
    name, named = op_name(node), arguments(node)
    if isinstance(flow.state.get(node), Rows):
        return False
    if name == "masked_scatter":
        return named["source"] in by_example
    if name in CLASS_LOSSES:  # whose classes are the examples, as in a contrastive loss
        return named["target"] in given and 1 in flow.row_dims(spec(named["self"]))
    if name == "repeat_interleave":
        return named.get("repeats") in given
    placed: Any = named.get("source", named.get("src"))
    if placed in by_example and named.get("index") in given:
        return named["dim"] % len(spec(placed).shape) in (flow.row_dims(spec(placed)) or [0])
    subject = named.get("self", named.get("weight"))
    if not isinstance(subject, fx.Node) or not facts(subject).spec or not spec(subject).shape:
        return False
    row_dims = flow.row_dims(spec(subject)) or ([0] if subject in by_example else [])
    if name in ("index", "index_put"):
        index = next((index for dim, index in enumerate(named["indices"]) if dim in row_dims), None)
        if index is not None and spec(index).dtype == torch.bool:
            if name == "index":  # its length is known only if another input must be as long
                return flow.sizes.knows(spec(node).shape)
            values = named["values"]  # those that a mask has selected go back to their own rows
            return values in by_example and bool(spec(values).shape) and flow.sizes.knows(spec(values).shape)
        return index in given
    index = named.get("index", named.get("indices"))
    return (
        isinstance(index, fx.Node) and index in given and (named.get("dim") or 0) % len(spec(subject).shape) in row_dims
    )
