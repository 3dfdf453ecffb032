"""How an op's dimensions relate. Sharding strategies and the batch-dimension analysis are both derived from this."""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
from torch import fx

from shardwright.torch.internals import arguments, tree_leaves
from shardwright.torch.nodes import ndim, op_name, spec
from shardwright.torch.program import Sizes, facts

Labels = Sequence[Hashable]
WHOLE = {"shardable": False}  # options of a factor that tensor parallelism must leave whole


class Factor(NamedTuple):
    """Dimensions that go through an op together, as those with one letter do in an einsum.

    A part of a result along the factor needs only the same part of each operand that has the factor, and all of each
    other operand. If no result has the factor, the op sums over it. An operand that is shorter than the result, with
    no `scales` or `starts` to say why, is tiled. Sizes are symbolic, so a factor holds for every batch.
    """

    dims: tuple[int | None, ...]  # the dimension of each tensor operand, and then of each result
    scales: tuple[sympy.Expr, ...] = ()  # how long an entry of each dimension is in a common unit, if they differ
    starts: tuple[sympy.Expr, ...] = ()  # where each dimension begins, if some are only stretches of another
    groups: int | None = None  # the dimensions consist of this many groups, and a part is a number of whole groups
    bias: fx.Node | None = None  # an operand that is added once, after the sum
    vocabulary: bool = False  # another operand's values count along it, so a part must know where it starts
    shardable: bool = True  # the entry can rewrite the op for one rank's part


class OpCall:
    """One op of a graph, with those of its results that are asked about.

    `sizes` has a number for every size, and `known` only for those that do not depend on values.
    """

    def __init__(self, node: fx.Node, results: Sequence[fx.Node], sizes: Sizes, known: Sizes) -> None:
        self.node, self.results, self.sizes, self.known = node, results, sizes, known
        self.name, self.named = op_name(node), arguments(node)
        self.operands = [operand for operand in node.all_input_nodes if facts(operand).spec]
        self.args: Any = node.args
        self.first: Any = node.args[0] if node.args else None

    def factors(
        self, terms: Iterable[tuple[Any, Labels]], result: Labels, options: Mapping[Any, Mapping[str, Any]] = {}
    ) -> list[Factor]:
        """One factor for each label, with that label's `options`.

        Labels count from a tensor's first dimension. An unlisted operand, a dimension without a label and an operand's
        dimension of size 1 are needed whole. A term that is no tensor, such as a missing bias, is skipped.
        """
        uses: list[tuple[fx.Node, Labels]] = [
            (tensor, [None if size is sympy.S.One else it for size, it in zip(spec(tensor).shape, its, strict=False)])
            for tensor, its in terms
            if tensor in self.operands
        ]
        uses += [(each, result[: ndim(each)]) for each in self.results]
        found, ends = [], (*self.operands, *self.results)
        for label in dict.fromkeys(label for _, labels in uses for label in labels if label is not None):
            places = {(tensor, labels.index(label) if label in labels else None) for tensor, labels in uses}
            dims = dict(places)
            if len(dims) == len(places) and all(labels.count(label) < 2 for _, labels in uses):
                found.append(Factor(tuple(map(dims.get, ends)), **options.get(label, {})))
        return found

    def changing(self, changed: Iterable[int]) -> list[Factor]:
        """All but these dimensions of the first operand keep their places in the results."""
        rank = max(ndim(self.first), 1)
        return self.keeping(set(range(rank)) - {dim % rank for dim in changed})

    def keeping(self, kept: Collection[int], *others: Any) -> list[Factor]:
        """These dimensions of the first operand, and of the `others`, keep their places in the results."""
        labels = [dim if dim in kept else None for dim in range(ndim(self.first))]
        return self.factors([(tensor, labels) for tensor in (self.first, *others)], labels)

    def dims(self, rank: int) -> set[int]:
        """The dimensions that its `dim` or `dims` argument names. To name none is to name all."""
        asked = tree_leaves([self.named.get("dim"), self.named.get("dims")])
        return {dim % max(rank, 1) for dim in asked if dim is not None} or set(range(rank))


def trailing(tensors: Iterable[Any], labels: Labels) -> list[tuple[fx.Node, Labels]]:
    """Terms for tensors that are broadcast together, and so have the last of the labels."""
    return [(each, labels[max(len(labels) - ndim(each), 0) :]) for each in tensors if isinstance(each, fx.Node)]


def all_but(dims: Collection[int], rank: int) -> list[int | None]:
    return [None if dim in dims else dim for dim in range(rank)]


def broadcasting(call: OpCall) -> list[Factor]:
    """The factors of an op that works entry by entry."""
    labels = range(max(map(ndim, (*call.operands, *call.results))))
    return call.factors(trailing(call.operands, labels), labels)


def all_but_last(count: int, *others: str) -> Callable[[OpCall], list[Factor]]:
    """For an op that works on the last `count` dimensions of its first operand, and of the arguments so named."""
    return lambda call: call.keeping(range(ndim(call.first) - count), *map(call.named.get, others))


def no_factors(call: OpCall) -> list[Factor]:
    """For an op that is known to need all of its operands for every part of its result."""
    return []
