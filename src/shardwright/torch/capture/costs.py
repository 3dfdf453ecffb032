"""Adds costs to a program's graph. Each distinct op is costed once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any, cast

import torch
from torch import fx

from shardwright.core.cluster import Link
from shardwright.core.graph import Graph, Work
from shardwright.torch.capture.formulas import (
    Cost,
    Operand,
    attention_cost,
    chunked_loss_cost,
    kernel_cost,
    product_cost,
    redistribute_cost,
)
from shardwright.torch.capture.metering import metered_cost
from shardwright.torch.capture.nodes import chunked_loss, is_random, op_name, producer
from shardwright.torch.internals import arguments
from shardwright.torch.kernels.attention import Mask, Pattern, attention, takes_grouped_heads
from shardwright.torch.program import ALL_ROWS, ROWS, Program, Sizes, facts

aten = torch.ops.aten
MASK_KERNELS = 20  # to build a dense mask from positions and padding


def with_costs(
    program: Program, rows: int, platform: str, tp_link: Link | None = None, patterns: Mapping[Mask, Pattern] = {}
) -> Graph:
    """The graph of a microbatch of `rows` examples, with the kernels that `platform` would choose.

    `tp_link` is the link among the devices that share a layer, if several do. A mask without a pattern is dense.
    """
    sizes = sizes_at(program, rows)
    graph = program.graph
    index = {node: position for position, node in enumerate(program.nodes)}
    trained = {name for name, parameter in graph.parameters.items() if parameter.trained}

    def value_of(node: fx.Node) -> Any:
        known = facts(node)
        if known.source and known.source.kind == "pattern":
            return patterns.get(known.source.key, "dense")
        if op_name(node) == "attention_bias" and value_of(node.all_input_nodes[0]) != "dense":
            return None
        if known.spec is None:
            return sizes[known.source.key] if known.source and known.source.kind == "size" else 1
        differentiable = graph.ops[index[node]].differentiable if node in index else known.parameter in trained
        return Operand(sizes.shape(known.spec.shape), sizes.shape(known.spec.strides), known.spec.dtype, differentiable)

    fan_out = Counter(operand for op in graph.ops if op.differentiable for operand in op.inputs)
    costs: dict[Any, Cost] = {}
    ops = []
    for position, (node, op) in enumerate(zip(program.nodes, graph.ops, strict=True)):
        result = value_of(node)
        result_bytes = result.size_bytes if isinstance(result, Operand) else 0
        if producer(node) is not node:
            ops.append(replace(op, result_bytes=result_bytes))
            continue
        operands = [value_of(operand) for operand in node.all_input_nodes]
        literals = repr(fx.map_arg((node.args, node.kwargs), node.all_input_nodes.index))
        key = (node.target, literals, tuple(operands), facts(node).mode, op.differentiable, op.defers)
        if key not in costs:
            redistribute = facts(node).redistribute
            costs[key] = (
                redistribute_cost(redistribute, operands[0], result, op.differentiable, tp_link, platform)
                if tp_link and redistribute
                else _cost(node, operands, result, op.differentiable, platform, tp_link)
            )
        cost = costs[key]
        saved = [node.all_input_nodes[which] if which >= 0 else node for which in cost.saves]
        # Gradients are added up: a parameter's over microbatches, a result's over its users.
        gradients = [graph.parameters[name].size_bytes for name in op.parameters if name in trained]
        product, backward, weight = facts(node).product, cost.backward, cost.weight
        if op.differentiable:
            by_autograd = [] if product or op.kind == "linear_cross_entropy" else gradients
            backward = _with_sums(backward, [result_bytes] * (fan_out[position] - 1) + by_autograd)
            weight = _with_sums(weight, gradients) if product and product.kind == "other" else weight
        ops.append(
            replace(
                op,
                result_bytes=result_bytes,
                saves=tuple(index[value] for value in saved if value in index),
                saved_bytes=cost.saved_bytes,
                scratch_bytes=cost.scratch_bytes,
                forward=cost.forward,
                backward=backward,
                weight=weight,
                repeated_flops=cost.repeated_flops,
            )
        )
    return replace(graph, ops=tuple(ops))


def _with_sums(work: Work, sizes_bytes: Sequence[int]) -> Work:
    if not sizes_bytes:
        return work
    return replace(work, moved_bytes=work.moved_bytes + 3 * sum(sizes_bytes), kernels=work.kernels + len(sizes_bytes))


def sizes_at(program: Program, rows: int) -> Sizes:
    """A size that depends on values, as in `x[mask]`, is planned for as if every entry were selected."""
    sizes = Sizes(program.signature.traced.symbols | {ROWS: rows, ALL_ROWS: rows})
    for node in program.nodes:
        result = facts(node).spec
        unknown = {s for size in result.shape + result.strides for s in size.free_symbols} if result else set()
        for symbol in unknown - sizes.symbols.keys():
            tensors = [tensor for operand in node.all_input_nodes if (tensor := facts(operand).spec)]
            sizes.symbols[symbol] = max(prod(sizes.shape(tensors[-1].shape)), 1) if tensors else 1
    return sizes


def _cost(
    node: fx.Node, operands: Sequence[Any], result: Any, differentiable: bool, platform: str, tp_link: Link | None
) -> Cost:
    name = op_name(node)
    by_node = dict(zip(node.all_input_nodes, operands, strict=True))
    product = facts(node).product
    if product and product.kind != "other":
        operand, weight = by_node[product.operand], by_node[product.weight]  # type: ignore[index]
        biased = isinstance(product.extra, fx.Node)
        return product_cost(product.kind, operand, weight, result, biased, node.all_input_nodes.index(product.operand))  # type: ignore[arg-type]
    if "grouped_mm" in name:  # FlopCounterMode counts nothing for it
        cost = kernel_cost(operands, result, 2 * prod(result.shape) * operands[0].shape[-1], 2 * differentiable)
        return replace(cost, backward=cost.forward, weight=cost.forward) if product else cost
    if name == "linear_cross_entropy":
        return chunked_loss_cost(chunked_loss(node), operands[0], operands[1], tp_link)
    if name == "cast":  # it is made once a step, and so counts as a weight
        return Cost(Work(kernels=1))
    if name == "attention_bias":
        return Cost(Work(0, 3 * result.size_bytes, MASK_KERNELS) if result else Work())
    if name in ("attention", "scaled_dot_product_attention"):
        fused = _fused_attention_cost(node, by_node, result, differentiable, platform)
        if fused:
            return fused
    target = aten.native_dropout.default if node.target is aten.dropout.default and platform == "cuda" else node.target
    try:
        return metered_cost(node, target, operands, differentiable)
    except Exception:  # no fake kernel, or sizes that depend on values: count the traffic alone
        return kernel_cost(operands, result, 0, 2 * differentiable)


def _fused_attention_cost(
    node: fx.Node, by_node: Mapping[fx.Node, Any], result: Operand, differentiable: bool, platform: str
) -> Cost | None:
    """`None` where the platform has no fused kernel for it."""
    named, args = arguments(node), cast(Any, node.args)
    if node.target is attention:
        ends, causal = args[:4], by_node.get(args[4], args[4]) == "causal"
    else:
        ends, causal = [named[name] for name in ("query", "key", "value", "attn_mask")], named["is_causal"]
    (query, key, value), mask = (by_node[end] for end in ends[:3]), by_node.get(ends[3])
    if platform == "cpu" and (is_random(node) or (mask and mask.differentiable)):
        return None
    grouped = node.target is attention and key.shape[1] < query.shape[1]
    repeats = grouped and not takes_grouped_heads(platform, result.dtype, bool(mask), (key.shape[-1], value.shape[-1]))
    tensors = [(node.all_input_nodes.index(end), by_node[end]) for end in ends if by_node.get(end)]
    return attention_cost(tensors, result, causal, repeats, differentiable)
