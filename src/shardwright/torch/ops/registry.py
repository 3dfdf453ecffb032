"""What an entry of the op registry holds, and how ops are registered and looked up."""

from collections.abc import Callable, Mapping, Sequence
from enum import Flag, auto
from functools import cache
from typing import Any, NamedTuple

import sympy
import torch
from torch import fx

from shardwright.core.graph import Graph
from shardwright.torch.nodes import op_name
from shardwright.torch.ops.cost_types import Cost, CostQuery
from shardwright.torch.ops.factors import Factor, OpCall, broadcasting
from shardwright.torch.ops.sharded_op import ShardedOp
from shardwright.torch.program import Product


class Trait(Flag):
    NONE = 0
    RESHAPE, PERMUTE, EXPAND, COPY = auto(), auto(), auto(), auto()  # a copy may change the dtype or the device
    KEEPS_ENTRIES = RESHAPE | PERMUTE | EXPAND | COPY
    REARRANGES = auto()  # each entry of the result is an entry of the first operand, in the same dtype
    REPEATS = auto()  # its size arguments say how often the operand is repeated
    ELEMENTWISE = auto()  # an entry of the result follows from the same entry of each broadcast operand, and no chance
    MULTIPLY, DIVIDE, COMPARE = auto(), auto(), auto()
    KINKED = auto()  # its gradient jumps somewhere, so that the last bit of an operand can change it by much
    LINEAR = auto()  # in each of its operands
    CONSTANT_GRADIENT = auto()  # its operands' gradients do not depend on their values
    ELEMENTWISE_LOSS, CLASS_LOSS = auto(), auto()
    FUSED_LOSS = auto()  # a linear layer with its loss: the first input is the layer's, and the rest are the loss's
    GROUPED_MATMUL = auto()  # of tokens that are sorted by expert, the experts' matrices and the groups' offsets
    ALL_TO_ALL = auto()  # it sends tokens to other ranks
    LOOKUP = auto()  # it reads only those parts of its first operand that its indices name
    FINDS_POSITIONS = auto()  # its result may hold positions in its operand
    BROADCASTS = auto()  # every example gets all of an operand that has no batch dimension
    OWN_GRADIENT = auto()  # the gradient that it gives a parameter is never a view of its result's gradient
    FUSIBLE = auto()  # a compiler can join it with its neighbours
    NO_TRAFFIC = auto()  # it neither reads nor writes memory
    UNSHARDED = auto()  # tensor parallelism gives it whole tensors, whatever its factors are


class Indexing(NamedTuple):
    """An op's operands, read as `table[indices]` or as `table[indices] = written`."""

    table: fx.Node
    indices: Mapping[int, fx.Node]  # for each dimension that is indexed
    written: fx.Node | None = None


class Entry(NamedTuple):
    """An op without `factors` is opaque: it runs on whole tensors, and may mix anything with anything."""

    factors: Callable[[OpCall], Sequence[Factor]] | None = None
    traits: Trait = Trait.NONE
    localize: Callable[[ShardedOp], fx.Node] = ShardedOp.completed  # rewrites it for one rank, and returns its result
    cost: Callable[[CostQuery], Cost | None] | None = None  # without an answer, the op is metered on fake tensors
    cuda_kernel: Any = None  # what is metered in its place for CUDA
    terms: Callable[[OpCall], sympy.Expr] | None = None  # how many products each entry of its result adds up
    product: Callable[[fx.Node, fx.Node], Product | None] | None = None  # if this weight's gradient can be deferred
    kept_cast: Callable[[fx.Node], tuple[Any, torch.dtype] | None] | None = None  # a weight that it casts once a step
    indexing: Callable[[OpCall], Indexing] | None = None
    example_factors: Callable[[OpCall], Sequence[Factor]] | None = None  # if it has one for whole examples only
    pools: str = "other"  # how replicas join its results when it reduces over examples: sum, mean, max or min


POINTWISE = Entry(broadcasting, Trait.ELEMENTWISE | Trait.FUSIBLE)  # of the ops that torch tags so
_OPAQUE = Entry()
_ENTRIES: dict[str, Entry] = {}


def register(names: str, *fields: Any, **named_fields: Any) -> None:
    """Gives an `Entry` to each of the ops: `add` for all its overloads, `max.other` for one, or `namespace::name`."""
    for name in names.split():
        assert name not in _ENTRIES, f"{name} has an entry already"
        _ENTRIES[name] = Entry(*fields, **named_fields)


def entry(op: fx.Node | str) -> Entry:
    if isinstance(op, str):
        return _ENTRIES.get(op) or _unregistered(op)
    name = op_name(op)
    return _ENTRIES.get(f"{name}.{getattr(op.target, '__name__', '').partition('.')[2]}") or entry(name)


def has(op: fx.Node | str, traits: Trait) -> bool:
    """Whether the op has any of the traits."""
    return bool(entry(op).traits.value & traits.value)


def must_round_like_torch(graph: Graph) -> bool:
    """One ReLU or router whose input rounds the other way changes a gradient by far more than the rounding."""
    jumps = Trait.KINKED | Trait.COMPARE | Trait.FINDS_POSITIONS
    return any(has(op.kind, jumps) and not op.rematerialized for op in graph.ops)


@cache
def _unregistered(name: str) -> Entry:
    family = getattr(torch.ops.aten, name, None) if name.isidentifier() else None
    tags = {tag for overload in family.overloads() for tag in getattr(family, overload).tags} if family else set()
    return POINTWISE if torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags else _OPAQUE
