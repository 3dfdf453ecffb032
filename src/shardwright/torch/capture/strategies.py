"""The ways in which each torch op can be shared out over devices."""

from collections.abc import Hashable, Sequence
from itertools import accumulate
from math import lcm, prod
from typing import Any, cast

import sympy
import torch
from torch import fx

from shardwright.core.dimension_relations import Strategy, labelled_strategies, reshape_strategies
from shardwright.torch.capture.families import (
    CONVOLUTIONS,
    ELEMENTWISE,
    ELEMENTWISE_LOSSES,
    EXPANDS,
    MOVES,
    RESHAPES,
    SPLITS,
    names,
)
from shardwright.torch.capture.nodes import chunked_loss, is_custom, is_pointwise, op_name, spec
from shardwright.torch.internals import arguments, tree_leaves
from shardwright.torch.program import Sizes

Labels = Sequence[Hashable]
Strategies = tuple[Strategy, ...]

_ELEMENTWISE = (ELEMENTWISE | EXPANDS | ELEMENTWISE_LOSSES) | names(
    "dropout copy fill zero bernoulli log_sigmoid polar complex zeros_like ones_like full_like hardswish hardsigmoid "
    "broadcast_tensors"
)
_ALONG = names(
    "softmax log_softmax cumsum cumprod sort argsort topk argmax argmin amax amin max min var std var_mean prod "
    "logsumexp linalg_vector_norm any all flip roll index_select select unbind narrow glu nansum sum mean"
)
_SPATIAL = ("max_pool", "avg_pool", "adaptive_", "upsample_", "reflection_pad", "replication_pad")
# These mix all their entries, or only ever see whole tensors. They get those, and are not worth reporting.
_WHOLE = names(
    "gather scatter scatter_add index_put index_add index_copy one_hot histc bincount nonzero item write_through "
    "batch_norm instance_norm nll_loss nll_loss_nd masked_select masked_scatter feature_dropout outer lstm gru "
    "count_labels _assert_async _weight_norm"
)


