"""Rewrites a program for one rank of a context-parallel group: each op on packed tokens runs on the rank's own.

Every other op runs on every rank, on tokens that are gathered for it. The ranks sum their parameters' gradients as
replicas do, so each starts from its share of the loss's gradient.
"""

from dataclasses import replace
from functools import cache, partial
from math import gcd
from typing import Any

import sympy
import torch
from torch import fx

from shardwright.core.errors import InputError
from shardwright.core.graph import CpAttention
from shardwright.torch.collectives import AxisGroup
from shardwright.torch.internals import arguments
from shardwright.torch.kernels import packed_attention, packing
from shardwright.torch.kernels.liveness import Liveness
from shardwright.torch.kernels.token_exchange import TokenExchange, label_weight, share_gradient
from shardwright.torch.kernels.token_ownership import GatheredAttention, TokenOwnership
from shardwright.torch.nodes import (
    add,
    add_source,
    cast_to,
    contiguous,
    ndim,
    op_name,
    operations,
    set_argument,
    spec,
    where,
)
from shardwright.torch.ops import Trait, has
from shardwright.torch.passes.rewriting import PassContext, Resizer, copy_graph, draw_apart, with_graph
from shardwright.torch.program import MEAN, SUM, Program, Source, TokenAxis, facts, results, set_results


def split_positions(program: Program, context: PassContext) -> Program:
    group = context.cp_group
    if group.size == 1:
        return program
    if call := next((call for call in program.opaque_calls if call.draws or call.has_own_backward), None):
        fault = "draw their own numbers" if call.draws else "have a part of the gradient"
        raise InputError(f"Ranks that share a row would each {fault} in {call.description}. Use cp=1.")
    graph, signature, attention = copy_graph(program), program.signature, None
    liveness, packed = Liveness.of(program), set[sympy.Symbol]()
    if liveness:
        writer = _Writer(graph, liveness, group, context.cp_attention)
        for node in operations(graph):
            writer.rewrite(node)
        padded, traced, attention = writer.liveness.padded, signature.traced, writer.attention
        signature = replace(signature, traced=traced.with_symbols({each: traced[padded[each]] for each in padded}))
        packed = set(padded)
    for node in operations(graph):
        if has(node, Trait.FUSED_LOSS) and packed.isdisjoint(spec(node).shape):
            node.target = node.target.__self__.shared_among(group.size).linear_cross_entropy  # type: ignore[union-attr]
    loss = results(graph).loss
    with graph.inserting_before(graph.output_node()):
        set_results(graph, loss=add(graph, share_gradient, (loss, group.size), facts(loss), kernel="plain", view=True))
    described = replace(program.graph, cp=group.size, cp_attention=attention)
    return with_graph(replace(program, graph=described, signature=signature), graph)


