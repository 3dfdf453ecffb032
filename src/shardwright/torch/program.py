"""What capture hands to the runtime: a flat graph that computes the loss, at any sizes that its guards allow."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, Literal, NamedTuple, cast

import sympy
import torch
from torch import fx

from shardwright.core.graph import Call, Graph, Work
from shardwright.core.placement import Placement
from shardwright.torch.batch import Batch
from shardwright.torch.collectives import AxisGroup, Redistribute
from shardwright.torch.guards import Guards

LossFunction = Callable[..., Any]  # returns the loss, or a pair of the loss and a dict of metrics
Lengths = Collection[tuple[int, int]]  # sizes of a batch that may change: a tensor's position, and a dimension

ROWS = sympy.Symbol("rows", integer=True, positive=True)  # of a microbatch
ALL_ROWS = sympy.Symbol("all_rows", integer=True, positive=True)  # of the batch that it is cut from
KEPT_SHAPES = 64
MEAN, SUM = 1, 2  # the values of a loss op's `reduction`


class Output(NamedTuple):
    """Among a loss's metrics, a tensor that is wanted as it is, of whatever shape."""

    tensor: torch.Tensor


def with_metrics(returned: Any) -> tuple[Any, Mapping[str, Any]]:
    """What a loss function has returned, as a pair."""
    is_pair = isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
    return returned if is_pair else (returned, {})


class Spec(NamedTuple):
    shape: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    dtype: torch.dtype
    device: torch.device


class Source(NamedTuple):
    """Where a placeholder's value comes from."""

    kind: Literal[
        "parameter", "buffer", "attribute", "input", "constant", "size", "total", "pattern", "selection", "route"
    ]
    # A name; a position in the batch; a tensor; an expression; a position among the totals; a mask; a program's
    # liveness and one of its symbols; or the symbols of the tokens that ranks hold and of those that they need.
    key: Any


class Mode(NamedTuple):
    """The `no_grad` and `autocast` blocks around an op."""

    no_grad: bool = False
    autocast: tuple[tuple[Any, ...], ...] = ()

    def apply(self, op: Callable[..., Any]) -> Callable[..., Any]:
        if self == Mode():
            return op

        def in_mode(*args: Any, **kwargs: Any) -> Any:
            with ExitStack() as blocks:
                if self.no_grad:
                    blocks.enter_context(torch.no_grad())
                for options in self.autocast:
                    blocks.enter_context(torch.autocast(*options))
                return op(*args, **kwargs)

        return in_mode


class Product(NamedTuple):
    """An op on a trained weight, whose gradient can be computed apart from the rest of the backward pass."""

    kind: Literal["linear", "matmul", "lookup", "other"]  # the weight of a `matmul` has a row for each input
    operand: fx.Node | None
    weight: fx.Node
    extra: Any  # the bias; a lookup's padding index


class ProbedCost(NamedTuple):
    """Of an opaque call, on tensor arguments with so many `entries`."""

    forward: Work
    backward: Work
    weight_bytes: tuple[int, int]  # of each pass's traffic
    saves: tuple[int, ...]  # positions among those arguments
    saved_bytes: int
    scratch_bytes: int
    entries: tuple[int, ...]


class Opaque(NamedTuple):
    """What is known of a call that runs as the user's own Python."""

    description: str  # which call, and why
    cost: ProbedCost
    shapes: Sequence[tuple[int, ...]]  # of its results for the traced batch
    state: tuple[str, ...]  # the buffers and Python values that it uses and that change from call to call
    independent: bool  # it keeps examples apart
    indivisible: bool  # it cannot be given only some of them
    summed: frozenset[int]  # the results that are a sum over the examples,
    averaged: frozenset[int]  # their mean,
    shared: frozenset[int]  # or the same for any
    replayable: bool  # activation checkpointing may run it again
    has_own_backward: bool  # which may add to a weight's gradient more than once
    draws: bool  # from Python's or NumPy's global generator
    is_whole_pass: bool  # so none of the user's code is traced
    communicates: bool  # it calls a collective of its own, and is then the whole pass


class TokenAxis(NamedTuple):
    """Where a packed tensor has its tokens."""

    dim: int
    stride: sympy.Expr  # the entries along it that each token has in a row


