"""Finds out whether a model that mixes examples can be given some of a batch's rows.

Accumulating over microbatches is right only if each input either has a row for each example or is the same for all.
A batch's images, a graph's edges or a list of lengths may be neither. Such a batch stays whole.
"""

from collections.abc import Collection
from typing import Any

from torch import fx

from shardwright.torch.analysis.dimension_flow import DimensionFlow, Layout
from shardwright.torch.internals import arguments
from shardwright.torch.nodes import ndim, op_name, operations, spec, where
from shardwright.torch.ops import Trait, has
from shardwright.torch.ops.indexing import is_mask
from shardwright.torch.program import ROWS, Signature, facts


def why_indivisible(graph: fx.Graph, signature: Signature, flow: DimensionFlow) -> str | None:
    if signature.traced[ROWS] > 1 and signature.traced[ROWS] in signature.list_lengths:
        return "a list in the batch may have an item for each example"
    sources = {node: facts(node).source for node in graph.find_nodes(op="placeholder") if node.users}
    inputs = {node: its.key in flow.inputs for node, its in sources.items() if its and its.kind == "input"}
    by_example = {node for node, batched in inputs.items() if batched}
    shared = {node for node, batched in inputs.items() if not batched and spec(node).shape}
    if any(ROWS in size.free_symbols for node in shared for size in spec(node).shape):
        return "an input has its examples along another dimension, or several rows for each"
    if shared and not signature.has_rows:
        return "its ops depend on the number of examples, and an input does not have a row for each"
    return _op_that_needs_all_rows(graph, flow, by_example, shared, set(inputs))


def _op_that_needs_all_rows(
    graph: fx.Graph, flow: DimensionFlow, by_example: set[fx.Node], shared: set[fx.Node], given: set[fx.Node]
) -> str | None:
    """The sets start as inputs. `given` is what holds an input's own values, and not positions that the model found."""
    numbers: set[fx.Node] = set()  # what comes from the examples' numbers alone
    for node in operations(graph):
        operands, name = node.all_input_nodes, op_name(node)
        if (opaque := facts(node).opaque) and opaque.indivisible:
            return f"{where(node)} cannot be given only some of the examples"
        repeats_shared = has(node, Trait.REPEATS) and not shared.isdisjoint(operands)
        counts_rows = any(map(flow.counts_items, operands)) and not repeats_shared
        with_rows = counts_rows or not by_example.isdisjoint(operands)
        with_shared, with_given = (not group.isdisjoint(operands) for group in (shared, given))
        if with_rows and with_shared and not _treats_as_weight(node, by_example, numbers, flow):
            return f"{where(node)} pairs the examples with an input that does not have a row for each"
        names_rows = with_given and not numbers.isdisjoint(operands) and has(node, Trait.COMPARE)
        if names_rows or (with_rows and _moves_rows(node, by_example, given, flow)):
            return f"{where(node)} moves values between the examples, to places that the batch names"
        if with_rows or with_shared:
            (by_example if with_rows else shared).add(node)
        if with_given and not has(node, Trait.FINDS_POSITIONS):
            given.add(node)
        elif (name == "arange" and counts_rows) or (not with_given and not numbers.isdisjoint(operands)):
            numbers.add(node)
    return None


def _treats_as_weight(
    node: fx.Node, by_example: Collection[fx.Node], numbers: Collection[fx.Node], flow: DimensionFlow
) -> bool:
    """Whether each example gets all of the op's operand that has no rows."""
    first, *others = node.all_input_nodes
    if has(node, Trait.LOOKUP) and first not in by_example:  # a table, and each example's own keys
        return all(
            isinstance(flow.state.get(key), Layout) and key not in numbers for key in others if key in by_example
        )
    selected = any(not flow.known.knows(spec(each).shape) for each in node.all_input_nodes if facts(each).spec)
    broadcasts = has(node, Trait.ELEMENTWISE | Trait.BROADCASTS)
    return isinstance(flow.state.get(node), Layout) or (broadcasts and not selected)


def _moves_rows(
    node: fx.Node, by_example: Collection[fx.Node], given: Collection[fx.Node], flow: DimensionFlow
) -> bool:
    """Whether it indexes along the examples by an input's values, which count the rows of the whole batch."""
    name, named = op_name(node), arguments(node)
    if isinstance(flow.state.get(node), Layout):
        return False
    if name == "masked_scatter":
        return named["source"] in by_example
    if has(node, Trait.CLASS_LOSS):  # whose classes are the examples, as in a contrastive loss
        return named["target"] in given and 1 in flow.varying_dims(spec(named["self"]))
    if name == "repeat_interleave":
        return named.get("repeats") in given
    placed: Any = named.get("source", named.get("src"))
    if placed in by_example and named.get("index") in given:
        return named["dim"] % ndim(placed) in (flow.varying_dims(spec(placed)) or [0])
    subject = named.get("self", named.get("weight"))
    if not isinstance(subject, fx.Node) or not facts(subject).spec or not spec(subject).shape:
        return False
    row_dims = flow.varying_dims(spec(subject)) or ([0] if subject in by_example else [])
    if name in ("index", "index_put"):
        index = next((index for dim, index in enumerate(named["indices"]) if dim in row_dims), None)
        if is_mask(index):
            if name == "index":  # its length is known only if another input must be as long
                return flow.known.knows(spec(node).shape)
            values = named["values"]  # those that a mask has selected go back to their own rows
            return values in by_example and bool(spec(values).shape) and flow.known.knows(spec(values).shape)
        return index in given
    index = named.get("index", named.get("indices"))
    return isinstance(index, fx.Node) and index in given and (named.get("dim") or 0) % ndim(subject) in row_dims
