"""Finds out whether an opaque call keeps examples apart, by running it on a few of them, together and one by one.

The same trial shows whether a loss in the call is a sum, a mean over examples or a mean over labels. No trial takes
every branch, so a call also fails if Python sees a float from its inputs, or which side of a threshold one is on. A
loss fails if it branches on any value, has class weights, or masks its terms in a way that no count of labels explains.
Results with rows must also agree on `unusual_arguments`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from shardwright.torch.capture.opaque.kernel_log import KernelLog
from shardwright.torch.capture.opaque.made_up_values import wider
from shardwright.torch.capture.opaque.probe_batches import PROBE_ROWS
from shardwright.torch.capture.opaque.unusual_arguments import unusual_arguments
from shardwright.torch.internals import has_values
from shardwright.torch.kernels.opaque_call import Arguments, LabelCount

_MOST_IGNORED = 6  # values that are tried in one argument
_TOLERANCE, _TOLERANCE_IN_16_BITS = 1e-4, 3e-2
_GRADIENT_SLACK = 10  # their sums are longer
_UNUSUAL_SLACK = 10  # a norm over equal positions magnifies rounding
_NEARLY_A_SUM = 1e-2
_FLOOR = 1e-3  # of the largest gradient, for those that are zero but for rounding

Reduction = Literal["sum", "mean", "same"] | LabelCount
"""How a result without rows follows from the examples' own: their sum, their mean, any one, or a mean over labels."""

Run = Callable[[Arguments], list[Tensor]]  # calls it from the same state each time, and without randomness


class Finding(NamedTuple):
    independent: bool
    reductions: dict[int, Reduction]  # by the result's position


class _Outcome(NamedTuple):
    results: list[Tensor]
    gradients: list[Tensor]


def counts_in(tensors: Sequence[Tensor], log: KernelLog) -> list[LabelCount]:
    """All that a loss on these arguments might be a mean over, with negative markers first.

    Only values that the call looks for, or has been given, may be put in: a kernel need not check its indices.
    """
    found: list[LabelCount] = []
    for at, tensor in reversed(list(enumerate(tensors))):
        if tensor.ndim and tensor.numel() and has_values(tensor) and not tensor.requires_grad:
            kinds: list[int | Literal["negative"] | None] = [None]
            if not (tensor.is_floating_point() or tensor.dtype == torch.bool):
                values = [*log.ignored.get(at, [])[:_MOST_IGNORED], min(int(tensor.min()), 0), 0]
                kinds = [*dict.fromkeys(values), "negative"]
            found += [LabelCount(at, kind, skipped) for kind in kinds for skipped in range(1 + (tensor.ndim == 2))]
    return sorted(found, key=lambda count: not (isinstance(count.ignored, int) and count.ignored < 0))