@dataclass
class Facts:
    """What we know about a node."""

    spec: Spec | None  # None unless the result is one tensor
    source: Source | None = None
    calls: tuple[Call, ...] = ()
    stack_trace: str = ""
    mode: Mode = field(default_factory=Mode)
    view: bool = False  # the result lies in the memory of the first argument
    in_place: bool = False  # the op overwrites its first argument, and must be given a copy unless that is spare
    updates: tuple[str, ...] = ()
    product: Product | None = None
    kernel: Literal["plain", "with context"] | None = None  # it is one of ours, and may take the stage's context first
    pools: str | None = None  # if the loss needs it for the whole batch beforehand: sum, mean, max, min or other
    routing: Literal["sorted", "restored"] | None = None  # of tokens, as a mixture of experts sorts them by expert
    through: tuple[Any, ...] | None = None  # the view ops through which it writes into its first argument
    redistribute: Redistribute | None = None  # it takes a tensor to another placement
    random_per_rank: AxisGroup | None = None  # it is random, and each rank of this group has its own shard
    placement: tuple[AxisGroup, Placement] | None = None  # of a parameter, in its tensor-parallel group
    opaque: Opaque | None = None
    on_shards: bool = False  # each rank of the tensor-parallel group computes something else
    tokens: TokenAxis | None = None  # if the result is packed
    by_token: bool = False  # it runs on packed tokens, and treats each on its own
    mixture: int | None = None  # a number for the packed ops that do so only together: those of one mixture's experts

    @property
    def parameter(self) -> str | None:
        """Its name, if the node is one."""
        return self.source.key if self.source and self.source.kind == "parameter" else None


def facts(node: fx.Node) -> Facts:
    return node.meta["facts"]


class Sizes(dict[sympy.Expr, Any]):
    """Symbolic sizes as numbers, worked out once each."""

    def __init__(self, symbols: Mapping[sympy.Symbol, int]) -> None:
        self.symbols = dict(symbols)
        self._at: dict[tuple[int, int], Sizes] = {}

    def __missing__(self, size: sympy.Expr) -> Any:
        if (size.is_Mul or size.is_Add) and all(each.is_Symbol or each.is_Integer for each in size.args):  # the usual
            terms = [self.symbols[each] if each.is_Symbol else int(each) for each in size.args]
            return self.setdefault(size, prod(terms) if size.is_Mul else sum(terms))
        value = size.xreplace({symbol: sympy.Integer(self.symbols[symbol]) for symbol in size.free_symbols})
        number = int(value) if value.is_Integer else bool(value) if value.is_Boolean else float(value)
        self[size] = number
        return number

    def shape(self, sizes: Sequence[sympy.Expr]) -> tuple[int, ...]:
        return tuple(self[size] for size in sizes)

    def knows(self, sizes: Sequence[sympy.Expr]) -> bool:
        """False for a size that depends on values, such as the length of `x[mask]`."""
        return all(size.free_symbols <= self.symbols.keys() for size in sizes)

    def at(self, rows: int, all_rows: int | None = None) -> "Sizes":
        key = (rows, all_rows or self.symbols[ALL_ROWS])
        if key not in self._at:
            self._at[key] = Sizes(self.symbols | {ROWS: key[0], ALL_ROWS: key[1]})
        return self._at[key]

    def with_symbols(self, symbols: Mapping[sympy.Symbol, int]) -> "Sizes":
        return Sizes(self.symbols | dict(symbols)) if symbols else self


