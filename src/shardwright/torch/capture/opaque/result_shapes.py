"""Writes the shapes of an opaque call's results in terms of its arguments' sizes, from a few runs of it.

No number of runs can prove such a rule, so every step checks the results against it.
"""

from collections.abc import Sequence
from itertools import combinations, permutations
from typing import Any, NamedTuple

from shardwright.torch.internals import assume_equal, example_value
from shardwright.torch.kernels.opaque_call import ANY_SIZE


class Observed(NamedTuple):
    sizes: list[int]  # of the arguments
    shapes: list[tuple[int, ...]]  # of the results


def result_shapes(
    traced: Sequence[Any], runs: Sequence[Observed], reads_values: bool, rows_varied: bool
) -> list[list[Any]]:
    """`traced` has the arguments' sizes in the trace, and the first of the `runs` is at those."""
    given = list(zip(*(run.sizes for run in runs), strict=True))
    shapes = []
    for observed in zip(*(run.shapes for run in runs), strict=True):
        dims = list(zip(*observed, strict=True))
        follows_batch = any(len(set(seen)) > 1 for seen in dims) or any(seen in given for seen in dims[1:-1])
        # It may be a ragged collection, such as the tokens of all the images, of which every run had the same.
        is_ragged = reads_values and len(dims) > 1 and not (rows_varied or follows_batch)
        sizes = [_size(traced, given, seen, reads_values) for seen in dims[is_ragged:]]
        shapes.append([ANY_SIZE, *sizes] if is_ragged else sizes)
    return shapes


def _size(traced: Sequence[Any], given: Sequence[tuple[int, ...]], seen: tuple[int, ...], reads_values: bool) -> Any:
    """`seen` has the size in each run, and `given` likewise each of the arguments' sizes."""
    if equal := [size for size, its in zip(traced, given, strict=True) if its == seen]:
        for other in equal[1:]:  # it could be either, so the trace holds only while they are equal
            assume_equal(equal[0], other)
        return equal[0]
    if len(set(seen)) == 1:
        return seen[0]
    varied = {its: size for size, its in zip(traced, given, strict=True) if len(set(its)) > 1}
    products = {tuple(map(int.__mul__, a, b)): varied[a] * varied[b] for a, b in combinations(varied, 2)}
    for its, size in (varied | products).items():
        if its[0] and seen == tuple(seen[0] // its[0] * each for each in its):
            return seen[0] // its[0] * size
    for (whole, size), (part, less) in permutations(varied.items(), 2):  # as when padding is taken off again
        if seen == tuple(map(int.__sub__, whole, part)):
            return size - less
    if reads_values:
        return ANY_SIZE
    for size in varied.values():  # it follows from these in some other way, so other sizes need another trace
        assume_equal(size, example_value(size))
    return seen[0]