class _Writer:
    def __init__(self, graph: fx.Graph, whole: Liveness, group: AxisGroup, preferred: CpAttention | None) -> None:
        self.graph, self.group, self.exchange = graph, group, TokenExchange("cp", group)
        self.symbol_of = {node: key[1] for node in graph.find_nodes(op="placeholder") if (key := _selection_key(node))}
        self.rules = {rule.pairs: rule for rule in whole.attentions}
        users = ((symbol, user) for node, symbol in self.symbol_of.items() for user in node.users)
        gathering = {
            symbol for symbol, user in users if preferred == "all-gather" or not self._has_heads_to_share(user)
        }
        self.gathered = {
            pairs: GatheredAttention(pairs, rule.queries, rule.keys, _symbol("keys", pairs))
            for pairs, rule in self.rules.items()
            if pairs in gathering
        }
        self.own = {each: _symbol("own", each) for each in whole.padded if each not in self.rules or each in gathering}
        self.ownership = TokenOwnership(group, self.own, list(self.gathered.values()))
        padded = {own: sympy.ceiling(whole.padded[each] / group.size) for each, own in self.own.items()}
        padded |= {each.fetched: whole.padded[each.keys] for each in self.gathered.values()}
        self.liveness = replace(whole, padded={**whole.padded, **padded}, ownership=self.ownership)
        self.resizer, self._route = Resizer(graph, self.own), cache(self._new_route)
        self._selection = cache(lambda symbol: add_source(graph, Source("selection", (self.liveness, symbol))))

    @property
    def attention(self) -> CpAttention | None:
        return None if not self.rules else "all-gather" if len(self.gathered) == len(self.rules) else "all-to-all"

    def rewrite(self, node: fx.Node) -> None:
        args: list[Any] = list(node.args)
        selections = [each for each in node.all_input_nodes if each in self.symbol_of]
        symbols = [self.symbol_of[each] for each in selections]
        for each, symbol in zip(selections, symbols, strict=True):
            own = symbol if node.target is packing.unpack else self.own.get(symbol, symbol)
            node.replace_input_with(each, self._selection(own))
        is_own = self.resizer.resize(node)
        if is_own:
            draw_apart(node, self.group)
        with self.graph.inserting_before(node):
            if node.target is packing.narrow_packed:
                route, count = self._route(symbols[0], self.own[symbols[1]]), self.resizer.size(symbols[0])
                node.target, node.args = self.exchange.fetch_tokens, (args[0], route, *args[3:5], count)
            elif node.target is packing.unpack:
                node.update_arg(0, self._fetch(args[0], facts(args[0]).tokens, symbols[0], symbols[0], node))
            elif symbols and symbols[0] in self.gathered:
                self._fetch_keys(node, self.gathered[symbols[0]])
            elif node.target is packed_attention.packed_attention:
                self._share_heads(node, self.rules[symbols[0]].queries, self.rules[symbols[0]].keys)
            elif not is_own and facts(node).mixture is None and any(map(self._holds_own, node.all_input_nodes)):
                self._complete_loss(node)

    def _holds_own(self, node: fx.Node) -> bool:
        tensor = facts(node).spec
        return bool(tensor and any(size.has(*self.own.values()) for size in tensor.shape))

    def _complete_loss(self, node: Any) -> None:
        """The only op that reduces over packed tokens is a loss with one number for its result."""
        assert has(node, Trait.CLASS_LOSS), f"{where(node)} would see only one rank's tokens"
        named, users, dtype = arguments(node), list(node.users), spec(node).dtype
        wide = spec(node)._replace(dtype=torch.promote_types(dtype, torch.float32))
        with self.graph.inserting_before(node.next):
            total = self._add(self.exchange.sum_over_ranks, (cast_to(node, wide.dtype, facts(node)),), node, spec=wide)
            if named["reduction"] == MEAN:
                set_argument(node, "reduction", SUM)
                labels = named["target"], named["weight"], named["ignore_index"], wide.dtype
                own = self._add(label_weight, labels, node, spec=wide)
                count = self._add(self.exchange.sum_over_ranks, (own,), node, spec=wide)
                total = add(self.graph, torch.ops.aten.div.Tensor, (total, count), facts(node), spec=wide)
            total = cast_to(total, dtype, facts(node))
        for user in users:
            user.replace_input_with(node, total)

    def _has_heads_to_share(self, node: Any) -> bool:
        """Of an op that takes an attention's segments. A bias for each head, or for each pair, stays with its query."""
        if node.target is packed_attention.packed_attention:
            return bool(spec(node.args[0]).shape[1] % self.group.size == 0)
        return op_name(node) in ("segment_biases", "causal_biases") and spec(node).shape[1] == 1

    def _fetch_keys(self, node: Any, attention: GatheredAttention) -> None:
        positions = {
            packed_attention.packed_attention: (1, 2),
            packed_attention.packed_scores: (1,),
            packed_attention.packed_mixture: (1,),
        }
        for position in positions.get(node.target, ()):
            keys = self._as_used(node.args[position], node)
            axis = TokenAxis(ndim(keys) - (1 if node.target is packed_attention.packed_scores else 2), sympy.S.One)
            node.update_arg(position, self._fetch(keys, axis, attention.keys, attention.fetched, node))

    def _fetch(self, value: fx.Node, axis: Any, dealt: sympy.Symbol, needed: sympy.Symbol, user: fx.Node) -> fx.Node:
        shape = [size.xreplace({self.own[dealt]: needed}) for size in spec(value).shape]
        args = value, self._route(dealt, needed), axis.dim, self.resizer.size(axis.stride), self.resizer.size(dealt)
        result = contiguous(shape, spec(value), sorted(range(len(shape)), key=lambda dim: dim != axis.dim))
        return self._add(self.exchange.fetch_tokens, args, user, spec=result)

    def _share_heads(self, node: Any, queries: sympy.Symbol, keys: sympy.Symbol) -> None:
        """Key heads are repeated until the ranks can share them too."""
        ranks, own_result, by_token = self.group.size, spec(node), partial(contiguous, order=(0, 2, 1, 3))
        for position, tokens in enumerate((queries, keys, keys)):
            value = self._as_used(node.args[position], node)
            one, heads, _, width = spec(value).shape
            repeats = ranks // gcd(int(heads), ranks)
            result = by_token((one, heads * repeats / ranks, tokens, width), spec(value))
            args = value, self._route(tokens, tokens), repeats
            node.update_arg(position, self._add(self.exchange.scatter_heads, args, node, spec=result))
        one, heads, _, width = own_result.shape
        facts(node).spec, users = by_token((one, heads / ranks, queries, width), own_result), list(node.users)
        with self.graph.inserting_after(node):
            changes = {"spec": by_token(own_result.shape, own_result), "tokens": facts(node).tokens}
            gathered = self._add(self.exchange.gather_heads, (node, self._route(queries, queries)), node, **changes)
        for user in users:
            user.replace_input_with(node, gathered)

    def _as_used(self, value: fx.Node, user: fx.Node) -> fx.Node:
        """It travels in the precision that autocast would give it."""
        narrower = spec(user).dtype.itemsize < spec(value).dtype.itemsize
        return cast_to(value, spec(user).dtype, facts(user)) if narrower else value

    def _add(self, op: Any, args: tuple, user: fx.Node, **changes: Any) -> fx.Node:
        return add(self.graph, op, args, facts(user), kernel="plain", **changes)

    def _new_route(self, dealt: sympy.Symbol, needed: sympy.Symbol) -> fx.Node:
        self.ownership.routes.append((dealt, needed))
        return add_source(self.graph, Source("route", (dealt, needed)))


def _selection_key(node: fx.Node) -> Any:
    source = facts(node).source
    return source.key if source and source.kind == "selection" else None


def _symbol(prefix: str, whole: sympy.Symbol) -> sympy.Symbol:
    return sympy.Symbol(f"{prefix}_{whole}", integer=True, positive=True)
