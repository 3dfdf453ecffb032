"""Rewrites a program for one rank of a team: ops on local parts, with the collectives between them written out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

import sympy
import torch
from torch import fx

from shardwright.core.dimension_relations import Relation
from shardwright.core.errors import CaptureError, InputError
from shardwright.core.graph import Parameter
from shardwright.core.placement import PARTIAL, REPLICATE, Redistribution, Shard
from shardwright.sharding.op_propagation import Choice, Follower
from shardwright.sharding.propagation import operand_moves, propagate
from shardwright.torch.capture.families import CONVOLUTIONS, EXPANDS, RESHAPES
from shardwright.torch.capture.nodes import add, chunked_loss, is_random, op_name, size_argument, spec, where
from shardwright.torch.capture.relating import Related, relate
from shardwright.torch.capture.strategies import piece_starts
from shardwright.torch.collectives import AxisGroup, Redistribute
from shardwright.torch.internals import arguments
from shardwright.torch.kernels import vocabulary
from shardwright.torch.passes.editing import Draft, contiguous
from shardwright.torch.program import ROWS, Program, Spec, facts

aten = torch.ops.aten


def split_layers(
    program: Program, parameters: Mapping[str, Shard], tp_group: AxisGroup, related: Related | None = None
) -> Program:
    """Exact for any splits of the parameters. Poor ones only cost more collectives."""
    if tp_group.size == 1:
        return program
    relations, tensors, ops = related or relate(program, program.signature.traced[ROWS])
    if changed := relations.fixed.intersection(parameters):
        raise InputError(f"The forward pass changes {min(changed)}, so it cannot be split. Replicate it.")
    shards, choices = propagate(Follower(relations, tp_group.size, uneven=True), parameters)
    writer = _Writer(tp_group, {tensors[value]: shard for value, shard in shards.items()}, program)
    chosen = dict(zip(ops, zip(relations.ops, choices, strict=True), strict=True))
    for node in program.nodes[0].graph.nodes:
        if node in chosen:
            op, choice = chosen[node]
            writer.rewrite(
                node, op, choice, [tensors[value] for value in op.operands], operand_moves(op, choice, shards)
            )
        else:
            writer.copy(node)
    outputs = {name: writer.whole(program.nodes[op]) for name, op in program.outputs.items()}
    writer.parameters = {name: _local(each, parameters.get(name), tp_group) for name, each in writer.parameters.items()}
    local = writer.finish(outputs)
    return replace(local, graph=replace(local.graph, tp=tp_group.size, shards=parameters))


def _local(parameter: Parameter, shard: Shard | None, tp_group: AxisGroup) -> Parameter:
    if shard is None:
        return parameter
    shape = shard.local_shape(parameter.shape, tp_group.rank, tp_group.size)
    size_bytes, cast_bytes = (
        n * prod(shape) // prod(parameter.shape) for n in (parameter.size_bytes, parameter.cast_bytes)
    )
    second_bytes = size_bytes * (len(shard.segments) > 1)  # no DTensor has such a layout, so the user's is another
    return replace(parameter, shape=shape, size_bytes=size_bytes, cast_bytes=cast_bytes + second_bytes)


class _Writer(Draft):
    def __init__(self, tp_group: AxisGroup, shards: Mapping[Any, Shard], program: Program) -> None:
        super().__init__(program)
        self.tp_group, self.shards, self.sizes = tp_group, shards, program.signature.traced
        self.differentiable = {
            node for node, op in zip(program.nodes, program.graph.ops, strict=True) if op.differentiable
        }
        self.versions: dict[Any, fx.Node] = {}  # redistributed, once for all the ops that need it so

    def copy(self, node: fx.Node, operands: Mapping[Any, fx.Node] = {}) -> fx.Node:
        copy = super().copy(node, operands)
        if node in self.shards:
            facts(copy).spec = self._part(spec(node), self.shards[node])
        return copy

    def rewrite(
        self,
        node: fx.Node,
        op: Relation,
        choice: Choice | None,
        operands: Sequence[Any],
        moves: Sequence[Sequence[Redistribution]],
    ) -> None:
        if op.kind.startswith("as_strided") and node in self.differentiable:
            raise CaptureError(f"Cannot split the layers: {where(node)} reads a tensor's memory. Plan with tp=1.")
        given = {
            operand: self._moved(operand, own, node, cast=bool(op.flops))
            for operand, own in zip(operands, moves, strict=True)
        }
        copy = self.copy(node, given)
        if choice is None:
            return
        wanted = dict(zip(operands, choice.placements, strict=False))
        bias = None if choice.strategy.added is None else operands[choice.strategy.added]
        facts(copy).random_per_rank = self.tp_group if is_random(node) else None
        if not choice.strategy.sums:
            self._resize(node, copy, choice)
        elif op.kind == "linear_cross_entropy":
            stretch = self._stretch(wanted[node.args[1]])
            copy.target = replace(chunked_loss(node), stretch=stretch, tp_group=self.tp_group).linear_cross_entropy
        elif op.kind == "cross_entropy_loss":
            self.copies[node] = self._cross_entropy(node, copy, wanted[operands[0]])
        else:
            summand = self._summand(node, copy, wanted[operands[0]], bias)
            total = self._redistributed(summand, Redistribution(PARTIAL, REPLICATE), node, spec(node))
            self.copies[node] = total if bias is None else self._with_bias(node, total, given[bias])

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
                self.versions[key] = self._redistributed(self._cast(version, whole.dtype, user), move, user, whole)
            version = self.versions[key]
        return version

    def _resize(self, node: fx.Node, copy: fx.Node, choice: Choice) -> None:
        """Arguments that give sizes become this rank's."""
        name, parts, named = op_name(node), self.tp_group.size, arguments(copy)
        if name in RESHAPES or name in EXPANDS:
            with self.graph.inserting_before(copy):
                shape = [
                    size_argument(self.graph, size) if self.sizes.knows([size]) else -1 for size in spec(copy).shape
                ]
            copy.target = aten.reshape.default if name in RESHAPES else aten.expand.default
            copy.args, copy.kwargs = (copy.args[0], shape), {}
        elif choice.strategy.starts and (starts := "tensors" not in named and piece_starts(node)):
            local = [start // parts for start in starts]
            if name == "slice":
                copy.args, copy.kwargs = (copy.args[0], named["dim"], *local), {}
            else:
                lengths = [stop - start for start, stop in pairwise(local)]
                copy.target, copy.args, copy.kwargs = (
                    aten.split_with_sizes.default,
                    (copy.args[0], lengths, named["dim"]),
                    {},
                )
        elif choice.strategy.scales and (key := next((key for key in ("groups", "num_groups") if key in named), None)):
            _set_argument(copy, key, named[key] // parts)

    def _summand(self, node: fx.Node, copy: fx.Node, shard: Any, bias: fx.Node | None) -> fx.Node:
        name, named, new = op_name(node), arguments(copy), self._adder(node)
        if name == "addmm":
            copy.target, copy.args, copy.kwargs = aten.mm.default, (named["mat1"], named["mat2"]), {}
        elif bias is not None:
            _set_argument(copy, "bias", None)
        elif name == "mean":
            before, after = (spec(each).shape[shard.dim] for each in (node.args[0], copy.args[0]))  # type: ignore[arg-type]
            return new(aten.mul.Tensor, (copy, float(after / before)))
        elif name == "embedding":
            start, stop, _ = stretch = self._stretch(shard)
            tokens, padding = named["indices"], named["padding_idx"]
            with self.graph.inserting_before(copy):
                absent = new(vocabulary.elsewhere, (tokens, *stretch), spec=spec(tokens)._replace(dtype=torch.bool))
                own = new(vocabulary.own_tokens, (tokens, absent, start), spec=spec(tokens))
            copy.args, copy.kwargs = (named["weight"], own, padding - start if start <= padding < stop else -1), {}
            column = contiguous((*spec(tokens).shape, sympy.Integer(1)), spec(absent))
            return new(
                aten.masked_fill.Scalar, (copy, new(aten.unsqueeze.default, (absent, -1), spec=column, view=True), 0)
            )
        return copy

    def _with_bias(self, node: fx.Node, total: fx.Node, bias: fx.Node) -> fx.Node:
        new = self._adder(node)
        bias = self._cast(bias, spec(node).dtype, node)
        if op_name(node) in CONVOLUTIONS:
            shape = (*spec(bias).shape, *[sympy.Integer(1)] * (len(spec(arguments(node)["weight"]).shape) - 2))
            bias = new(
                aten.reshape.default, (bias, list(map(int, shape))), spec=contiguous(shape, spec(bias)), view=True
            )
        return new(aten.add.Tensor, (total, bias))

    def _cross_entropy(self, node: fx.Node, copy: fx.Node, shard: Any) -> fx.Node:
        named, new = arguments(copy), self._adder(node)
        target, ignored = named["target"], named["ignore_index"]
        own, everyone = (
            contiguous((*map(sympy.Integer, (n, 2)), *spec(target).shape), spec(node)) for n in (1, self.tp_group.size)
        )
        args = named["self"], target, self._stretch(shard), ignored, spec(node).dtype
        statistics = new(vocabulary.class_statistics, args, spec=own)
        gather = Redistribution(Shard(0, (self.tp_group.size,)), REPLICATE)
        gathered = self._redistributed(statistics, gather, node, everyone)
        return new(vocabulary.joined_cross_entropy, (gathered, target, ignored, named["reduction"]))

    def _adder(self, node: fx.Node) -> Callable[..., fx.Node]:
        return partial(add, self.graph, like=facts(node), mode=facts(node).mode)

    def _stretch(self, shard: Any) -> tuple[int, int, int]:
        size = sum(shard.segments)
        [span] = shard.spans(size, self.tp_group.rank, self.tp_group.size)
        return span.start, span.stop, size

    def _cast(self, value: fx.Node, dtype: torch.dtype, user: fx.Node) -> fx.Node:
        if spec(value).dtype == dtype:
            return value
        return add(self.graph, aten.to.dtype, (value, dtype), facts(user), spec=spec(value)._replace(dtype=dtype))

    def _redistributed(self, value: fx.Node, move: Redistribution, user: fx.Node, whole: Spec) -> fx.Node:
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
        if not self.sizes.knows(whole.strides) or not all(self.sizes.shape(whole.strides)):
            return contiguous(shape, whole)
        strides = self.sizes.shape(whole.strides)
        return contiguous(shape, whole, sorted(range(len(shape)), key=lambda at: -strides[at]))


def _set_argument(node: fx.Node, name: str, value: Any) -> None:
    position = list(arguments(node)).index(name)
    if position < len(node.args):
        node.update_arg(position, value)
    else:
        node.update_kwarg(name, value)
