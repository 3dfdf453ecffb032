"""Gives attention its key heads as they were before the model repeated them, and its mask only if a batch needs one."""

from typing import Any

import torch
from torch import fx

from shardwright.torch.internals import arguments
from shardwright.torch.kernels.attention import attention
from shardwright.torch.nodes import (
    add,
    add_source,
    contiguous,
    from_batch_alone,
    op_name,
    operations,
    spec,
)
from shardwright.torch.ops import Trait, has
from shardwright.torch.passes.mask_extraction import extract_mask
from shardwright.torch.passes.rewriting import PassContext, copy_graph, with_graph
from shardwright.torch.program import Program, Source, facts

aten = torch.ops.aten


def simplify_attention(program: Program, context: PassContext) -> Program:
    if not any(map(_is_usual_attention, program.nodes)):
        return program
    graph = copy_graph(program)
    plain, sizes = from_batch_alone(graph), program.signature.traced
    masks: dict[tuple[fx.Node, torch.dtype], tuple[fx.Node, fx.Node]] = {}
    for node in filter(_is_usual_attention, operations(graph)):
        named, dtype = arguments(node), spec(node).dtype
        key, value, bias = named["key"], named["value"], named["attn_mask"]
        if spec(_unrepeated(key)).shape[1] == spec(_unrepeated(value)).shape[1]:
            key, value = _unrepeated(key), _unrepeated(value)
        pattern: Any = "causal" if named["is_causal"] else "full" if bias is None else "dense"
        if pattern == "dense" and bias in plain and len(spec(bias).shape) > 1 and sizes.knows(spec(bias).shape):
            if (bias, dtype) not in masks:
                masks[bias, dtype] = _as_needed(bias, dtype, node)
            bias, pattern = masks[bias, dtype]
        node.target, node.kwargs = attention, {}
        node.args = (named["query"], key, value, bias, pattern, named["dropout_p"], named["scale"], dtype)
        facts(node).kernel = "plain"
    return with_graph(program, graph)


def _is_usual_attention(node: fx.Node) -> bool:
    """With examples, heads, positions and a width, and with as many heads for the keys as for the values."""
    if node.target is not aten.scaled_dot_product_attention.default:
        return False
    query, key, value = (spec(arguments(node)[name]).shape for name in ("query", "key", "value"))
    return len(query) == len(key) == len(value) == 4 and key[1] == value[1] and bool((query[1] / key[1]).is_Integer)


def _unrepeated(heads: fx.Node) -> fx.Node:
    """The tensor that has each of these heads once, if they are its heads with each repeated several times in a row."""
    if op_name(heads) == "repeat_interleave" and not facts(heads).mode.no_grad:
        named = arguments(heads)
        return named["self"] if type(named["repeats"]) is int and named.get("dim") in (1, -3) else heads
    steps = [heads]
    for trait in Trait.RESHAPE, Trait.REPEATS, Trait.RESHAPE:
        if not has(steps[-1], trait) or facts(steps[-1]).mode.no_grad:
            return heads
        steps.append(steps[-1].all_input_nodes[0])
    merged, repeated, spaced, once = (spec(step).shape for step in steps)
    if len(once) != 4 or len(repeated) != 5:
        return heads
    (rows, count, *rest), times = once, repeated[2]
    expected = (rows, count * times, *rest), (rows, count, times, *rest), (rows, count, 1, *rest)
    return steps[-1] if (merged, repeated, spaced) == expected else heads


def _as_needed(dense: fx.Node, dtype: torch.dtype, user: fx.Node) -> tuple[fx.Node, fx.Node]:
    """The op that builds the mask if a microbatch needs it, and the source that has the microbatch's pattern."""
    graph, mask = dense.graph, extract_mask(dense, spec(dense))
    pattern = add_source(graph, Source("pattern", mask))
    casts = torch.is_autocast_enabled(spec(dense).device.type) and not facts(user).mode.autocast
    dtype = dtype if casts or spec(dense).dtype == torch.bool else spec(dense).dtype
    sources = [_placeholder(graph, source) for source in mask.sources]
    place = user if dense.op == "placeholder" else dense
    with graph.inserting_before(place):
        result = contiguous(spec(dense).shape, spec(dense)._replace(dtype=dtype))
        args = pattern, dtype, *sources
        return add(graph, mask.attention_bias, args, facts(place), spec=result, kernel="plain"), pattern


def _placeholder(graph: fx.Graph, source: Source) -> fx.Node:
    found = (node for node in graph.find_nodes(op="placeholder") if facts(node).source is source)
    return next(found, None) or add_source(graph, source)
