"""Ops that work entry by entry, and ops that make new tensors. Most that torch tags as pointwise need no entry."""

import torch

from shardwright.core.graph import Work
from shardwright.torch.ops.cost_types import Cost
from shardwright.torch.ops.factors import broadcasting, no_factors
from shardwright.torch.ops.registry import POINTWISE, Trait, register

register(  # Not every release of torch tags all of these.
    "masked_fill where rsub __xor__ __ixor__ gelu silu mish elu celu softplus",
    *POINTWISE,
)
register(
    "relu relu6 leaky_relu selu hardtanh hardsigmoid hardshrink softshrink threshold abs sign clamp clamp_min "
    "clamp_max clip maximum minimum max.other min.other floor ceil round",
    broadcasting,
    POINTWISE.traits | Trait.KINKED,
)
register("add sub", broadcasting, POINTWISE.traits | Trait.CONSTANT_GRADIENT)
register("neg", broadcasting, POINTWISE.traits | Trait.LINEAR)
register("mul multiply", broadcasting, POINTWISE.traits | Trait.LINEAR | Trait.MULTIPLY)
register("div divide true_divide", broadcasting, POINTWISE.traits | Trait.DIVIDE)
register("eq ne lt le gt ge", broadcasting, POINTWISE.traits | Trait.COMPARE)
register(
    "floor_divide __and__ __or__ __iand__ __ior__ __invert__ subtract negative absolute greater greater_equal less "
    "less_equal not_equal isclose arccos arccosh arcsin arcsinh arctan arctan2 arctanh fix special_erf special_erfc "
    "special_erfinv special_expit special_expm1 special_gammaln special_log1p special_logit special_ndtr special_xlogy "
    "special_digamma special_psi special_exp2 special_i0 special_round special_sinc special_gammainc special_gammaincc "
    "special_multigammaln special_polygamma __irshift__",
    broadcasting,
    Trait.ELEMENTWISE,
)
register(
    "copy fill zero log_sigmoid hardswish polar complex real imag conj _conj resolve_conj resolve_neg isreal "
    "broadcast_tensors expand_as lift_fresh_copy zeros_like ones_like full_like chalf",
    broadcasting,
)

# Random ops draw for each entry on its own, so it does not matter which rank or microbatch draws.
register(
    "dropout", broadcasting, Trait.FUSIBLE | Trait.CONSTANT_GRADIENT, cuda_kernel=torch.ops.aten.native_dropout.default
)
register(
    "alpha_dropout native_dropout rrelu bernoulli uniform exponential poisson rand_like randn_like randint_like "
    "cauchy geometric log_normal random binomial _standard_gamma",
    broadcasting,
)
register("normal feature_dropout feature_alpha_dropout", broadcasting, Trait.UNSHARDED)

register("to _to_copy", broadcasting, POINTWISE.traits | Trait.COPY | Trait.LINEAR)
register("clone contiguous", broadcasting, POINTWISE.traits | Trait.COPY | Trait.LINEAR | Trait.REARRANGES)
register("alias", broadcasting, Trait.ELEMENTWISE | Trait.COPY | Trait.REARRANGES)
register("detach", broadcasting, Trait.ELEMENTWISE | Trait.COPY)
register(  # of a weight. It is made once a step, and so counts as a weight itself
    "cast",
    broadcasting,
    Trait.OWN_GRADIENT,
    cost=lambda query: Cost(Work(kernels=1)),
    kept_cast=lambda node: node.args,
)

register("zeros ones full rand randn randint", broadcasting, Trait.UNSHARDED)
register("empty empty_like", broadcasting, Trait.UNSHARDED | Trait.NO_TRAFFIC)
register("empty_strided new_empty new_empty_strided", traits=Trait.NO_TRAFFIC)
register("arange linspace eye randperm item _assert_async", no_factors)
