"""The sharding strategies and FLOPs of JAX's primitives."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import accumulate
from math import gcd, prod
from typing import Any, NamedTuple

from shardwright.core.dimension_relations import Strategy, labelled_strategies, reshape_strategies

Shape = tuple[int, ...]
Strategies = tuple[Strategy, ...]

ELEMENTWISE = frozenset(
    """abs acos acosh add add_any and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh device_put digamma div eq eq_to erf erf_inv erfc exp exp2 expm1 floor ge gt
    igamma igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p logistic lt lt_to max min mul
    mulhi name ne neg nextafter not or polygamma population_count pow random_clone random_fold_in random_gamma
    random_seed real reduce_precision regularized_incomplete_beta rem reshard round rsqrt select_n sharding_constraint
    shift_left shift_right_arithmetic shift_right_logical sign sin sinh sqrt square stop_gradient sub tan tanh
    threefry2x32 xor zeta""".split()  # noqa: SIM905
)


class Call(NamedTuple):
    operands: Sequence[Shape]
    results: Sequence[Shape]
    params: Mapping[str, Any]

    @property
    def ends(self) -> list[Shape]:
        return [*self.operands, *self.results]


def strategies_of(primitive: str, call: Call) -> Strategies | None:
    """The primitive's sharding strategies, or `None` if we have no rule for it."""
    rule = elementwise if primitive in ELEMENTWISE else _RULES.get(primitive)
    if rule is None:
        return None
    # A dimension of size 1 cannot be split, and an empty one would not be told from a missing one.
    return tuple(
        strategy
        for strategy in rule(call)
        if all(dim is None or shape[dim] > 1 for dim, shape in zip(strategy.dims, call.ends, strict=True))
    )


def flops_of(primitive: str, call: Call) -> int:
    if primitive == "conv_general_dilated":
        kernel = call.operands[1]
        outputs = max(kernel[call.params["dimension_numbers"].rhs_spec[0]], 1)
        return 2 * prod(call.results[0]) * prod(kernel) // outputs // prod(call.params["lhs_dilation"])
    if primitive not in ("dot_general", "ragged_dot_general"):
        return 0
    ragged = call.params.get("ragged_dot_dimension_numbers")
    (_, summed), (_, shared) = ragged.dot_dimension_numbers if ragged else call.params["dimension_numbers"]
    counted = {*summed, *shared, *(ragged.rhs_group_dimensions if ragged else ())}  # a row meets only one expert
    return 2 * prod(call.operands[0]) * prod(size for dim, size in enumerate(call.operands[1]) if dim not in counted)


def is_lookup(primitive: str, call: Call) -> bool:
    """Whether this is an embedding lookup: a gather of whole rows, as opposed to an entry of each row."""
    if primitive != "gather":
        return False
    numbers = call.params["dimension_numbers"]
    return bool(numbers.offset_dims and numbers.collapsed_slice_dims and not numbers.operand_batching_dims)


def elementwise(call: Call, whole: Collection[int] = ()) -> Strategies:
    """A strategy for each dimension that is not in `whole`. A scalar, or a size of 1, is broadcast."""
    full = call.results[0]
    return tuple(
        Strategy(tuple(dim if shape[dim : dim + 1] == (size,) else None for shape in call.ends))
        for dim, size in enumerate(full)
        if dim not in whole
    )


def stacked(call: Call, axis: int) -> Strategies:
    """Strategies for an op where some tensors have one more dimension, at `axis`, which is not sharded."""
    rank = min(map(len, call.ends))
    dims = [[dim for dim in range(len(shape)) if len(shape) == rank or dim != axis] for shape in call.ends]
    return tuple(map(Strategy, zip(*dims, strict=True)))


def _except(param: str) -> Callable[[Call], Strategies]:
    def rule(call: Call) -> Strategies:
        dims = call.params[param]
        return elementwise(call, dims if isinstance(dims, Sequence) else [dims])

    return rule


def _broadcast(call: Call) -> Strategies:
    source = {new: old for old, new in enumerate(call.params["broadcast_dimensions"]) if call.operands[0][old] > 1}
    return tuple(Strategy((source.get(dim), dim)) for dim in range(len(call.results[0])))


