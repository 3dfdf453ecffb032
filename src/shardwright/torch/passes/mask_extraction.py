"""Turns the ops that make a mask from the batch into a `Mask`, which can be built a few queries at a time."""

from typing import Any

import torch
from torch import fx

from shardwright.torch.analysis.score_masks import Term
from shardwright.torch.internals import arguments
from shardwright.torch.kernels.masks import Mask
from shardwright.torch.nodes import op_name, spec
from shardwright.torch.ops import Trait, has
from shardwright.torch.passes.rewriting import Subgraph
from shardwright.torch.program import Spec, facts

_FILLS = {"ones": 1, "zeros": 0, "full": None}


def extract_mask(term: Term, result: Spec, rank: int = 4) -> Mask:
    """`result` describes the whole mask, or the scores that it is a term of. `rank` is that of the attention."""
    combine, terms = Subgraph(leading=2), Subgraph()
    combined = combine.finish_with(_as_mask, _emit(combine, term, result), result.dtype, rank)
    shape = [*[1] * (rank - len(result.shape)), *map(terms.size, result.shape)]
    terms.copy_with_ancestors(combine.inputs)
    made = terms.finish_with(_as_tuple, shape, *map(terms.value, combine.inputs))
    return Mask(terms.sources, made, combined, result.device)


def _emit(combine: Subgraph, term: Term, result: Spec) -> Any:
    if isinstance(term, tuple):
        return combine.call(term[0], *(_emit(combine, each, result) for each in term[1:]))
    if not isinstance(term, fx.Node):
        return combine.call(_as_tensor, term, result.dtype, result.device)
    for node in sorted(_last_steps(term, result)):
        if node not in combine.values:
            _add_step(combine, node)
    return combine.value(term)


def _as_mask(mask: torch.Tensor, dtype: torch.dtype, rank: int) -> torch.Tensor:
    return mask.to(dtype)[(None,) * (rank - mask.ndim)]


def _as_tensor(number: float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """One that is too low for the dtype becomes minus infinity."""
    return torch.full((), number, dtype=torch.float64, device=device).to(dtype)


def _as_tuple(*values: Any) -> tuple[Any, ...]:
    return values


def _last_steps(mask: fx.Node, result: Spec) -> set[fx.Node]:
    """The ops at the end of the mask's making that spread it over queries and keys, and can do that for any queries."""
    steps, pending = set(), [mask]
    while pending:
        node = pending.pop()
        tensor = facts(node).spec
        square = node.op == "call_function" and tensor and tensor.shape[-2:] == result.shape[-2:]
        if square and node not in steps and _keeps_queries_apart(node):
            steps.add(node)
            pending += node.all_input_nodes
    return steps


def _keeps_queries_apart(node: fx.Node) -> bool:
    name, rank = op_name(node), len(spec(node).shape)
    if has(node, Trait.EXPAND):
        return len(spec(node.all_input_nodes[0]).shape) == rank
    if name == "unsqueeze":
        return arguments(node)["dim"] % rank < rank - 2
    return name in ("tril", "triu", *_FILLS) or has(node, Trait.ELEMENTWISE)


def _add_step(combine: Subgraph, node: fx.Node) -> None:
    """Whatever only spreads a value is left to broadcasting."""
    name, named, result = op_name(node), arguments(node), spec(node)
    if has(node, Trait.EXPAND):
        combine.values[node] = combine.value(named["self"])
    elif name in _FILLS:
        fill = fx.map_arg(named.get("fill_value", _FILLS[name]), combine.value)
        shape = [1] * len(result.shape)
        combine.values[node] = combine.call(torch.full, shape, fill, dtype=result.dtype, device=result.device)
    elif name in ("tril", "triu"):
        operands = fx.map_arg((named["self"], named["diagonal"]), combine.value)
        combine.values[node] = combine.call(_triangle, *combine.leading, *operands, name == "triu")
    else:
        combine.copy(node)


def _triangle(queries: torch.Tensor, keys: torch.Tensor, rows: torch.Tensor, diagonal: int, upper: bool) -> Any:
    kept = keys >= queries + diagonal if upper else keys <= queries + diagonal
    return torch.where(kept.to(rows.device), rows, rows.new_zeros(()))
