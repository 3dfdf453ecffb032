"""Matches sharding rules to tensors, in each dialect."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cache
from itertools import chain
from typing import Any, NamedTuple

from shardwright.core.errors import InputError
from shardwright.core.mesh import Mesh
from shardwright.core.param_tree import ParamTree, Path, Tensor, loose_key
from shardwright.core.partition_specs import (
    Axes,
    Roles,
    Spec,
    axes_of,
    names_in,
    parse_axes,
    parse_fsdp,
    shard_largest_dim,
)
from shardwright.core.sharding_rules import TP_STYLES, Rules
from shardwright.sharding.regex_timeout import Pattern

Matches = list[tuple[int, ...]]
"""For each tensor, all the rules that match it, the one that wins first."""

NO_MESH = Mesh()
REPLICATING_BY_DEFAULT = ("fullmatch", "logical", "tp_plan")


class Match(NamedTuple):
    tensor: Tensor
    spec: Spec | None  # as written, so possibly short; None if the dialect wants a rule and none matches
    winners: tuple[int, ...]  # the rule that gave the spec, or for logical axes the rules
    matches: tuple[int, ...]


def apply_rules(tree: ParamTree, rules: Rules, mesh: Mesh = NO_MESH) -> list[Match]:
    if rules.match == "logical":
        if all(tensor.axes is None for tensor in tree):
            raise InputError("These rules are for logical axes, but no tensor here has names for its dimensions.")
        absent = set(rules.mesh_axes).difference(mesh) if mesh else set()
        resolve = cache(lambda axes: _resolve_logical(axes, rules, absent))
        return [Match(tensor, *resolve(tensor.axes or ())) for tensor in tree]
    axis = _model_axis(rules, mesh) if rules.match == "tp_plan" else ""
    strategies = cache(parse_fsdp)
    result = []
    for tensor, matches in zip(tree, _MATCHERS[rules.match](tree.tensors, rules), strict=True):
        spec: Any = rules.rules[matches[0]].spec if matches else None
        if rules.match == "tp_plan" and matches:
            spec = _style_spec(spec, tensor, axis)
        elif isinstance(spec, str):
            fsdp = strategies(spec)
            spec = shard_largest_dim(tensor.shape, fsdp.axes, mesh) if tensor.size_bytes > fsdp.min_bytes else ()
        if not matches and (rules.match in REPLICATING_BY_DEFAULT or not tensor.shape):
            spec = ()
        if rules.match == "search" and tensor.values == 1:  # EasyLM never splits a single number
            spec = ()
        result.append(Match(tensor, spec, matches[:1], matches))
    return result


def unit_mesh(tree: ParamTree, rules: Rules) -> Mesh:
    """A mesh of size 1 that has every axis that the rules use, for checking them where no sizes are known."""
    matches = apply_rules(without_boxes(tree, rules), rules)
    return Mesh({axis: 1 for match in matches for axis in axes_of(match.spec or ())})


def sharded_by_segment(tree: ParamTree, rules: Rules, mesh: Mesh) -> set[str]:
    """The tensors whose fused dimensions the rules shard piece by piece."""
    if rules.by_segment:
        return {tensor.name for tensor in tree}
    matches = apply_rules(tree, rules, mesh) if rules.match == "tp_plan" else ()
    return {match.tensor.name for match in matches for at in match.winners if "packed" in rules.rules[at].spec}


def unboxed_names(names: Collection[str]) -> dict[str, str]:
    """Maps each `kernel/value` to `kernel`, if it is the only name below that."""
    boxes = {name: name.removesuffix("/value") for name in names if name.endswith("/value")}
    below = Counter(name[: end.start()] for name in (names if boxes else ()) for end in re.finditer("(?<=.)/|$", name))
    return {name: bare for name, bare in boxes.items() if below[bare] == 1}


def without_boxes(tree: ParamTree, rules: Rules, mesh: Mesh = NO_MESH) -> ParamTree:
    """The tensors under the names that the rules were written for, in the same order.

    Flax saves a boxed `kernel` as `kernel/value`, and the rules must give it what they give the live parameter. The
    stored names stay if some rule matches only those.
    """
    boxes = unboxed_names([tensor.name for tensor in tree])
    if not boxes:
        return tree
    bare = ParamTree(tuple(tensor._replace(name=boxes.get(tensor.name, tensor.name)) for tensor in tree), tree.notes)

    def used(names: ParamTree) -> set[int]:
        return {index for match in apply_rules(names, rules, mesh) for index in match.matches}

    return bare if used(tree) <= used(bare) else tree


def window_matches(tensors: Sequence[Tensor], rules: Rules, as_t5x: bool = False) -> Matches:
    """Matches T5X's rules. A path is reduced to the patterns that each component fits, so layers share one result."""
    paths = [tensor.path for tensor in tensors]
    components = list(dict.fromkeys(chain.from_iterable(paths)))
    fitting: dict[str, frozenset[str]] = dict.fromkeys(components, frozenset())
    first_rule = {pattern: index for index, rule in reversed(list(enumerate(rules.rules))) for pattern in rule.pattern}
    for pattern, index in first_rule.items():
        for component in components_fitting(pattern, index, components, as_t5x):
            fitting[component] |= {pattern}

    @cache
    def matches(path: tuple[frozenset[str], ...]) -> tuple[int, ...]:
        return tuple(index for index, rule in enumerate(rules.rules) if _has_window(path, rule.pattern))

    return [matches(tuple(map(fitting.__getitem__, path))) for path in paths]


