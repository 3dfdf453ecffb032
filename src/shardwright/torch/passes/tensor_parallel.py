"""Rewrites a program for one rank of a tensor-parallel group: ops on local shards, with collectives between them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import sympy
from torch import fx

from shardwright.core.dimension_relations import Relation
from shardwright.core.errors import CaptureError, InputError
from shardwright.core.placement import PARTIAL, REPLICATE, Redistribution, Shard
from shardwright.sharding.op_propagation import Choice, OpPropagator
from shardwright.sharding.runtime_propagation import operand_moves, propagate
from shardwright.torch.analysis.sharding_strategies import relate
from shardwright.torch.collectives import AxisGroup, Redistribute
from shardwright.torch.nodes import add, cast_to, contiguous, resized, size_argument, spec, where
from shardwright.torch.ops import entry
from shardwright.torch.ops.sharded_op import ShardedOp
from shardwright.torch.passes.rewriting import PassContext, copy_node, draw_apart, with_graph
from shardwright.torch.program import ROWS, Program, Spec, facts, results


def split_layers(program: Program, context: PassContext) -> Program:
    """Exact for any shards of the parameters. Poor ones only cost more collectives."""
    tp_group = context.tp_group
    if tp_group.size == 1:
        return program
    relations, tensors, ops = context.related or relate(program, program.signature.traced[ROWS])
    if changed := relations.fixed.intersection(context.shards):
        cause = "changes" if any(min(changed) in op.updates for op in program.graph.ops) else "has an opaque call on"
        raise InputError(f"The forward pass {cause} {min(changed)}, so it cannot be split. Replicate it.")
    if drawing := next((call for call in program.opaque_calls if call.draws), None):
        raise InputError(
            f"Ranks that share a layer would each draw their own numbers in {drawing.description}. Use tp=1."
        )
    shards, choices = propagate(OpPropagator(relations, tp_group.size, uneven=True), context.shards)
    writer = _Writer(tp_group, {tensors[value]: shard for value, shard in shards.items()}, program)
    chosen = dict(zip(ops, zip(relations.ops, choices, strict=True), strict=True))
    for node in program.fx_graph.nodes:
        if node in chosen:
            op, choice = chosen[node]
            moves = dict(zip((tensors[value] for value in op.operands), operand_moves(op, choice, shards), strict=True))
            writer.rewrite(node, op, choice, moves)
        elif node.op == "output":
            writer.copy(node, {value: writer.whole(value) for value in results(node.graph).outputs.values()})
        else:
            writer.copy(node)
    return with_graph(program, writer.graph)


def _mark_until_summed(node: fx.Node) -> None:
    """A sharded op, and what has been added to complete it. Once its terms are summed, all ranks have the same."""
    move = facts(node).redistribute
    if not (move and move.move[:2] == (PARTIAL, REPLICATE)):
        facts(node).on_shards = True
        for user in node.users:
            _mark_until_summed(user)


class _Writer:
    def __init__(self, tp_group: AxisGroup, shards: Mapping[fx.Node, Shard], program: Program) -> None:
        self.graph, self.tp_group, self.shards, self.sizes = fx.Graph(), tp_group, shards, program.signature.traced
        self.trained = {name for name, parameter in program.graph.parameters.items() if parameter.trained}
        self.differentiable = {
            node for node, op in zip(program.nodes, program.graph.ops, strict=True) if op.differentiable
        }
        self.copies: dict[fx.Node, fx.Node] = {}  # what stands for each of the program's nodes
        self.versions: dict[Any, fx.Node] = {}  # redistributed, once for all the ops that need it so

    def copy(self, node: fx.Node, operands: Mapping[fx.Node, fx.Node] = {}) -> fx.Node:
        copy = self.copies[node] = copy_node(self.graph, node, lambda value: operands.get(value) or self.copies[value])
        if node in self.shards:
            facts(copy).spec = self._part(spec(node), self.shards[node])
        if node.op == "placeholder" and facts(node).parameter:
            facts(copy).placement = self.tp_group, self.shards.get(node, REPLICATE)
        return copy

    def rewrite(
        self, node: fx.Node, op: Relation, choice: Choice | None, moves: Mapping[fx.Node, Sequence[Redistribution]]
    ) -> None:
        """`moves` bring each operand to the placement that the op needs."""
        if op.kind.startswith("as_strided") and node in self.differentiable:
            raise CaptureError(f"Cannot split the layers: {where(node)} reads a tensor's memory. Plan with tp=1.")
        copy = self.copy(node, {each: self._moved(each, own, node, cast=bool(op.flops)) for each, own in moves.items()})
        if choice is not None:
            draw_apart(copy, self.tp_group)
            placements = dict(zip(moves, choice.placements, strict=False))
            redistribute = partial(self._redistributed, node)
            sharded = ShardedOp(node, copy, choice.strategy, placements, self.tp_group, self.sizes, redistribute)
            self.copies[node] = entry(node).localize(sharded)
            _mark_until_summed(copy)

    def whole(self, value: fx.Node) -> fx.Node:
        moves = [Redistribution(self.shards[value], REPLICATE)] if value in self.shards else []
        return self._moved(value, moves, value, cast=False)

    def _moved(self, value: fx.Node, moves: Sequence[Redistribution], user: fx.Node, cast: bool) -> fx.Node:
        """With `cast`, a product's input is cast as autocast would, so that its gradient travels in that precision."""
        version, whole = self.copies[value], spec(value)
        for move in moves:
            if move.partial_gradient:
                if value not in self.differentiable and facts(value).parameter not in self.trained:
                    continue
                if cast and spec(user).dtype.itemsize < whole.dtype.itemsize:
                    whole = whole._replace(dtype=spec(user).dtype)
            key = value, move, whole.dtype
            if key not in self.versions:
                self.versions[key] = self._redistributed(user, cast_to(version, whole.dtype, facts(user)), move, whole)
            version = self.versions[key]
        return version

    def _redistributed(self, user: fx.Node, value: fx.Node, move: Redistribution, whole: Spec) -> fx.Node:
        source, target, _ = move
        length = [size_argument(self.graph, whole.shape[source.dim])] if isinstance(source, Shard) else []
        local = self._part(whole, target) if isinstance(target, Shard) else whole
        result = spec(value) if source == target else contiguous(local.shape, local)
        op, view = Redistribute(self.tp_group, move), not isinstance(source, Shard) and target == REPLICATE
        return add(self.graph, op.redistribute, (value, *length), facts(user), spec=result, view=view, redistribute=op)

    def _part(self, whole: Spec, shard: Shard) -> Spec:
        period, dim = sum(shard.segments), shard.dim
        share = sympy.Rational(sum(map(len, shard.spans(period, self.tp_group.rank, self.tp_group.size))), period)
        shape = tuple(size * share if at == dim else size for at, size in enumerate(whole.shape))
        return resized(whole, shape, self.sizes)