class Ends:
    """One op's tensors, and its rule."""

    def __init__(
        self, node: fx.Node, operands: Sequence[fx.Node], results: Sequence[fx.Node], sizes: Sizes, known: Sizes
    ) -> None:
        """`sizes` has a number for every size, and `known` only for those that do not depend on values."""
        self.node, self.operands, self.results, self.sizes, self.known = node, operands, results, sizes, known
        self.name, self.named = op_name(node), arguments(node)
        self.first: Any = node.args[0] if node.args else None
        self.summed = 0  # of a product: how many terms each entry of the result adds up

    def strategies(self) -> Strategies | None:
        name = self.name
        if not self.operands or not self.results or name in _WHOLE:
            return ()
        if "grouped_mm" in name:
            return self._grouped()
        if is_custom(self.node):
            return None
        rules = (
            (RESHAPES, self._reshape),
            (MOVES - EXPANDS, self._permute),
            (SPLITS | {"slice"}, self._cut),
            (("cat", "concat", "concatenate", "stack"), self._join),
            (("linear", "addmm", "baddbmm", "mm", "bmm", "matmul"), self._product),
            (CONVOLUTIONS, self._convolution),
            (("layer_norm", "rms_norm", "tril", "triu", "pad", "constant_pad_nd", "repeat", "unfold"), self._leading),
            (("view_as_real", "view_as_complex"), self._leading),
        )
        for members, rule in rules:
            if name in members:
                return rule()
        if own := getattr(self, f"_on_{name}", None):
            return own()
        if name.startswith(_SPATIAL):
            return self._leading()
        if name in _ALONG and "other" not in self.named:
            return self._along()
        return self._elementwise() if name in _ELEMENTWISE or is_pointwise(self.node) else None

    def _labelled(self, operands: Sequence[tuple[Any, Labels]], result: Labels) -> Strategies:
        """An operand that is not listed stays whole. All results have the same labels."""
        terms: dict[Any, list[Hashable]] = {}
        for operand, labels in operands:
            if operand in self.operands:
                own = [None if size == 1 else label for size, label in zip(spec(operand).shape, labels, strict=True)]
                if terms.setdefault(operand, own) != own:
                    return ()
        strategies = labelled_strategies(
            [terms.get(operand, ()) for operand in self.operands], [result] * len(self.results)
        )
        return tuple(strategy for strategy in strategies if any(dim is not None for dim in strategy.dims))

    def _biased(self, strategies: Strategies, bias: Any, addable: bool = True) -> Strategies:
        if bias not in self.operands:
            return strategies
        added = self.operands.index(bias)
        return tuple(
            strategy._replace(added=added) if strategy.sums else strategy
            for strategy in strategies
            if addable or not strategy.sums
        )

    def _elementwise(self) -> Strategies:
        rank = _rank(self.results[0])
        if self.named.get("reduction") or any(_rank(end) > rank for end in (*self.operands, *self.results)):
            return ()
        if self.name in EXPANDS and not self.known.knows(spec(self.node).shape):  # its size could not be written anew
            return ()
        return self._labelled([(each, range(rank - _rank(each), rank)) for each in self.operands], range(rank))

    def _reshape(self) -> Strategies:
        before, after = spec(self.first), spec(self.node)
        if before.dtype != after.dtype or sum(not self.known.knows([size]) for size in after.shape) > 1:
            return ()
        strategies = reshape_strategies(self.sizes.shape(before.shape), self.sizes.shape(after.shape))

        def holds_at_any_size(old: Any, new: Any) -> bool:
            return bool((sympy.Mul(*before.shape[old + 1 :]) / sympy.Mul(*after.shape[new + 1 :])).is_Rational)

        return (
            tuple(strategy for strategy in strategies if holds_at_any_size(*strategy.dims))
            if len(self.operands) == 1
            else ()
        )

    def _permute(self) -> Strategies:
        probe = torch.empty(tuple(range(2, _rank(self.first) + 2)), device="meta")
        order = self.node.target(probe, *self.node.args[1:], **self.node.kwargs).shape  # type: ignore[operator]
        return self._labelled([(self.first, probe.shape)], order)

    def _along(self) -> Strategies:
        """The op works along the dimensions that it names. Only a sum or a mean can have one of those split."""
        rank = _rank(self.first)
        asked = [dim for dim in tree_leaves([self.named.get("dim"), self.named.get("dims")]) if dim is not None]
        dims = {dim % max(rank, 1) for dim in asked} or set(range(rank))
        adds = self.name in ("sum", "mean") and spec(self.node).dtype.is_floating_point
        result = [
            None if dim in dims else dim for dim in range(rank) if dim not in dims or _rank(self.results[0]) == rank
        ]
        if len(result) != _rank(self.results[0]):
            return ()
        return self._labelled([(self.first, [dim if adds or dim not in dims else None for dim in range(rank)])], result)

    def _leading(self) -> Strategies:
        """The op leaves some dimensions alone, which keep their places."""
        before, after, named = spec(self.first).shape, spec(self.results[0]).shape, self.named
        kept = set(range(min(len(before), len(after))))
        if "normalized_shape" in named:
            kept = set(range(len(before) - len(named["normalized_shape"])))
        elif "pad" in named:
            kept -= {len(before) - 1 - at // 2 for at, amount in enumerate(named["pad"]) if amount != 0}
        elif self.name == "repeat":
            kept = {dim for dim in kept if len(before) == len(after) and named["repeats"][dim] == 1}
        elif self.name == "unfold":
            kept -= {named["dimension"] % len(before)}
        elif self.name in ("tril", "triu"):
            kept = set(range(len(before) - 2))
        elif self.name.startswith(_SPATIAL):
            kept = set(range(len(before) - next((n for n in (1, 2, 3) if f"{n}d" in self.name), len(before))))
        labels = [[dim if dim in kept else None for dim in range(len(shape))] for shape in (before, after)]
        return self._labelled([(self.first, labels[0])], labels[1])

    def _cut(self) -> Strategies:
        shape = spec(self.first).shape
        dim = self.named["dim"] % len(shape)
        labels = [None if other == dim else other for other in range(len(shape))]
        strategies, starts = self._labelled([(self.first, labels)], labels), piece_starts(self.node)
        if starts is None or len(self.operands) > 1:
            return strategies
        own = starts[:1] if self.name == "slice" else [starts[result.args[1]] for result in self.results]  # type: ignore[index]
        return (*strategies, Strategy((dim,) * (1 + len(own)), starts=(0, *own)))

    def _join(self) -> Strategies:
        tensors, rank = self.named["tensors"], _rank(self.node)
        dim = self.named["dim"] % rank
        labels = [None if other == dim else other for other in range(rank)]
        own = [label for label in labels if label is not None or self.name != "stack"]
        if any(_rank(tensor) != len(own) for tensor in tensors):
            return ()
        strategies = self._labelled([(tensor, own) for tensor in tensors], labels)
        if self.name == "stack" or len(set(tensors)) < len(tensors) or not spec(self.node).shape[dim].is_Integer:
            return strategies
        starts = list(accumulate((int(spec(tensor).shape[dim]) for tensor in tensors), initial=0))
        return (*strategies, Strategy((dim,) * len(starts), starts=(*starts[:-1], 0)))

    def _product(self) -> Strategies:
        args: Any = self.node.args
        if self.name == "linear":
            left, right, bias = self.named["input"], self.named["weight"], self.named["bias"]
        else:
            bias, left, right = args[:3] if "add" in self.name else (None, *args[:2])
        rows, columns = ["row"] * (_rank(left) > 1), ["column"] * (_rank(right) > 1)
        batch = range(_rank(self.node) - len(rows) - len(columns))
        result = [*batch, *rows, *columns]
        inner = [*columns, "inner"] if self.name == "linear" else ["inner", *columns]
        terms = [(left, [*batch, *rows, "inner"]), (right, [*batch, *inner]), (bias, result)]
        aligned = [(tensor, labels[len(labels) - _rank(tensor) :]) for tensor, labels in terms if tensor is not None]
        self.summed = self.sizes[spec(left).shape[-1]]
        plain = self.name != "baddbmm" and self.named.get("alpha", 1) == self.named.get("beta", 1) == 1
        return self._biased(self._labelled(aligned, result), bias, plain and bias not in (left, right))

    def _on_einsum(self) -> Strategies:
        left, arrow, right = self.named["equation"].replace(" ", "").partition("->")

        def labels(term: str, tensor: fx.Node) -> list[Hashable]:
            before, dots, after = term.partition("...")
            return [*before, *range(len(before) + len(after) - _rank(tensor) if dots else 0, 0), *after]

        terms = [(t, labels(term, t)) for term, t in zip(left.split(","), self.named["tensors"], strict=True)]
        if not arrow:
            return ()
        result = labels(right, self.node)
        sizes = {label: size for t, own in terms for label, size in zip(own, spec(t).shape, strict=True) if size != 1}
        self.summed = prod(self.sizes[size] for label, size in sizes.items() if label not in result) * (len(terms) > 1)
        return self._labelled(terms, result)

    def _grouped(self) -> Strategies:
        """Tokens, sorted by expert, times each expert's matrix."""
        tokens, weight = self.operands[:2]
        if (_rank(tokens), _rank(weight)) != (2, 3) or self.named.get("bias") is not None:
            return ()
        self.summed = self.sizes[spec(tokens).shape[-1]]
        return self._labelled([(tokens, (None, "inner")), (weight, (None, "inner", "column"))], (None, "column"))

    def _convolution(self) -> Strategies:
        image, weight, bias, groups = (self.named[key] for key in ("input", "weight", "bias", "groups"))
        window, batch = [None] * (_rank(weight) - 2), ["row"] * (_rank(image) == _rank(weight))
        transposed = "transpose" in self.name
        self.summed = prod(self.sizes.shape(spec(weight).shape)) // self.sizes[spec(self.node).shape[len(batch)]]
        if type(groups) is not int:  # as in a modulated convolution, which has a group for each example
            return ()
        kernel = ("out", None) if groups > 1 else ("in", "out") if transposed else ("out", "in")
        terms: list[tuple[Any, Labels]] = [
            (image, [*batch, "out" if groups > 1 else "in", *window]),
            (weight, [*kernel, *window]),
            (bias, ["out"]),
        ]
        strategies = self._biased(self._labelled(terms, [*batch, "out", *window]), bias)
        return (
            strategies
            if groups == 1
            else tuple(w if w.dims[-1] != len(batch) else self._in_groups(w, groups) for w in strategies)
        )

    def _on_group_norm(self) -> Strategies:
        labels = ["row", "channel", *[None] * (_rank(self.first) - 2)]
        strategies = self._labelled(
            [(self.first, labels), *((self.named[k], ["channel"]) for k in ("weight", "bias"))], labels
        )
        return tuple(
            self._in_groups(strategy, self.named["num_groups"]) if strategy.dims[-1] == 1 else strategy
            for strategy in strategies
        )

    def _on_scaled_dot_product_attention(self) -> Strategies:
        query, key, value, mask = (self.named[name] for name in ("query", "key", "value", "attn_mask"))
        labels = [*range(_rank(self.node) - 2), None, None]
        tensors = [tensor for tensor in (query, key, value, mask) if tensor is not None]
        strategies = self._labelled([(tensor, labels[len(labels) - _rank(tensor) :]) for tensor in tensors], labels)
        self.summed = 2 * self.sizes[spec(key).shape[-2]]
        if not self.named.get("enable_gqa") or spec(key).shape[-3] in (1, spec(query).shape[-3]):
            return strategies
        groups = self.sizes[spec(key).shape[-3]]
        return tuple(
            self._in_groups(strategy, groups) if strategy.dims[-1] == len(labels) - 3 else strategy
            for strategy in strategies
        )

    def _on_repeat_interleave(self) -> Strategies:
        if self.named.get("dim") is None or type(self.named["repeats"]) is not int:
            return ()
        rank = _rank(self.first)
        dim, strategies = self.named["dim"] % rank, self._labelled([(self.first, range(rank))], range(rank))
        if self.named["output_size"] is not None:
            return tuple(strategy for strategy in strategies if strategy.dims[-1] != dim)
        return tuple(
            strategy._replace(scales=(self.named["repeats"], 1)) if strategy.dims[-1] == dim else strategy
            for strategy in strategies
        )

    def _in_groups(self, strategy: Strategy, groups: int) -> Strategy:
        """The dimensions differ in size, but each consists of the same groups."""
        ends = zip((*self.operands, *self.results), strategy.dims, strict=True)
        sizes = [groups if dim is None else spec(end).shape[dim] for end, dim in ends]
        if not all(sympy.sympify(size).is_Integer for size in sizes):
            return Strategy((None,) * len(sizes))
        sizes = list(map(int, sizes))
        common = lcm(*sizes)
        return strategy._replace(scales=tuple(common // size for size in sizes), grain=common // groups)

    def _on_embedding(self) -> Strategies:
        if self.named["scale_grad_by_freq"] or self.named["sparse"] or not spec(self.first).shape[0].is_Integer:
            return ()
        places = range(_rank(self.named["indices"]))
        strategies = self._labelled(
            [(self.first, ("token", "width")), (self.named["indices"], places)], [*places, "width"]
        )
        return tuple(strategy._replace(plain=strategy.sums) for strategy in strategies)

    def _on_index(self) -> Strategies:
        """The dimensions before the first index and after the last."""
        indices, rank = self.named["indices"], _rank(self.first)
        covered = sum(_rank(index) if index and spec(index).dtype == torch.bool else 1 for index in indices)
        given = [at for at, index in enumerate(indices) if index is not None]
        before = given[0] if given[-1] - given[0] < len(given) else 0  # indices that lie apart go to the front
        kept = [*range(before), *range(covered, rank)]
        result = [*kept[:before], *[None] * (_rank(self.node) - len(kept)), *kept[before:]]
        return self._labelled([(self.first, [dim if dim in kept else None for dim in range(rank)])], result)

    def _on_linear_cross_entropy(self) -> Strategies:
        """By classes. The class weights stay whole."""
        hidden, weight, bias, _, class_weights, operands, sources = cast(Any, self.node.args)
        matrix = [None, "class"] if chunked_loss(self.node).transposed else ["class", None]
        by_class = [each for each in (bias, *operands) if each in self.operands and _rank(each) == 1]
        self.summed = prod(self.sizes.shape(spec(weight).shape))
        whole = [(each, [None] * _rank(each)) for each in (hidden, class_weights, *sources) if each in self.operands]
        strategies = self._labelled([(weight, matrix), *((each, ["class"]) for each in by_class), *whole], [None])
        return tuple(strategy._replace(plain=True) for strategy in strategies)

    def _on_cross_entropy_loss(self) -> Strategies:
        named = self.named
        usual = named["weight"] is None and not named["label_smoothing"] and _rank(self.first) > 1
        usual = usual and spec(self.first).shape[1].is_Integer  # a rank's classes must be one stretch at any size
        return (Strategy((1, None, None), sums=True, plain=True),) * (
            usual and not spec(named["target"]).dtype.is_floating_point
        )


def piece_starts(node: fx.Node) -> list[int] | None:
    """Where each result of a slice or a split begins, and then where the last ends. `None` if that can change."""
    first, *others = node.args
    named = arguments(node)
    size = spec(first).shape[named["dim"]]  # type: ignore[arg-type]
    if not size.is_Integer or len(node.all_input_nodes) > 1 or named.get("step", 1) != 1:
        return None
    if op_name(node) == "slice":
        return list(slice(named["start"], named["end"]).indices(int(size))[:2])
    probe = torch.empty([int(size)] + [1] * (_rank(first) - 1), device="meta").movedim(0, named["dim"])
    pieces = node.target(probe, *others, **node.kwargs)  # type: ignore[operator]
    return list(accumulate((piece.shape[named["dim"]] for piece in pieces), initial=0))


def _rank(node: Any) -> int:
    return len(spec(node).shape)