def components_fitting(pattern: str, rule: int, components: Sequence[str], as_t5x: bool = False) -> list[str]:
    """T5X appends `$` and matches from the start, so that only the last branch of `q|k|v` is anchored."""
    if as_t5x:
        return [components[at] for at in Pattern(f"{pattern}$", rule).matching("match", components)]
    return [components[at] for at in Pattern(pattern, rule).matching("fullmatch", components)]


def _has_window(path: Sequence[frozenset[str]], window: Sequence[str]) -> bool:
    starts = range(len(path) - len(window) + 1)
    return any(all(pattern in path[start + offset] for offset, pattern in enumerate(window)) for start in starts)


def separator_for(pattern: str) -> str:
    """Paths are joined by slashes, unless the pattern was plainly written for torch's dotted names."""
    return "." if "/" not in pattern and re.search(r"\\\.|\[\^?\.\]", pattern) else "/"


def _regex_matches(tensors: Sequence[Tensor], rules: Rules) -> Matches:
    paths = [tensor.path for tensor in tensors]
    joined = cache(lambda separator: [separator.join(path) for path in paths])
    method: Any = rules.match
    found: Matches = [()] * len(paths)
    for index, (pattern, _) in enumerate(rules.rules):
        for at in Pattern(pattern, index).matching(method, joined(separator_for(pattern))):
            found[at] += (index,)
    return found


def _specs_matches(tensors: Sequence[Tensor], rules: Rules) -> Matches:
    by_name = {loose_key(rule.pattern): (index,) for index, rule in enumerate(rules.rules)}
    return [by_name.get(loose_key(tensor.name), ()) for tensor in tensors]


def plan_key(tensor: Tensor) -> Path:
    """A tensor's name as a tp_plan spells it."""
    return tuple("*" if part.isdigit() and at else part for at, part in enumerate(loose_key(tensor.name)))


def _tp_plan_matches(tensors: Sequence[Tensor], rules: Rules) -> Matches:
    by_name = {tuple(rule.pattern.split(".")): index for index, rule in enumerate(rules.rules)}

    def matches(tensor: Tensor) -> tuple[int, ...]:
        path = plan_key(tensor)
        # A config's base_model_tp_plan leaves out the first component, which transformers adds.
        return tuple(by_name[key] for key in (path, path[:-1], path[1:], path[1:-1]) if key in by_name)

    return list(map(matches, tensors))


_MATCHERS: dict[str, Callable[[Sequence[Tensor], Rules], Matches]] = {
    "window": window_matches,
    "search": _regex_matches,
    "fullmatch": _regex_matches,
    "specs": _specs_matches,
    "tp_plan": _tp_plan_matches,
}


def _model_axis(rules: Rules, mesh: Mesh) -> str:
    candidates = Roles.of(mesh).model
    if rules.axis is None and len(candidates) > 1:
        raise InputError(
            f"A tp_plan splits over one axis, which could be {' or '.join(candidates)}. Set its axis: "
            f'{{"match": "tp_plan", "axis": "{candidates[-1]}", "rules": {{...}}}}.'
        )
    return rules.axis or next(iter(candidates), "model")


def _style_spec(style: str, tensor: Tensor, axis: str) -> Spec:
    rank = len(tensor.shape)
    weight_dim, bias_dim = TP_STYLES[style]
    dim = bias_dim if rank < 2 or tensor.name.endswith("bias") else weight_dim
    if dim in (-1, -2) and rank > 1 and tensor.name.endswith("kernel"):  # Flax stores the transpose of torch's weight
        dim = -3 - dim
    return () if dim is None else tuple(axis if index == dim % rank else None for index in range(rank))


def style_for(spec: Spec, tensor: Tensor) -> str:
    """A style that splits the tensor as the spec does, or failing that its outputs."""
    axis = next(filter(None, spec), "")
    embedding = ("embedding_rowwise", "embedding_colwise") if "embed" in tensor.name else ()
    styles = (*embedding, "colwise", "rowwise", "grouped_gemm")
    return next((style for style in styles if _style_spec(style, tensor, str(axis)) == spec), "colwise")


def _resolve_logical(
    axes: tuple[str | None, ...], rules: Rules, absent: set[str]
) -> tuple[Spec, tuple[int, ...], tuple[int, ...]]:
    """Rule order is priority. A rule is skipped if its dimension is settled or one of its mesh axes is taken.

    The `absent` mesh axes are taken like any other, and then left out of the spec.
    """
    settled: dict[int, Axes] = {}
    taken: set[str] = set()
    winners, matches = [], []
    for index, (name, mesh_axes) in enumerate(rules.rules):
        if name in axes:
            matches.append(index)
            if axes.index(name) not in settled and taken.isdisjoint(names_in(mesh_axes)):
                settled[axes.index(name)] = parse_axes([axis for axis in names_in(mesh_axes) if axis not in absent])
                taken.update(names_in(mesh_axes))
                winners.append(index)
    return tuple(settled.get(dim) for dim in range(len(axes))), tuple(winners), tuple(matches)