def _reshape(call: Call) -> Strategies:
    order = call.params.get("dimensions") or range(len(call.operands[0]))
    strategies = reshape_strategies([call.operands[0][dim] for dim in order], call.results[0])
    return tuple(strategy._replace(dims=(order[strategy.dims[0] or 0], strategy.dims[1])) for strategy in strategies)


def _tile(call: Call) -> Strategies:
    added = len(call.results[0]) - len(call.operands[0])
    pairs = enumerate(zip((1,) * added + call.operands[0], call.results[0], strict=True))
    return tuple(Strategy((dim - added if old > 1 else None, dim)) for dim, (old, new) in pairs if old in (1, new))


def _reduce(call: Call) -> Strategies:
    """A maximum takes the same all-reduce as a sum."""
    dims, axes = range(len(call.operands[0])), call.params.get("axes", call.params.get("dimensions"))
    kept = [dim for dim in dims if dim not in axes]
    return labelled_strategies([dims[: len(shape)] for shape in call.operands], [kept] * len(call.results))


def _product_labels(call: Call, numbers: Any, groups: Collection[int] = ()) -> list[list[Hashable]]:
    (left_summed, right_summed), (left_shared, right_shared) = numbers
    partner = dict(zip((*right_summed, *right_shared), (*left_summed, *left_shared), strict=True))
    left = list(range(len(call.operands[0])))
    right = [None if dim in groups else partner.get(dim, len(left) + dim) for dim in range(len(call.operands[1]))]
    free = [label for label in left + right if label is not None and label not in partner.values()]
    return [[*left], [*right], [*left_shared, *free]]


def _product(call: Call) -> Strategies:
    left, right, result = _product_labels(call, call.params["dimension_numbers"])
    return labelled_strategies([left, right], [result])


def _ragged_product(call: Call) -> Strategies:
    """The experts and their rows are not sharded, since only the data tells which rows go to which."""
    numbers = call.params["ragged_dot_dimension_numbers"]
    left, right, result = _product_labels(call, numbers.dot_dimension_numbers, numbers.rhs_group_dimensions)
    result = [None] * (len(call.results[0]) - len(result)) + result
    strategies = labelled_strategies([left, right, *[()] * (len(call.operands) - 2)], [result])
    return tuple(strategy for strategy in strategies if strategy.dims[0] not in numbers.lhs_ragged_dimensions)


