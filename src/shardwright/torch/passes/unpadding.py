"""Runs each op only on the tokens that can reach the loss, packed into one row, and attention segment by segment.

A packed tensor keeps its dimensions. Its rows become one, and the length of that is a symbol whose value every rank
finds from the batch before the step. So one program serves any padding and any labels.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import fx

from shardwright.torch.analysis.dead_positions import (
    Attention,
    DeadPositions,
    Demand,
    Packed,
    Sequence,
    broadcast_rank,
    is_factory,
)
from shardwright.torch.analysis.token_layouts import ONE, Shape, packed_shape, packed_stride
from shardwright.torch.kernels import packed_attention, packing
from shardwright.torch.kernels.attention import attention
from shardwright.torch.kernels.masks import Mask, causal_biases
from shardwright.torch.nodes import add, add_source, contiguous, ndim, resized, size_argument, spec
from shardwright.torch.ops import Trait, has
from shardwright.torch.passes.liveness_rules import Symbols
from shardwright.torch.passes.plain_spelling import spell_plainly
from shardwright.torch.passes.rewriting import PassContext, copy_graph, copy_node, with_graph
from shardwright.torch.program import Program, Sizes, Source, TokenAxis, facts, results

aten = torch.ops.aten


def unpad(program: Program, context: PassContext) -> Program:
    if not context.unpad:
        return program
    graph = copy_graph(program)
    signature = spell_plainly(graph, program.signature)
    found = DeadPositions(program, graph, every_layer=context.cp_group.size > 1)
    if not found.packed:
        return program
    symbols, traced = Symbols(found, spec(results(graph).loss).device), signature.traced
    sizes = traced.with_symbols({symbol: traced[size] for symbol, size in symbols.liveness.padded.items()})
    writer = _Writer(found.packed, symbols, sizes)
    for node in list(graph.nodes):
        writer.write(node)
    unpadded = replace(program, signature=replace(signature, traced=sizes))
    return with_graph(unpadded, writer.graph)


def _token_axis(demand: Demand) -> TokenAxis | None:
    is_pairs = isinstance(demand.among, Attention)
    return None if is_pairs else TokenAxis(demand.layout[-1].dim, packed_stride(demand.layout))


class _Writer:
    def __init__(self, packed: Mapping[fx.Node, Packed], symbols: Symbols, sizes: Sizes) -> None:
        self.graph, self.packed, self.symbols, self.sizes = fx.Graph(), packed, symbols, sizes
        self.copies: dict[fx.Node, fx.Node] = {}  # what stands for each of the program's nodes, packed or whole
        self.versions: dict[Any, fx.Node] = {}  # in another form, once for all the ops that need it so
        self._size = cache(partial(size_argument, self.graph))
        self._selection = cache(lambda symbol: add_source(self.graph, Source("selection", (symbols.liveness, symbol))))

    def write(self, node: fx.Node) -> None:
        step = self.packed.get(node)
        if step is None:
            self.copies[node] = copy_node(self.graph, node, partial(self._whole, user=node))
            return
        operands = {each: self._operand(each, step, node) for each in node.all_input_nodes}
        bias = self._segment_biases(node, step.attention) if step.attention and node.target is attention else None
        copy = self.copies[node] = copy_node(self.graph, node, operands.__getitem__)
        if facts(node).spec and ndim(node) and step.demand.layout:
            facts(copy).spec = resized(spec(node), self._shape(node, step.demand), self.sizes)
            facts(copy).tokens = _token_axis(step.demand)
        facts(copy).by_token = isinstance(step.demand.among, Sequence) and not (step.attention or step.is_loss)
        facts(copy).mixture = step.mixture
        if bias:
            copy.update_arg(3, bias)
        if step.attention:
            self._attend_by_segment(copy, step)
        elif has(node, Trait.RESHAPE | Trait.EXPAND):
            copy.target = aten.reshape.default if has(node, Trait.RESHAPE) else aten.expand.default
            copy.args, copy.kwargs = (copy.args[0], self._sizes(spec(copy).shape)), {}
        elif step.is_loss and ndim(node):
            self._finish_loss(node, copy, step.demand)

    def _operand(self, value: fx.Node, step: Packed, user: fx.Node) -> fx.Node:
        demand, held = step.operands.get(value), self._held(value)
        if step.routed_tokens and not held and (resized_copy := self._for_packed_count(value, step)):
            return resized_copy
        if demand is None:
            return self._whole(value, user) if facts(value).spec else self.copies[value]
        symbol = self.symbols.of(demand)
        if held and self.symbols.of(held) == symbol:
            return self.copies[value]
        shape, wanted = self._shape(value, demand, broadcast_rank(value, user)), self._selection(symbol)
        if held:
            place = held.layout[-1].dim, self._size(packed_stride(held.layout))
            args = self._selection(self.symbols.of(held)), wanted, *place
            version = self._version(packing.narrow_packed, value, args, shape, user)
        else:
            axes = tuple((dim, self._size(stride), self._size(size)) for dim, stride, size in demand.layout)
            version = self._version(packing.pack, value, (wanted, axes), shape, user)
        facts(version).tokens = _token_axis(demand)
        return version

    def _for_packed_count(self, value: fx.Node, step: Packed) -> fx.Node | None:
        """A size that counts the tokens of a mixture's experts, or a new tensor with so many entries."""
        source, demand = facts(value).source, step.operands.get(value)
        if source and source.kind == "size" and source.key.free_symbols:
            return self._size(source.key / step.routed_tokens * self.symbols.of(step.demand))  # type: ignore[return-value]
        if not (demand and is_factory(value)):
            return None
        copy = copy_node(self.graph, value, lambda size: self._for_packed_count(size, step) or self.copies[size])
        facts(copy).spec, facts(copy).mixture = contiguous(self._shape(value, demand), spec(value)), step.mixture
        return copy

    def _whole(self, value: fx.Node, user: fx.Node) -> fx.Node:
        """The user reads none of the tokens that were skipped."""
        if (held := self._held(value)) is None:
            return self.copies[value]
        return self._version(packing.unpack, value, (self._selection(self.symbols.of(held)),), spec(value).shape, user)

    def _held(self, value: fx.Node) -> Demand | None:
        step = self.packed.get(value)
        return step.demand if step and not step.is_loss else None

    def _version(self, op: Callable[..., Any], value: fx.Node, args: tuple, shape: Shape, user: fx.Node) -> fx.Node:
        if (key := (value, args, shape)) not in self.versions:
            result, args = contiguous(shape, spec(value)), (self.copies[value], *args, self._sizes(shape))
            self.versions[key] = add(self.graph, op, args, facts(user), spec=result, kernel="plain")
        return self.versions[key]

    def _shape(self, node: fx.Node, demand: Demand, rank: int = 0) -> Shape:
        shape = (ONE,) * (rank - ndim(node)) + spec(node).shape
        return packed_shape(shape, demand.layout, self.symbols.of(demand))

    def _sizes(self, shape: Shape) -> list[Any]:
        return [self._size(size) for size in shape]

    def _attend_by_segment(self, node: fx.Node, step: Packed) -> None:
        assert step.attention is not None
        segments = self._selection(self.symbols.pairs(step.attention))
        if node.target is attention:
            node.target = packed_attention.packed_attention
            node.update_arg(4, segments)
        elif len(step.operands) == 1:
            node.target, node.args = packed_attention.packed_softmax, (node.args[0], segments, spec(node).dtype)
        else:
            makes_pairs = isinstance(step.demand.among, Attention)
            node.target = packed_attention.packed_scores if makes_pairs else packed_attention.packed_mixture
            node.args = (*node.args, segments)
        node.kwargs, facts(node).kernel = {}, "plain"

    def _segment_biases(self, node: Any, own: Attention) -> fx.Node | None:
        """The op that builds a fused attention's masks for the segments that need one, unless it has packed pairs."""
        op: Callable[..., Any]
        dense, symbol = node.args[3], self.symbols.pairs(own)
        if isinstance(own.mask, Mask):
            op, args, like = own.mask.segment_biases, self.copies[dense].args[1:], dense
        elif own.mask == "causal":
            op, args, like = causal_biases, (spec(node).dtype,), node
        else:
            return None
        if (key := (op, args, symbol)) not in self.versions:
            heads = spec(dense).shape[-3] if dense and ndim(dense) > 2 else ONE
            result, args = contiguous((ONE, heads, ONE, symbol), spec(like)), (self._selection(symbol), *args)
            self.versions[key] = add(self.graph, op, args, facts(like), spec=result, kernel="plain")
        return self.versions[key]

    def _finish_loss(self, node: fx.Node, copy: fx.Node, demand: Demand) -> None:
        """A token that is skipped has a loss of zero."""
        selection = self._selection(self.symbols.of(demand))
        if has(node, Trait.FUSED_LOSS):
            copy.target = node.target.__self__.on_packed_tokens().linear_cross_entropy  # type: ignore[union-attr]
            copy.update_arg(6, [selection, *copy.args[6]])  # type: ignore[misc]
        self.copies[node] = self._version(packing.unpack, node, (selection,), spec(node).shape, node)
