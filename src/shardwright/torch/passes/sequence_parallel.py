"""Sequence parallelism: between a tensor-parallel group's products, each rank holds only a part of the tokens.

An all-reduce becomes a reduce-scatter, the ops that treat each token on its own follow it, and whatever comes next gets
the tokens by an all-gather. Those ops are the norms, dropouts and residual sums.
"""

from collections import defaultdict
from math import prod
from typing import Any

import sympy
from torch import fx

from shardwright.core.placement import PARTIAL, REPLICATE, Redistribution
from shardwright.torch.collectives import TOKEN_SHARD, Redistribute
from shardwright.torch.kernels.liveness import Liveness
from shardwright.torch.nodes import add, ancestors, contiguous, operations, producer, size_argument, spec
from shardwright.torch.ops import Trait, has
from shardwright.torch.passes.rewriting import PassContext, Resizer, copy_graph, draw_apart, with_graph
from shardwright.torch.program import Program, Spec, facts

SUMMED_GRADIENT = Redistribution(REPLICATE, REPLICATE, partial_gradient=True)
NARROW = 8  # a weight's gradient is summed for each microbatch, which pays only if one side is so many times shorter


def split_sequence(program: Program, context: PassContext) -> Program:
    liveness = Liveness.of(program)
    if context.tp_group.size == 1 or liveness is None:
        return program
    writer = _Writer(program, context, liveness)
    if not writer.region:
        return program
    for node in [*operations(writer.graph), writer.graph.output_node()]:
        writer.rewrite(node)
    return with_graph(program, writer.graph)


class _Writer:
    def __init__(self, program: Program, context: PassContext, liveness: Liveness) -> None:
        self.graph, self.group, self.experts = copy_graph(program), context.tp_group, context.experts
        parameters, nodes = program.graph.parameters, operations(self.graph)
        self.differentiable = {node for node, op in zip(nodes, program.graph.ops, strict=True) if op.differentiable} | {
            node
            for node in self.graph.find_nodes(op="placeholder")
            if (name := facts(node).parameter) and parameters[name].trained
        }
        self.symbols = set(liveness.padded)
        self.resizer = Resizer(self.graph, {each: sympy.ceiling(each / self.group.size) for each in self.symbols})
        self.whole: dict[fx.Node, Spec] = {node: tensor for node in nodes if (tensor := facts(node).spec)}
        self.region = self._region(nodes)
        self.versions: dict[Any, fx.Node] = {}

    def _region(self, nodes: list[fx.Node]) -> set[fx.Node]:
        """The ops whose results each rank has a part of."""
        sums = {node for node in nodes if _move(node) == Redistribution(PARTIAL, REPLICATE) and facts(node).tokens}
        mixtures: dict[int | None, list[fx.Node]] = defaultdict(list)
        for node in nodes:
            mixtures[facts(node).mixture].append(node)
        del mixtures[None]
        region = sums.union(*filter(self._has_placed_experts, mixtures.values()))
        for node in nodes:
            follows = not region.isdisjoint(node.all_input_nodes) and facts(node).mixture is None
            if follows and (producer(node) is not node or self._can_follow(node)):
                region.add(node)
        return region - {node for node in sums if region.isdisjoint(node.users)}

    def _has_placed_experts(self, members: list[fx.Node]) -> bool:
        """Those get each token from one rank."""
        weights = (node.all_input_nodes[1] for node in members if has(node, Trait.GROUPED_MATMUL))
        is_plain = not any(facts(node).on_shards or facts(node).redistribute for node in members)
        operands = {each for node in members for each in node.all_input_nodes}.difference(members)
        can_cut = all(facts(each).tokens for each in operands if self._symbol(each))
        return is_plain and can_cut and any(map(self._is_placed_expert, weights))

    def _is_placed_expert(self, node: fx.Node) -> bool:
        return not self._symbol(node) and any(facts(each).parameter in self.experts for each in ancestors([node]))

    def _can_follow(self, node: fx.Node) -> bool:
        known = facts(node)
        if not known.by_token or known.on_shards or known.redistribute:
            return False
        return all(
            facts(each).tokens if self._symbol(each) else each not in self.differentiable or _is_narrow(spec(each))
            for each in node.all_input_nodes
        )

    def rewrite(self, node: fx.Node) -> None:
        operands, move = node.all_input_nodes, _move(node)
        if move and node in self.region:
            self._redistribute(node, operands[0], move._replace(target=TOKEN_SHARD))
        elif move == SUMMED_GRADIENT and operands[0] in self.region:
            self._redistribute(node, operands[0], move._replace(source=TOKEN_SHARD))
        elif node in self.region:
            for each in (each for each in operands if each not in self.region):
                if self._symbol(each):
                    node.replace_input_with(each, self._moved(each, Redistribution(REPLICATE, TOKEN_SHARD), node))
                elif each in self.differentiable and not (facts(node).mixture and self._is_placed_expert(each)):
                    node.replace_input_with(each, self._moved(each, SUMMED_GRADIENT, node))
            self.resizer.resize(node)
            draw_apart(node, self.group)
            facts(node).on_shards = True
        else:
            for each in filter(self.region.__contains__, operands):
                node.replace_input_with(each, self._moved(each, Redistribution(TOKEN_SHARD, REPLICATE), node))

    def _moved(self, value: fx.Node, move: Redistribution, user: fx.Node) -> fx.Node:
        if (value, move) not in self.versions:
            op, like = Redistribute(self.group, move), facts(value if user.op == "output" else user)
            with self.graph.inserting_before(user):
                new = add(self.graph, op.redistribute, (value,), like, spec=spec(value), view=True, redistribute=op)
            if move != SUMMED_GRADIENT:
                self._redistribute(new, value, move)
            self.versions[value, move] = new
        return self.versions[value, move]

    def _redistribute(self, node: fx.Node, value: fx.Node, move: Redistribution) -> None:
        """Makes the node an op that moves the value's tokens."""
        known, op, whole = facts(node), Redistribute(self.group, move), self.whole[value]
        axis = facts(value).tokens or known.tokens
        assert axis is not None
        sizes = (size_argument(self.graph, size) for size in (axis.stride, self._symbol(value)))
        node.target, node.args = op.redistribute_tokens, (value, axis.dim, *sizes)
        shape = tuple(map(self.resizer.resized, whole.shape)) if move.target == TOKEN_SHARD else whole.shape
        known.spec = contiguous(shape, whole, sorted(range(len(shape)), key=lambda dim: dim != axis.dim))
        known.redistribute, known.view, known.kernel = op, False, "with context"

    def _symbol(self, node: fx.Node) -> Any:
        """That of its tokens, if it is a packed tensor."""
        shape = self.whole[node].shape if node in self.whole else ()
        return next((symbol for size in shape for symbol in size.free_symbols & self.symbols), None)


def _move(node: fx.Node) -> Redistribution | None:
    return op.move if node.op != "output" and (op := facts(node).redistribute) else None


def _is_narrow(weight: Spec) -> bool:
    if not all(size.is_Integer for size in weight.shape):
        return False
    longest = max(weight.shape, default=1)
    return bool(prod(weight.shape) <= longest * max(longest // NARROW, 1))
