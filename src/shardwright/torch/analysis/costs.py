"""Adds costs to a program's graph. Each distinct op is costed once."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from torch import fx

from shardwright.core.cluster import Link
from shardwright.core.graph import Graph, Work
from shardwright.torch.analysis.metering import metered_cost
from shardwright.torch.kernels.liveness import Liveness
from shardwright.torch.nodes import op_name, producer, spec
from shardwright.torch.ops import Trait, entry, has
from shardwright.torch.ops.cost_types import Contents, Cost, CostQuery, Operand, SegmentCounts, kernel_cost
from shardwright.torch.ops.registry import must_round_like_torch
from shardwright.torch.program import ALL_ROWS, ROWS, Program, Sizes, facts


def with_costs(
    program: Program,
    rows: int,
    platform: str,
    links: Mapping[str, Link] = {},
    contents: Contents | None = None,
    metered: dict[Any, Cost] | None = None,
) -> Graph:
    """The graph of a microbatch of `rows` examples, with the kernels that `platform` would choose.

    `links` are those along `tp`, `cp` and `ep`. Calls for one platform may share `metered`, to run no op twice.
    """
    patterns, symbols, segments, expert_load = contents or Contents()
    sizes = sizes_at(program, rows, symbols, expert_load)
    graph, like_torch = program.graph, must_round_like_torch(program.graph)
    index = {node: position for position, node in enumerate(program.nodes)}
    trained = {name for name, parameter in graph.parameters.items() if parameter.trained}

    def value_of(node: fx.Node) -> Any:
        known = facts(node)
        if known.source and known.source.kind == "pattern":
            return patterns.get(known.source.key, "dense")
        if op_name(node) == "attention_bias" and value_of(node.all_input_nodes[0]) != "dense":
            return None
        if known.source and known.source.kind == "selection":
            length = sizes[symbol := known.source.key[1]]
            return segments.get(symbol, SegmentCounts(length, 0, length, 1, False))
        if op_name(node) in ("segment_biases", "causal_biases"):
            dense_pairs = value_of(node.all_input_nodes[0]).dense_pairs
            return (
                Operand((sizes[spec(node).shape[1]], dense_pairs), (dense_pairs, 1), spec(node).dtype, False)
                if dense_pairs
                else None
            )
        if known.spec is None:
            return sizes[known.source.key] if known.source and known.source.kind == "size" else 1
        differentiable = graph.ops[index[node]].differentiable if node in index else known.parameter in trained
        return Operand(sizes.shape(known.spec.shape), sizes.shape(known.spec.strides), known.spec.dtype, differentiable)

    fan_out = Counter(operand for op in graph.ops if op.differentiable for operand in op.inputs)
    costs: dict[Any, Cost] = {}
    metered = {} if metered is None else metered
    ops = []
    for position, (node, op) in enumerate(zip(program.nodes, graph.ops, strict=True)):
        result = value_of(node)
        result_bytes = result.size_bytes if isinstance(result, Operand) else 0
        if producer(node) is not node:
            ops.append(replace(op, result_bytes=result_bytes))
            continue
        values = {operand: value_of(operand) for operand in node.all_input_nodes}
        literals = repr(fx.map_arg((node.args, node.kwargs), node.all_input_nodes.index))
        key = (node.target, literals, tuple(values.values()), facts(node).mode, op.differentiable, op.defers)
        if key not in costs:
            query = CostQuery(node, values, result, op.differentiable, platform, links, like_torch)
            formula = entry(node).cost
            if not (own := formula and formula(query)):
                own = metered[key] = metered.get(key) or _metered(query)
            costs[key] = own
        cost = costs[key]
        saved = [node.all_input_nodes[which] if which >= 0 else node for which in cost.saves]
        # Gradients are added up: a parameter's over microbatches, a result's over its users.
        gradients = [graph.parameters[name].size_bytes for name in op.parameters if name in trained]
        product, backward, weight = facts(node).product, cost.backward, cost.weight
        if op.differentiable:
            by_autograd = [] if product or has(node, Trait.FUSED_LOSS) else gradients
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
    return replace(work, moved_bytes=work.moved_bytes + 3 * sum(sizes_bytes), kernels=work.kernels + len(sizes_bytes))


def sizes_at(program: Program, rows: int, packed: Mapping[Any, int] = {}, expert_load: float = 1.0) -> Sizes:
    """A size that depends on values, as in `x[mask]`, is planned for as if every entry were selected."""
    sizes = Sizes(program.signature.traced.symbols | {ROWS: rows, ALL_ROWS: rows})
    if liveness := Liveness.of(program):
        sizes = sizes.with_symbols({each: packed.get(each, sizes[size]) for each, size in liveness.padded.items()})
    for node in program.nodes:
        result = facts(node).spec
        if result and (opaque := facts(producer(node)).opaque):  # its sizes are planned for as they were found
            for size, found in zip(result.shape, opaque.shapes[node.args[1]], strict=True):  # type: ignore[index]
                if size.is_Symbol:
                    sizes.symbols.setdefault(size, max(found * rows // program.signature.traced[ROWS], 1))
        if result and op_name(node) == "dispatch":
            sizes.symbols[result.shape[0]] = round(expert_load * sizes[spec(node.all_input_nodes[0]).shape[0]])
        unknown = {s for size in result.shape + result.strides for s in size.free_symbols} if result else set()
        for symbol in unknown - sizes.symbols.keys():
            tensors = [tensor for operand in node.all_input_nodes if (tensor := facts(operand).spec)]
            sizes.symbols[symbol] = max(prod(sizes.shape(tensors[-1].shape)), 1) if tensors else 1
    return sizes


def _metered(query: CostQuery) -> Cost:
    own = entry(query.node)
    target = own.cuda_kernel if own.cuda_kernel and query.platform == "cuda" else query.node.target
    try:
        return metered_cost(query.node, target, query.operands, query.differentiable, query.platform)
    except Exception:  # no fake kernel, or sizes that depend on values: count the traffic alone
        return kernel_cost(query)
