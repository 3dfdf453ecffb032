"""Formats rules, specs and groups of tensors for the messages of findings."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from shardwright.core.mesh import Mesh
from shardwright.core.names import abridge
from shardwright.core.partition_specs import Spec
from shardwright.core.sharding_rules import Rules
from shardwright.sharding.rule_matching import Match, plan_key, style_for

_NUMBER = re.compile("[0-9]+")


def spelled(value: object) -> str:
    """The value as a rule file writes it, so that it can be pasted there."""
    return json.dumps(value, ensure_ascii=False)


def cite(rules: Rules, indices: Sequence[int]) -> str:
    if not indices:
        return "the default"
    if rules.match == "specs":
        return f"the spec {spelled(rules.rules[indices[0]].spec)}"
    return " and ".join(f"rule {index + 1} {spelled(rules.rules[index])}" for index in indices)


def remedy(rules: Rules, group: Sequence[Match], spec: Spec | None, add: str, every_layer: bool) -> str:
    """How to give the group that spec, in the rules' own dialect.

    Without `every_layer`, other layers have other shapes or rules, and the pattern must leave them alone.
    """
    tensor = group[0].tensor
    if rules.match == "specs":
        return f"Give each the spec {spelled(spec)}"
    if rules.match == "tp_plan":
        return f"Set {spelled('.'.join(plan_key(tensor)))}: {spelled(style_for(spec or (), tensor))}"
    if rules.match == "logical":
        split = [(name, axes) for name, axes in zip(tensor.axes or (), spec or (), strict=False) if name and axes]
        return f"{add} {spelled(split[0])}" if split else f"Name its dimensions so that they give {spelled(spec)}"
    columns = [list(dict.fromkeys(column)) for column in zip(*(match.tensor.path for match in group), strict=True)]
    window = [any_layer(column[0]) if every_layer and len(column) > 1 else _one_of(column) for column in columns]
    return f"{add} {spelled([window if rules.match == 'window' else '^' + '/'.join(window) + '$', spec])}"


def _one_of(words: Sequence[str]) -> str:
    choice = "|".join(map(re.escape, words))
    return f"({choice})" if len(words) > 1 else choice


def unnumbered(name: str) -> str:
    return _NUMBER.sub("0", name)


def any_layer(text: str) -> str:
    """A regex for the text, with any numbers in place of its own."""
    return _NUMBER.sub(r"\\d+", re.escape(text))


def over_layers(matches: Iterable[Match], rules: Rules) -> list[list[Match]]:
    """Groups the tensors that differ only in the numbers in their names."""
    groups = defaultdict(list)
    for match in matches:
        tensor, rule = match.tensor, () if rules.match == "specs" else match.winners
        groups[unnumbered(tensor.name), tensor.shape, tensor.dtype, match.spec, rule].append(match)
    return list(groups.values())


def names(group: Sequence[Match]) -> tuple[str, ...]:
    return tuple(match.tensor.name for match in group)


def subject(group: Sequence[Match]) -> str:
    return f"{abridge(names(group)) if len(group) > 1 else group[0].tensor.name} {list(group[0].tensor.shape)}"


def sized(axes: Iterable[str], mesh: Mesh) -> str:
    return " x ".join(f"{axis}={mesh[axis]}" for axis in axes)


def either(options: Sequence[object]) -> str:
    *most, last = map(str, options)
    return f"{', '.join(most)} or {last}" if most else last