class Trial:
    """`together` has the arguments for a few examples. `alone` has those for one, and so shows where the rows are."""

    def __init__(self, run: Run, together: Arguments, alone: Arguments, weights: Sequence[Tensor]) -> None:
        self.run, self.together, self.alone, self.weights = run, together, alone, weights
        self.row_dims = [_row_dim(*pair) for pair in zip(together.tensors, alone.tensors, strict=True)]
        is_narrow = any(wider(each.dtype) != each.dtype for each in (*together.tensors, *weights))
        is_narrow |= any(torch.is_autocast_enabled(each.device.type) for each in together.tensors)
        self.tolerance = _TOLERANCE_IN_16_BITS if is_narrow else _TOLERANCE

    def finding(self, log: KernelLog) -> Finding:
        """`log` is of a run on the examples together."""
        _, dims = self._results_and_row_dims()
        by_row = {at: dim for at, dim in dims.items() if dim is not None}
        fits = {at: self._reduction(at, log) for at in dims.keys() - by_row.keys()}
        errors = [error for _, error in fits.values()] + ([self._error_by_row(by_row)] if by_row else [])
        is_sure = all(_holds_for_any_values(rule, log) for rule, _ in fits.values())
        return Finding(is_sure and max(errors, default=0) < self.tolerance, {at: fit[0] for at, fit in fits.items()})

    def holds_for_unusual_arguments(self, log: KernelLog) -> bool:
        """Only results with rows are compared, and without their gradients."""
        usual, dims = self._results_and_row_dims()
        by_row = {at: dim for at, dim in dims.items() if dim is not None}
        # A result may now be zero but for rounding.
        floors = {at: float(usual[at].detach().double().clamp(-1, 1).norm()) for at in by_row}
        for tensors in unusual_arguments(self.together.tensors, self.row_dims, log) if by_row else ():
            try:
                whole, *parts = map(self.run, (self.together.with_tensors(tensors), *self._parts(tensors)))
            except Exception:  # it does not take such values
                continue
            errors = (
                _error_but_for_nan(own, part[at], floors[at])
                for at, dim in by_row.items()
                for own, part in zip(whole[at].chunk(PROBE_ROWS, dim), parts, strict=True)
            )
            if max(errors) > _UNUSUAL_SLACK * self.tolerance:
                return False
        return True

    def _results_and_row_dims(self) -> tuple[list[Tensor], dict[int, int | None]]:
        whole, one = self.run(self.together), self.run(self._parts(self.together.tensors)[0])
        return whole, {at: _row_dim(*pair) for at, pair in enumerate(zip(whole, one, strict=True))}

    def _error_by_row(self, dims: Mapping[int, int]) -> float:
        """An entry's gradient is made to depend on that entry alone."""
        whole, parts = self._outcomes(self.together.tensors, dims, torch.tanh)
        joined = [torch.cat([part.results[at] for part in parts], dim) for at, dim in dims.items()]
        errors = map(_error, joined, (whole.results[at] for at in dims))
        return max(*errors, _gradient_error(whole, parts, [1.0] * len(parts)))

    def _reduction(self, at: int, log: KernelLog) -> tuple[Reduction, float]:
        """The rule that fits this result best while labels are ignored in one way after another, and its worst error.

        With made-up weights all examples have much the same loss, so it is the gradients that tell the rules apart.
        """
        counts = [each for each in counts_in(self.together.tensors, log) if self.row_dims[each.argument] == 0]
        errors: dict[Reduction, list[float]] = {rule: [] for rule in ("same", "mean", "sum")}
        errors |= {count: [] for count in counts}
        for tensors in self._with_ignored_labels(counts):
            with suppress(Exception):  # that argument may not take the value
                whole, parts = self._outcomes(tensors, [at], torch.ones_like)
                for rule, own in errors.items() if whole.results[at].isfinite().all() else ():
                    weights = _weights(rule, self._parts(tensors))
                    value = _weighted([part.results[at] for part in parts], weights)
                    own.append(max(_error(value, whole.results[at]), _gradient_error(whole, parts, weights)))
        totals = {rule: sum(min(error, 1.0) for error in own) for rule, own in errors.items()}
        if all(max(own, default=0.0) >= self.tolerance for own in errors.values()):  # then a count may fit by chance
            totals = {rule: total for rule, total in totals.items() if is_looked_for(rule, log)}
            # A mean may grow with the batch, as a contrastive one does, and so be nearest to a sum.
            if max(errors["sum"], default=1.0) > _NEARLY_A_SUM:
                del totals["sum"]
        plainest = next(rule for rule, total in totals.items() if total <= 1.01 * min(totals.values()) + 1e-5)
        return plainest, max(errors[plainest], default=float("inf"))

    def _with_ignored_labels(self, counts: Sequence[LabelCount]) -> Iterator[list[Tensor]]:
        yield self.together.tensors
        for count in (count for count in counts if not count.skipped and count.ignored != "negative"):
            tensors = self.together.tensors
            tensors[count.argument] = labels = tensors[count.argument].clone(memory_format=torch.contiguous_format)
            first_row = labels.view(PROBE_ROWS, -1)[0]
            with suppress(RuntimeError):  # the dtype has no such value
                first_row[: (len(first_row) + 1) // 2] = int(count.ignored or 0)
                yield tensors

    def _parts(self, tensors: Sequence[Tensor]) -> list[Arguments]:
        pairs = zip(tensors, self.row_dims, strict=True)
        chunks = [[each] * PROBE_ROWS if dim is None else each.chunk(PROBE_ROWS, dim) for each, dim in pairs]
        return [self.alone.with_tensors([own[row].contiguous() for own in chunks]) for row in range(PROBE_ROWS)]

    def _outcomes(
        self, tensors: Sequence[Tensor], roots: Sequence[int] | Mapping[int, int], seed: Callable[[Tensor], Tensor]
    ) -> tuple[_Outcome, list[_Outcome]]:
        """Together, and of each example alone. The gradients are those of the results at `roots`."""
        leaves = [each.detach().requires_grad_(each.requires_grad) for each in tensors]
        trained, outcomes = [each for each in (*leaves, *self.weights) if each.requires_grad], []
        for arguments in self.together.with_tensors(leaves), *self._parts(leaves):
            for tensor in trained:
                tensor.grad = None
            results = self.run(arguments)
            values = [result.detach().clone() for result in results]
            own = [at for at in roots if results[at].requires_grad]
            torch.autograd.backward([results[at] for at in own], [seed(values[at]) for at in own])
            gradients = [torch.zeros_like(each) if each.grad is None else each.grad.to_dense() for each in trained]
            outcomes.append(_Outcome(values, gradients))
        return outcomes[0], outcomes[1:]


def is_looked_for(rule: Reduction, log: KernelLog) -> bool:
    """False for a count of labels unless the call has compared them with its marker."""
    if not isinstance(rule, LabelCount):
        return True
    return (-1 if rule.ignored == "negative" else rule.ignored) in log.ignored.get(rule.argument, ())


def _holds_for_any_values(rule: Reduction, log: KernelLog) -> bool:
    """A loss may have terms, or ways to count, that only other labels bring out. Its kernels show whether it could."""
    if log.branches or log.weighs_classes or any(values[_MOST_IGNORED:] for values in log.ignored.values()):
        return False
    if isinstance(rule, LabelCount):
        return not log.finds_nan
    return not (log.makes_masks or log.ignored or log.hides_integers)


def _row_dim(together: Tensor, alone: Tensor) -> int | None:
    differing = [dim for dim, sizes in enumerate(zip(together.shape, alone.shape, strict=True)) if len(set(sizes)) > 1]
    if differing[1:] or any(together.shape[dim] != PROBE_ROWS * alone.shape[dim] for dim in differing):
        raise ValueError("The tensor does not have an equal part for each example.")
    return differing[0] if differing else None


def _weights(rule: Reduction, parts: Sequence[Arguments]) -> list[float]:
    if isinstance(rule, LabelCount):
        counts = [float(rule.of(part.tensors)) for part in parts]
        return [count / (sum(counts) or 1) for count in counts]
    if rule == "same":
        return [float(part is parts[0]) for part in parts]
    return [1.0 if rule == "sum" else 1 / len(parts)] * len(parts)


def _weighted(values: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    terms = [value.double() * weight for value, weight in zip(values, weights, strict=True) if weight]
    return sum(terms, torch.zeros_like(values[0], dtype=torch.float64))


def _gradient_error(whole: _Outcome, parts: Sequence[_Outcome], weights: Sequence[float]) -> float:
    floor = _FLOOR * max((float(each.norm()) for each in whole.gradients), default=0.0)
    joined = (_weighted(own, weights) for own in zip(*(part.gradients for part in parts), strict=True))
    errors = (_error(*pair, floor) for pair in zip(joined, whole.gradients, strict=True))
    return max(errors, default=0.0) / _GRADIENT_SLACK


def _error_but_for_nan(actual: Tensor, expected: Tensor, floor: float) -> float:
    if actual.shape != expected.shape:
        return float("inf")
    return _error(actual.detach().nan_to_num(), expected.detach().nan_to_num(), floor)


def _error(actual: Tensor, expected: Tensor, floor: float = 0.0) -> float:
    """Masks hold infinities, or nearly."""
    actual, expected = (each.double().clamp(-1e30, 1e30) for each in (actual, expected))
    error = float((actual - expected).norm()) / (max(float(expected.norm()), floor) or 1)
    return error if error == error else float("inf")