@dataclass(frozen=True)
class Signature:
    """The batches that a program is valid for."""

    inputs: tuple[Spec, ...]
    batched: tuple[bool, ...]
    guards: tuple[sympy.Expr, ...]
    traced: Sizes
    list_lengths: frozenset[int]  # of the Python lists in the batch
    _bound: dict[Any, Sizes | None] = field(default_factory=dict, compare=False)

    @property
    def has_rows(self) -> bool:
        """False if it holds for one number of examples only."""
        return any(ROWS in tensor.shape for tensor in self.inputs)

    @cached_property
    def branches_on_rows(self) -> bool:
        """Whether the model might take another path for more examples."""
        sizes = {symbol: sympy.Integer(size) for symbol, size in self.traced.symbols.items()}
        sizes[ROWS] = 2 + sympy.Symbol("more", integer=True, nonnegative=True)
        guards = (guard for guard in self.guards if ROWS in guard.free_symbols)
        # torch also compares sizes with the limits of its integers.
        usual = (guard for guard in guards if all(abs(number) < 2**30 for number in guard.atoms(sympy.Integer)))
        return any(guard.xreplace(sizes) is not sympy.true for guard in usual)

    def bind(self, batch: Batch) -> Sizes | None:
        """The sizes for this batch, or `None` if the model might take another path for it."""
        key = (batch.rows, *((tensor.shape, tensor.dtype) for tensor in batch.tensors))
        if key not in self._bound:
            if len(self._bound) >= KEPT_SHAPES:
                self._bound.clear()
            self._bound[key] = self._bind(batch)
        return self._bound[key]

    def _bind(self, batch: Batch) -> Sizes | None:
        pairs = list(zip(self.inputs, batch.tensors, strict=True))
        if any(spec.dtype != tensor.dtype or len(spec.shape) != tensor.ndim for spec, tensor in pairs):
            return None
        given = [pair for spec, tensor in pairs for pair in zip(spec.shape, tensor.shape, strict=True)]
        symbols = {size: number for size, number in given if size.is_Symbol}
        sizes = Sizes(self.traced.symbols | symbols | {ROWS: batch.rows, ALL_ROWS: batch.rows})
        valid = all(sizes[size] == number for size, number in given) and all(sizes[guard] for guard in self.guards)
        return sizes if valid else None


class Mixing(NamedTuple):
    """A model whose examples meet. Each microbatch then runs as a batch of its own, and its loss gets one weight."""

    cause: str
    indivisible: bool = False  # a batch cannot be cut into rows, and so is one microbatch


class Results(NamedTuple):
    """What a graph returns. These are edges of the graph, so they follow every copy and replacement of a node."""

    loss: fx.Node
    totals: tuple[fx.Node, ...] = ()  # computed on the whole batch beforehand, for the sources of that kind
    mixing: Mixing | None = None
    outputs: Mapping[str, fx.Node] = {}  # what the caller wants besides the loss: its metrics, or the model's rows
    labels: fx.Node | None = None  # the count that the loss averages over, if not rows


def results(graph: fx.Graph) -> Results:
    return cast(Results, graph.output_node().args[0])


def set_results(graph: fx.Graph, **changes: Any) -> None:
    graph.output_node().args = (results(graph)._replace(**changes),)


@dataclass(frozen=True, eq=False)
class Program:
    """After loss scaling, the losses of a batch's microbatches add up to the batch's, unless the examples mix."""

    nodes: tuple[fx.Node, ...]  # `nodes[i]` computes `graph.ops[i]`
    graph: Graph  # without costs
    signature: Signature
    random: bool
    guards: Guards  # on the Python values that it took as constants
    opaque_guards: Guards  # on those that its opaque calls read, which they may also change
    literals: int = 0  # a digest of the numbers that the trace took as constants
    averaged: bool = False  # the loss is a mean. If not, and the model mixes examples, every microbatch weighs 1

    @property
    def fx_graph(self) -> fx.Graph:
        return self.nodes[0].graph

    @cached_property
    def mixing(self) -> Mixing | None:
        return results(self.fx_graph).mixing

    @cached_property
    def opaque_calls(self) -> list[Opaque]:
        return [opaque for node in self.nodes if (opaque := facts(node).opaque)]

    @cached_property
    def outputs(self) -> Mapping[str, int]:
        """The ops whose results the caller wants, besides the loss."""
        return {name: self.nodes.index(node) for name, node in results(self.fx_graph).outputs.items()}

    def source(self, node: fx.Node) -> Source | None:
        """Where a placeholder's value comes from. The key of a total is here the node to run on the whole batch."""
        source = facts(node).source
        return Source("total", results(node.graph).totals[source.key]) if source and source.kind == "total" else source

    def sources(self, kind: str) -> list[Any]:
        """The keys of the sources of that kind."""
        found = (self.source(node) for node in self.fx_graph.find_nodes(op="placeholder") if node.users)
        return [source.key for source in found if source and source.kind == kind]

    @property
    def loss_dtype(self) -> torch.dtype:
        spec = facts(self.nodes[self.graph.loss]).spec
        assert spec is not None
        return spec.dtype