def _convolution(call: Call) -> Strategies:
    (batch, inward, *_), (kernel_out, kernel_in, *_), (rows, outward, *_) = call.params["dimension_numbers"]
    feature_groups, batch_groups = call.params["feature_group_count"], call.params["batch_group_count"]
    strategies = [Strategy((batch, None, rows))] if batch_groups == 1 else []
    if feature_groups == 1:
        strategies.append(Strategy((inward, kernel_in, None), sums=True))
    if feature_groups == batch_groups == 1:
        return (*strategies, Strategy((None, kernel_out, outward)))
    grouped = inward if feature_groups > 1 else batch  # the second in the gradient of a grouped kernel
    before, after = call.operands[0][grouped], call.results[0][outward]
    common = gcd(before, after)
    scales = (after // common, before // common, before // common)
    grain = before * scales[0] // (feature_groups * batch_groups)
    return (*strategies, Strategy((grouped, kernel_out, outward), scales=scales, grain=grain))


def _pool(call: Call) -> Strategies:
    spans = zip(call.params["window_dimensions"], call.params["window_strides"], call.params["padding"], strict=True)
    return elementwise(call, [dim for dim, span in enumerate(spans) if span != (1, 1, (0, 0))])


def _slices(call: Call, starts: Mapping[int, Sequence[int]], whole: Collection[int] = ()) -> Strategies:
    """`starts` has where each end begins, for the dimensions that the op cuts or joins."""
    strategies = []
    for dim in range(len(call.results[0])):
        cut = len({shape[dim] for shape in call.ends if shape}) > 1 or any(starts.get(dim, ()))
        if dim not in whole and (dim in starts or not cut):
            dims = tuple(dim if shape else None for shape in call.ends)
            strategies.append(Strategy(dims, starts=tuple(map(int, starts[dim])) if cut else ()))
    return tuple(strategies)


def _slice(call: Call) -> Strategies:
    strided = [dim for dim, stride in enumerate(call.params["strides"] or ()) if stride > 1]
    return _slices(call, {dim: (0, start) for dim, start in enumerate(call.params["start_indices"])}, strided)


def _split(call: Call) -> Strategies:
    return _slices(call, {call.params["axis"]: (0, *accumulate(call.params["sizes"][:-1], initial=0))})


def _concatenate(call: Call) -> Strategies:
    dim = call.params["dimension"]
    return _slices(call, {dim: (*accumulate((shape[dim] for shape in call.operands[:-1]), initial=0), 0)})


def _pad(call: Call) -> Strategies:
    padding = list(enumerate(call.params["padding_config"]))
    whole = [dim for dim, (low, high, between) in padding if between or min(low, high) < 0]
    return _slices(call, {dim: (low, 0, 0) for dim, (low, _, _) in padding}, whole)


def _indexed(call: Call) -> list[list[Hashable]]:
    """Labels for the three tensors of a gather or a scatter, whose dimension numbers come in the same order."""
    table, indices, picked = call.ends[:3]
    window_dims, collapsed, _, table_batch, index_batch = call.params["dimension_numbers"]
    partner = dict(zip(table_batch, index_batch, strict=True))
    of_table: list[Hashable] = [("index", partner[dim]) if dim in partner else dim for dim in range(len(table))]
    of_indices: list[Hashable] = [("index", dim) for dim in range(len(indices) - 1)]
    windows = (dim for dim in range(len(table)) if dim not in (*collapsed, *table_batch))
    positions = iter(of_indices)
    of_picked: list[Hashable] = []
    for dim, size in enumerate(picked):
        if dim not in window_dims:
            of_picked.append(next(positions))
            continue
        source = next(windows)
        if size != table[source]:
            of_table[source] = None
        of_picked.append(of_table[source])
    return [of_table, of_indices, of_picked]


def _gather(call: Call) -> Strategies:
    """If the table's rows are split, each device gives zeros for those that it lacks."""
    table, indices, picked = _indexed(call)
    return labelled_strategies([table, indices], [picked])


def _scatter(call: Call) -> Strategies:
    labels = _indexed(call)
    strategies = labelled_strategies(labels, labels[:1])
    return tuple(strategy._replace(added=0) if strategy.sums else strategy for strategy in strategies)


def _leading(call: Call) -> Strategies:
    """The result has the operand's dimensions, and then more or fewer: random bits from keys, or a key's own bits."""
    shared = len(call.operands[0]) if call.operands else 0
    rest = (None,) * (len(call.operands) - 1)
    return tuple(
        Strategy((*(dim if dim < shared else None,)[: len(call.operands)], *rest, dim))
        for dim in range(len(call.results[0]))
    )


def _matrices(call: Call) -> Strategies:
    return elementwise(call, range(max(map(len, call.operands)) - 2, max(map(len, call.ends))))


def _named(names: str, rule: Callable[[Call], Strategies]) -> dict[str, Callable[[Call], Strategies]]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Callable[[Call], Strategies]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenate,
    "conv_general_dilated": _convolution,
    "dot_general": _product,
    "fft": lambda call: elementwise(call, range(len(call.results[0]))[-len(call.params["fft_lengths"]) :]),
    "gather": _gather,
    "pad": _pad,
    "ragged_dot_general": _ragged_product,
    "reshape": _reshape,
    "rev": _except("dimensions"),
    "slice": _slice,
    "sort": _except("dimension"),
    "split": _split,
    "squeeze": lambda call: reshape_strategies(*call.ends),
    "tile": _tile,
    "transpose": lambda call: labelled_strategies([range(len(call.operands[0]))], [call.params["permutation"]]),
    **_named("argmax argmin reduce reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum", _reduce),
    **_named("bitcast_convert_type empty iota random_bits random_split random_unwrap random_wrap", _leading),
    **_named("cholesky triangular_solve", _matrices),
    **_named("cumlogsumexp cummax cummin cumprod cumsum top_k", _except("axis")),
    **_named("dynamic_slice dynamic_update_slice", lambda call: _slices(call, {})),
    **_named("reduce_window reduce_window_max reduce_window_min reduce_window_sum select_and_scatter_add", _pool),
    **_named("scatter scatter-add scatter-max scatter-min scatter-mul scatter-sub", _scatter),
    **_named("stack unstack", lambda call: stacked(call, call.params["axis"])),
}
