"""Follows one symbolic dimension through a graph. For the batch dimension, that tells whether examples ever meet.

A tensor is shared (it has no state here), has a `Layout` (each part comes from one item of the dimension, such as one
example), or is `Pooled`. When in doubt it is pooled: the user is then asked for a microbatch size, which is a nuisance
but never a wrong gradient.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import sympy
import torch
from torch import fx

from shardwright.torch.internals import arguments, tree_leaves
from shardwright.torch.nodes import ndim, producer, spec
from shardwright.torch.ops import Factor, OpCall, Trait, entry, has
from shardwright.torch.ops.indexing import is_mask
from shardwright.torch.program import ROWS, Signature, Sizes, Spec, facts

ONE = sympy.S.One
_SHAPE_ARGUMENTS = frozenset(("size", "sizes", "shape", "repeats", "dims", "output_size"))
_UNKNOWN_SIZE = 1009  # stands for a size that depends on values. As a prime, it has no factor in common with others


class Layout(NamedTuple):
    """Entry `i` along `dim` belongs to item `i // run % items`.

    With one item, the tensor is the same for all, as after `expand`. It then suits any multiple of its run.
    """

    dim: int
    run: sympy.Expr = ONE
    items: sympy.Expr = ONE
    order: fx.Node | None = None  # the mask that has selected the items, or the op that has sorted them
    holds: Literal["data", "positions", "permutation", "inverse"] = "data"  # all but data are good only as indices
    divisor: int = 1  # what a permutation's values have been divided by


class Pooled(NamedTuple):
    """Depends on several items, on their order or on their number."""

    cause: fx.Node


class Selection(NamedTuple):
    mask: fx.Node
    entries: sympy.Expr  # how many each of the mask's true values adds to the length: several, if the mask is broadcast


Layouts = Mapping[Any, Layout]


class DimensionFlow:
    def __init__(self, graph: fx.Graph, known: Sizes, symbol: sympy.Symbol, inputs: Mapping[int, int]) -> None:
        """`symbol` is the dimension's size. `inputs` says which dimension it is, for each input that has it."""
        self.known, self.symbol, self.inputs = known, symbol, inputs
        nodes = [node for node in graph.nodes if node.op != "output"]
        shapes = {size for node in nodes if (tensor := facts(node).spec) for size in tensor.shape}
        symbols = {each: _UNKNOWN_SIZE for size in shapes for each in size.free_symbols} | known.symbols
        # What holds as traced, for one item and for one more item is taken to hold for any number.
        self.sizes, self.one, self.more = (Sizes(symbols | {symbol: n}) for n in (known[symbol], 1, known[symbol] + 1))
        self.selections: dict[sympy.Expr, Selection] = {}  # by the length of `x[mask]`
        self.guards: set[sympy.Expr] = set()  # lengths that are equal as traced, and must stay so
        self.state: dict[fx.Node, Layout | Pooled] = {}
        for node in nodes:
            self.visit(node)

    @staticmethod
    def of_examples(graph: fx.Graph, signature: Signature) -> "DimensionFlow":
        inputs = {position: 0 for position, batched in enumerate(signature.batched) if batched}
        return DimensionFlow(graph, signature.traced, ROWS, inputs)

    def visit(self, node: fx.Node) -> Layout | Pooled | None:
        found = self._of_source(node) if facts(node).source else self._of_result(node)
        if found is not None:
            self.state[node] = found
        return found

    def varying_dims(self, tensor: Spec | None) -> list[int]:
        return [dim for dim, size in enumerate(tensor.shape if tensor else ()) if self._varies(size)]

    def has_dim(self, value: Any) -> bool:
        """Whether it is a tensor whose shape depends on the number of items."""
        return isinstance(value, fx.Node) and bool(self.varying_dims(facts(value).spec))

    def counts_items(self, value: Any) -> bool:
        """Whether it is a size that depends on their number."""
        source = facts(value).source if isinstance(value, fx.Node) else None
        return source is not None and source.kind == "size" and self._varies(source.key)

    def sums_items(self, node: fx.Node) -> bool:
        """Whether a loss, a matrix product or an opaque call adds up one term for each item."""
        call = OpCall(op := producer(node), [node], self.sizes, self.known)
        states: Any = {operand: self.state[operand] for operand in op.all_input_nodes if operand in self.state}
        apart = all(isinstance(state, Layout) and state.holds == "data" for state in states.values())
        if not (states and apart) or self._computes_with_count(call):
            return False
        factors = self._factors(call, None) if entry(op).terms or facts(op).opaque or "reduction" in call.named else []
        return any(not factor.bias and self._common(0, self._along(call, factor, states)) for factor in factors)

    def _of_source(self, node: fx.Node) -> Layout | Pooled | None:
        if (source := facts(node).source) and source.kind == "input" and source.key in self.inputs:
            return Layout(self.inputs[source.key], ONE, self.symbol)
        return Pooled(node) if self.has_dim(node) else None

    def _of_result(self, node: fx.Node) -> Layout | Pooled | None:
        op = producer(node)
        states: Any = {operand: self.state[operand] for operand in op.all_input_nodes if operand in self.state}
        if pooled := next((state for state in states.values() if isinstance(state, Pooled)), None):
            return self._by_expert(op, states) or pooled
        if facts(node).spec is None:
            return Pooled(node) if states else None
        if not (states or self.has_dim(node) or any(map(self.counts_items, op.all_input_nodes))):
            return None
        if (opaque := facts(op).opaque) and opaque.independent and node.args[1] in opaque.shared:
            return None if self.symbol is ROWS else Pooled(op)
        call = OpCall(op, [node], self.sizes, self.known)
        self._note_selection(call, states)
        dims = self.varying_dims(spec(node))
        if len(dims) == 1 and self._items(size := spec(node).shape[dims[0]]) is not None:
            found = self._by_indices(call, states, dims[0]) or self._by_factors(call, states, dims[0])
            if found and self._is_whole_cycles(size, found):
                return found
        return Pooled(op)

    def _varies(self, size: sympy.Expr) -> bool:
        return self.sizes[size] != self.more[size]

    def _items(self, size: sympy.Expr) -> sympy.Expr | None:
        """The number of items, or of selected ones, if the size is proportional to it."""
        for items in self.symbol, *self.selections:
            if all(at[size] == at[items] * self.one[size] for at in (self.sizes, self.more)):
                return items
        return None

    def _is_whole_cycles(self, length: sympy.Expr, layout: Layout) -> bool:
        """Whether that many entries end where the layout starts again, for any number of items."""
        cycles = [(at[length], at[layout.run] * at[layout.items]) for at in (self.sizes, self.one, self.more)]
        return self._items(length) is not None and all(cycle and not entries % cycle for entries, cycle in cycles)

    def _common(self, dim: int, layouts: Iterable[Layout | None]) -> Layout | None:
        """The layout that all of these agree on, along `dim`."""
        given: list[Any] = list(layouts)
        if None in given:
            return None
        lead = max(given, key=lambda each: (each.items != ONE, self.sizes[each.run]), default=Layout(dim))
        for each in given:
            own, common = self.sizes[each.run], self.sizes[lead.run]
            if not own or (common % own if each.items == ONE else (own, each.order) != (common, lead.order)):
                return None
            if each.items != ONE and self.known.knows([each.run, lead.run]):
                self.guards.add(sympy.Eq(each.run, lead.run).xreplace({self.symbol: self.known[self.symbol]}))
        return lead._replace(dim=dim)

    def _factors(self, call: OpCall, dim: int | None) -> list[Factor]:
        """Those that end in this dimension of the result, and along which any part stands on its own."""
        own = entry(call.node)
        describe = (own.example_factors if self.symbol is ROWS else None) or own.factors
        found = describe(call) if describe else []
        return [factor for factor in found if factor.dims[-1] == dim and not (factor.groups or factor.vocabulary)]

    def _along(self, call: OpCall, factor: Factor, layouts: Layouts) -> list[Layout | None]:
        """The layout that each operand would give the factor; `None` for one that has its items elsewhere."""
        found: list[Layout | None] = []
        for at, (operand, dim) in enumerate(zip(call.operands, factor.dims, strict=False)):
            if operand in layouts and layouts[operand].dim != dim:
                found.append(None)
            elif dim is not None:
                layout = layouts.get(operand) or Layout(dim, run=spec(operand).shape[dim])
                found.append(self._scaled(layout, factor.scales[at] / factor.scales[-1]) if factor.scales else layout)
        return found

    def _scaled(self, layout: Layout, scale: sympy.Expr) -> Layout | None:
        run = layout.run * scale
        if self.sizes[run] % 1 == 0 and not self._varies(run):
            return layout._replace(run=run)
        return layout._replace(run=ONE) if layout.items == ONE and self.sizes[1 / run] % 1 == 0 else None

    def _by_factors(self, call: OpCall, layouts: Layouts, dim: int) -> Layout | None:
        """The layout of the result, whose items lie along `dim`; `None` if the op lets them meet."""
        moved = has(call.node, Trait.KEEPS_ENTRIES) and len(call.operands) == 1
        still_indices = moved and spec(call.results[0]).dtype in (torch.int32, torch.int64)
        if not still_indices and any(layout.holds != "data" for layout in layouts.values()):
            return None
        for factor in self._factors(call, dim):
            found = self._common(dim, self._along(call, factor, layouts))
            if found and found.items == ONE:
                found = self._of_uniform_pieces(call, factor, layouts, found)
            aligned = found and all(self._is_whole_cycles(start, found) for start in factor.starts)
            if aligned and (factor.starts or not self._computes_with_count(call)):
                return found
        return None

    def _of_uniform_pieces(self, call: OpCall, factor: Factor, layouts: Layouts, uniform: Layout) -> Layout | None:
        """Pieces that are each the same for all items, such as ones and zeros, may differ from one another."""
        scales = factor.scales or (ONE,) * len(factor.dims)
        ends = zip(call.operands, scales, strict=False)
        lengths = [spec(each).shape[layouts[each].dim] * scale / scales[-1] for each, scale in ends if each in layouts]
        piece = min(lengths, key=self.sizes.__getitem__, default=None)
        if piece is None or self.sizes[piece] >= self.sizes[spec(call.results[0]).shape[uniform.dim]]:
            return uniform
        return self._common(uniform.dim, [uniform, self._in_order(uniform.dim, piece)])

    def _in_order(self, dim: int, length: sympy.Expr) -> Layout:
        """All of the first item's entries, then all of the second's, and so on."""
        return Layout(dim, length / self.symbol, self.symbol)

    def _computes_with_count(self, call: OpCall) -> bool:
        """Whether the number of items is an argument that is more than a shape."""
        values = (value for key, value in call.named.items() if key not in _SHAPE_ARGUMENTS)
        counted = any(map(self.counts_items, call.node.all_input_nodes))
        return counted and any(map(self.counts_items, tree_leaves(list(values))))

    # Indices whose values are known: positions, masks, and the permutations that route tokens to experts and back.

    def _note_selection(self, call: OpCall, layouts: Layouts) -> None:
        masks = [each for each in call.operands[1:] if each in layouts and is_mask(each)]
        if len(masks) == 1 and entry(call.node).indexing:
            lengths = [size for size in spec(call.results[0]).shape if size.is_Symbol and not self.known.knows([size])]
            if len(lengths) == 1 and not any(lengths[0] in spec(each).shape for each in call.operands):
                share = sympy.Mul(*spec(call.first).shape) / sympy.Mul(*spec(masks[0]).shape)
                entries = share if call.name == "masked_select" else ONE
                self.selections.setdefault(lengths[0], Selection(masks[0], entries))
                self.one.symbols[lengths[0]], self.more.symbols[lengths[0]] = 1, _UNKNOWN_SIZE + 2

    def _by_expert(self, op: fx.Node, states: Mapping[Any, Any]) -> Layout | None:
        """Each sorted token meets its own expert, although the offsets are counted over all the tokens."""
        tokens = states.get(op.args[0]) if has(op, Trait.GROUPED_MATMUL) and op.args[1] not in states else None
        return tokens if isinstance(tokens, Layout) and tokens.order else None

    def _by_indices(self, call: OpCall, layouts: Layouts, dim: int) -> Layout | None:
        result, first = call.results[0], layouts.get(call.operands[0]) if call.operands else None
        length = spec(result).shape[dim]
        if call.name == "arange" and (call.named.get("start", 0), call.named.get("step", 1)) == (0, 1):
            return Layout(dim, ONE, length, holds="positions")
        if first and first.holds == "permutation" and call.name == "floor_divide" and type(call.args[1]) is int:
            return first._replace(divisor=first.divisor * call.args[1])  # from a token's choice of expert to the token
        if first and call.name in ("sort", "argsort") and ndim(result) == 1:
            return self._sorted(call.node, first, length, indices=result is call.node or bool(result.args[1]))
        indexing = entry(call.node).indexing
        return self._indexed(*indexing(call), layouts, dim, length) if first and indexing else None

    def _sorted(self, sort: fx.Node, keys: Layout, length: sympy.Expr, indices: bool) -> Layout | None:
        if keys.holds == "permutation" and indices and keys.divisor == 1 and not arguments(sort)["descending"]:
            return keys._replace(holds="inverse") if self.sizes[keys.items] == self.sizes[length] else None
        in_order = keys.holds == "data" and self._common(0, [keys, self._in_order(0, length)])
        return Layout(0, ONE, length, sort, "permutation" if indices else "data") if in_order else None

    def _indexed(
        self, table: Any, indices: Mapping[int, fx.Node], written: Any, layouts: Layouts, dim: int, length: sympy.Expr
    ) -> Layout | None:
        """The layout of `table[indices]`, or of the table once it is `written`, if an index picks among the items."""
        own = layouts[table]
        index, value = indices.get(own.dim), layouts.get(written)
        others = [layout for operand, layout in layouts.items() if operand not in (table, index, written)]
        if index not in layouts or any(layout.holds != "data" for layout in (own, *others)):
            return None
        picks, size = layouts[index], spec(table).shape[own.dim]
        picked = self._common(dim, [self._picked(own, size, index, picks, length), *others])
        if written is None or picked is None:
            return picked
        if len({layouts[i].dim - ndim(i) for i in indices.values() if i in layouts and not is_mask(i)}) > 1:
            return None  # the indices broadcast to every pair of items
        if value and value.holds != "data":
            inverts = (picks.holds, value.holds, picks.divisor, own.items) == ("permutation", "positions", 1, ONE)
            return picks._replace(holds="inverse") if inverts and ndim(table) == ndim(written) == 1 else None
        if picks.holds == "positions":
            each_once = self.sizes[picks.run] == 1 and self.sizes[picks.items] == self.sizes[size]
            return self._common(dim, filter(None, (own, picked, value))) if each_once else None
        # Only a selection, whose length is not known, can be matched by values that are not the items' own.
        shape, at = spec(written).shape if isinstance(written, fx.Node) else (), max(indices) - ndim(table)
        spans = len(shape) >= -at and shape[at] != 1
        if picks.holds == "inverse" or (not self._common(dim, [picked, value]) if value else spans):
            return None
        return self._common(dim, [own, picks if picks.holds == "data" else self._in_order(dim, size)])

    def _picked(self, own: Layout, size: sympy.Expr, index: Any, picks: Layout, length: sympy.Expr) -> Layout | None:
        """The layout of what an index picks from a dimension of that `size`, which has the `own` layout."""
        if picks.holds == "data":
            selects = is_mask(index) and self._common(0, [own, picks])
            return Layout(0, ONE, self._items(length), order=index) if selects else None
        if picks.holds == "positions":
            return own._replace(run=picks.run * own.run) if self._is_whole_cycles(picks.items, own) else None
        if self.sizes[size] * picks.divisor != self.sizes[picks.items]:
            return None
        if picks.holds == "inverse":
            return self._in_order(0, size * picks.run) if own.order is picks.order else None
        in_order = self._common(0, [own, self._in_order(0, size)])
        return Layout(0, picks.run, picks.items, picks.order) if in_order else None
