"""Ops that work along the dimensions that they name: reductions, scans, sorts and transforms."""

import torch
from torch import fx

from shardwright.torch.nodes import ndim, spec
from shardwright.torch.ops.factors import Factor, OpCall, all_but, all_but_last, no_factors, trailing
from shardwright.torch.ops.registry import Trait, register
from shardwright.torch.ops.sharded_op import ShardedOp


def along(call: OpCall, sums: bool = False) -> list[Factor]:
    """The other dimensions pass through. The named ones are dropped, or keep their places."""
    rank, result_rank = max(map(ndim, call.operands)), ndim(call.results[0])
    labels = all_but(call.dims(rank), rank)
    result = [label for label in labels if label is not None or result_rank == rank]
    terms = trailing(call.operands, range(rank) if sums else labels)
    return call.factors(terms, result) if len(result) == result_rank else []


def _sum(call: OpCall) -> list[Factor]:
    return along(call, sums=spec(call.node).dtype.is_floating_point)


def _local_mean(op: ShardedOp) -> fx.Node:
    """Each rank's mean weighs as much as its share of the entries."""
    if not op.strategy.sums:
        return op.local
    before, after = (spec(each.args[0]).shape[op.strategy.dims[0] or 0] for each in (op.whole, op.local))
    return op.completed(op.add(torch.ops.aten.mul.Tensor, op.local, float(after / before)))


def _diagonal(call: OpCall) -> list[Factor]:
    rank = max(ndim(call.first), ndim(call.node))
    labels = all_but([call.named[name] % rank for name in ("dim1", "dim2")], rank)
    others = [label for label in labels if label is not None]
    before, after = (others, labels) if call.name == "diag_embed" else (labels, others)
    return call.factors([(call.first, before)], after)


def _along_first(call: OpCall) -> list[Factor]:
    """As `along`, but a vector among the other operands does not broadcast: it has sample points, or quantiles."""
    rank, quantiles = ndim(call.first), call.named.get("q")
    labels, added = all_but(call.dims(rank), rank), [None] * ndim(quantiles) if quantiles in call.operands else []
    if any(ndim(each) not in (0, 1, rank) for each in call.operands):
        return []
    kept = [label for label in labels if label is not None or ndim(call.results[0]) == rank + len(added)]
    return call.factors([(each, labels) for each in call.operands if ndim(each) == rank], [*added, *kept])


register("sum", _sum, Trait.FUSIBLE | Trait.LINEAR, pools="sum")
register("mean", _sum, Trait.FUSIBLE | Trait.LINEAR, _local_mean, pools="mean")
register("nansum count_nonzero", along, pools="sum")
register("amax", along, Trait.FUSIBLE | Trait.KINKED, pools="max")
register("max", along, Trait.FUSIBLE | Trait.FINDS_POSITIONS, pools="max")
register("min", along, Trait.FUSIBLE | Trait.FINDS_POSITIONS, pools="min")
register("any", along, pools="max")
register("amin all", along, pools="min")
register("var softmax log_softmax", along, Trait.FUSIBLE)
register("sort argsort argmax argmin topk cumsum", along, Trait.FINDS_POSITIONS)
register("select", along, Trait.REARRANGES | Trait.LINEAR)
register("cosine_similarity", along, Trait.BROADCASTS)
register(
    "std var_mean std_mean prod nanmean logsumexp aminmax median nanmedian mode kthvalue norm linalg_norm "
    "linalg_matrix_norm linalg_vector_norm linalg_vecdot linalg_cross cumprod cummax cummin logcumsumexp diff flip "
    "roll unbind glu special_softmax special_log_softmax special_logsumexp fft_fft fft_ifft fft_rfft fft_irfft "
    "fft_fft2 fft_ifft2 fft_rfft2 fft_irfft2 fft_fftn fft_ifftn fft_rfftn fft_irfftn fft_fftshift fft_ifftshift "
    "fft_hfft fft_ihfft fft_hfft2 fft_ihfft2 fft_hfftn fft_ihfftn frobenius_norm nuclear_norm cross rot90",
    along,
)
register("quantile nanquantile trapezoid trapz cumulative_trapezoid gradient", _along_first)
register("renorm", lambda call: call.keeping(call.dims(ndim(call.first))))
register("diagonal linalg_diagonal diag_embed", _diagonal)
register("istft", all_but_last(2), Trait.UNSHARDED)
register("multinomial stft _sample_dirichlet linalg_vander", all_but_last(1), Trait.UNSHARDED)
register("histc bincount trace", no_factors)
