"""Gives a graph the spellings that the search for dead positions knows. What it computes stays the same."""

from dataclasses import replace
from functools import cache

import sympy
import torch
from torch import fx

from shardwright.torch.nodes import add, op_name, operations, spec
from shardwright.torch.ops import OpCall
from shardwright.torch.ops.matmul import batched_product
from shardwright.torch.program import ROWS, Signature, Sizes, facts

aten = torch.ops.aten


def spell_plainly(graph: fx.Graph, signature: Signature) -> Signature:
    """Equal sizes get one symbol, a size that is always 1 becomes that, and an einsum that is a `matmul` becomes one.

    Returns the signature with guards that keep those sizes equal.
    """
    sizes, same = signature.traced, _equal_lengths(signature)
    larger = Sizes({symbol: 2 * size + 1 for symbol, size in sizes.symbols.items()})

    @cache
    def plainly(size: sympy.Expr) -> sympy.Expr:
        return sympy.S.One if sizes.knows([size]) and sizes[size] == larger[size] == 1 else size.xreplace(same)

    for node in graph.nodes:
        if node.op != "output" and (tensor := facts(node).spec):
            facts(node).spec = tensor._replace(shape=tuple(map(plainly, tensor.shape)))
        elif node.op == "placeholder" and (source := facts(node).source) and source.kind == "size":
            facts(node).source = source._replace(key=source.key.xreplace(same))
    for node in operations(graph):
        if op_name(node) == "einsum":
            _as_matmul(OpCall(node, [node], sizes, sizes))
    return replace(signature, guards=(*signature.guards, *(sympy.Eq(*pair) for pair in same.items())), _bound={})


def _equal_lengths(signature: Signature) -> dict[sympy.Symbol, sympy.Symbol]:
    """Of symbols that are equal as traced and that a guard relates, such as the lengths of inputs and of labels."""
    groups: list[set[sympy.Symbol]] = []
    for guard in signature.guards:
        symbols = guard.free_symbols & signature.traced.symbols.keys() - {ROWS}
        for length in {signature.traced[symbol] for symbol in symbols}:
            group = {symbol for symbol in symbols if signature.traced[symbol] == length}
            groups = [*(other for other in groups if not other & group), group.union(*(g for g in groups if g & group))]
    return {symbol: min(group, key=str) for group in groups for symbol in sorted(group, key=str)[1:]}


def _as_matmul(einsum: OpCall) -> None:
    if (transposed := batched_product(einsum)) is None:
        return
    node, (left, right) = einsum.node, einsum.named["tensors"]
    if transposed:
        shape, strides = ((*sizes[:-2], sizes[-1], sizes[-2]) for sizes in (spec(right).shape, spec(right).strides))
        with node.graph.inserting_before(node):
            result = spec(right)._replace(shape=shape, strides=strides)
            right = add(node.graph, aten.transpose.int, (right, -2, -1), facts(node), spec=result, view=True)
    node.target, node.args, node.kwargs = aten.matmul.default, (left, right), {}
