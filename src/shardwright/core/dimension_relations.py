"""How the dimensions of a model's tensors relate, op by op. A torch graph and a jaxpr are both described this way."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from shardwright.core.cluster import Arithmetic


class Value(NamedTuple):
    shape: tuple[int, ...]  # of a size that changes with the batch, only its constant factor
    size_bytes: int
    differentiable: bool = False  # it has a gradient, in a backward pass that is not among the relations


class Strategy(NamedTuple):
    """A sharding strategy of an op: each device runs it on its own shards of some tensors, and on all of the others."""

    dims: tuple[int | None, ...]  # the split dimension of each operand, and then of each result
    sums: bool = False  # the devices' results must be added up
    scales: tuple[int, ...] = ()  # how long an entry of each dimension is in a common unit, if they differ
    grain: int | None = None  # the op works on groups of so many of those units, and each device must get as many
    starts: tuple[int, ...] = ()  # where each dimension begins, if some are only stretches of another
    added: int | None = None  # an operand that joins the result after the sum: a bias
    plain: bool = False  # each device must have one stretch of the dimension, as of a vocabulary


class Relation(NamedTuple):
    kind: str
    operands: tuple[int, ...]  # positions in `Relations.values`
    results: tuple[int, ...]
    strategies: tuple[Strategy, ...] | None  # None for an unknown op. Like one that has none, it gets whole tensors
    flops: int = 0  # of a product
    lookup: bool = False  # it reads a few rows of its first operand
    repeats: int = 1  # in a loop
    dtype: Arithmetic = "fp32"  # of the values that the FLOPs are on

    @property
    def ends(self) -> tuple[int, ...]:
        return self.operands + self.results


@dataclass(frozen=True, eq=False)
class Relations:
    values: Sequence[Value]
    ops: Sequence[Relation]  # in the order in which they run
    parameters: Mapping[str, int]
    inputs: Sequence[int]  # those whose first dimension has the examples
    gradients: Mapping[str, int] | None = None  # of the parameters, if the backward pass is among the ops
    fixed: frozenset[str] = frozenset()  # parameters that cannot be split, because the forward pass changes them

    @property
    def compiled(self) -> bool:
        """Whether XLA's partitioner decides how the activations are split, and not our runtime."""
        return self.gradients is not None


def labelled_strategies(
    operands: Sequence[Sequence[Hashable]], results: Sequence[Sequence[Hashable]]
) -> tuple[Strategy, ...]:
    """As in einsum: dimensions with one label are split together, and a label that no result has is summed over.

    A dimension labelled `None` stays whole.
    """
    terms = [list(term) for term in (*operands, *results)]
    strategies = []
    for label in dict.fromkeys(label for term in terms for label in term if label is not None):
        if all(term.count(label) < 2 for term in terms):
            dims = tuple(term.index(label) if label in term else None for term in terms)
            strategies.append(Strategy(dims, sums=all(dim is None for dim in dims[len(operands) :])))
    return tuple(strategies)


def reshape_strategies(before: Sequence[int], after: Sequence[int]) -> tuple[Strategy, ...]:
    """Two dimensions can be split together wherever they overlap in the flattened tensor."""
    strategies = []
    for old, old_size in enumerate(before):
        for new, new_size in enumerate(after):
            strides = prod(before[old + 1 :]), prod(after[new + 1 :])
            if max(strides) < min(strides[0] * old_size, strides[1] * new_size):
                strategies.append(Strategy((old, new), scales=strides))
    return tuple(strategies)
