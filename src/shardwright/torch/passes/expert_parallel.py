"""Rewrites a program for one rank of an expert-parallel group: rows go to their experts' ranks, and results return.

No token is dropped. An expert's gradient is complete on its rank, for all the tokens of the group.
"""

from dataclasses import replace
from typing import Any

import sympy
from torch import fx

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.torch.analysis.expert_regions import ExpertRegion, find_expert_regions
from shardwright.torch.kernels.token_exchange import TokenExchange, expert_offsets, share_gradient
from shardwright.torch.nodes import add, contiguous, size_argument, spec
from shardwright.torch.ops import Trait, has
from shardwright.torch.passes.rewriting import PassContext, copy_graph, draw_apart, with_graph
from shardwright.torch.program import Program, facts


def place_experts(program: Program, context: PassContext) -> Program:
    group = context.ep_group
    if group.size == 1:
        return program
    if cause := obstacle_to_placing(program):
        raise InputError(f"{cause}. Use ep=1.")
    graph = copy_graph(program)
    regions = find_expert_regions(graph, program.signature.traced)
    regions = [region for region in regions if set(region.parameters) <= set(context.experts)]
    held = [node for node in graph.find_nodes(op="placeholder") if facts(node).parameter in context.experts]
    weights = dict.fromkeys(node for region in regions for node in region.weights)
    if stray := [str(facts(node).parameter) for node in held if node.users and node not in weights]:
        raise InputError(f"The plan puts {abridge(stray)} on several ranks, but this loss needs all of it. Use ep=1.")
    for node in weights | dict.fromkeys(held):
        whole = spec(node)
        facts(node).spec = whole._replace(shape=(whole.shape[0] / group.size, *whole.shape[1:]))
    for number, region in enumerate(regions):
        _send_rows(region, sympy.Symbol(f"received_{number}", integer=True, positive=True), context)
    return with_graph(replace(program, graph=replace(program.graph, ep=group.size)), graph)


def obstacle_to_placing(program: Program) -> str | None:
    """A replica with few examples runs extra microbatches to serve the others, and those must leave no trace."""
    changed = [name for op in program.graph.ops for name in op.updates]
    changed += [call.description for call in program.opaque_calls if call.state or call.draws]
    return f"Experts cannot be placed on ranks, since the forward pass changes state: {changed[0]}" if changed else None


def _send_rows(region: ExpertRegion, received: sympy.Symbol, context: PassContext) -> None:
    """`received` is the number of rows that arrive, which only the step knows."""
    graph, exchange, first = region.offsets.graph, TokenExchange("ep", context.ep_group), region.ops[0]
    rows, ranks = spec(first).shape[0], context.ep_group.size

    def new(op: Any, args: tuple, user: fx.Node, **changes: Any) -> fx.Node:
        with graph.inserting_before(user):
            return add(graph, op, args, facts(first if user.op == "output" else user), kernel="plain", **changes)

    def with_rows(node: fx.Node, count: sympy.Expr) -> Any:
        return contiguous((count, *spec(node).shape[1:]), spec(node))

    route = new(exchange.route_to_experts, (region.offsets, size_argument(graph, rows)), first, spec=None)
    own_experts = spec(region.offsets).shape[0] / ranks
    moved = {region.offsets: new(expert_offsets, (route,), first, spec=with_rows(region.offsets, own_experts))}
    for node in region.ops:
        for each in node.all_input_nodes:
            if each in region.rows_in and each not in moved:
                moved[each] = new(exchange.dispatch, (each, route), node, spec=with_rows(each, received))
            node.replace_input_with(each, moved.get(each, each))
        if has(node, Trait.RESHAPE):
            node.args = node.args[0], [-1, *map(int, spec(node).shape[1:])]
        if has(node, Trait.GROUPED_MATMUL) and context.tp_group.size > 1 and not facts(node).on_shards:
            weight = node.all_input_nodes[1]  # each rank of the group has sent the same rows
            shared = new(share_gradient, (weight, context.tp_group.size), node, spec=spec(weight), view=True)
            node.replace_input_with(weight, shared)
        draw_apart(node, context.ep_group)
        if facts(node).spec and (users := sorted(user for user in node.users if user not in region.ops)):
            combined = new(exchange.combine, (node, route), users[0], spec=with_rows(node, rows))
            for user in users:
                user.replace_input_with(node, combined)
        facts(node).spec = facts(node).spec and with_rows(node, received)
