"""Rules, specs and groups of tensors as findings spell them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from shardwright.core.names import abridge
from shardwright.core.rules import Rules
from shardwright.sharding.matching import Match

_NUMBER = re.compile("[0-9]+")


def spelled(value: object) -> str:
    """As in a rule file, so that it can be pasted there."""
    return json.dumps(value, ensure_ascii=False)


def cite(rules: Rules, indices: Sequence[int]) -> str:
    if not indices:
        return "the default"
    if rules.match == "specs":
        return f"the spec {spelled(rules.rules[indices[0]].spec)}"
    return " and ".join(f"rule {index + 1} {spelled(rules.rules[index])}" for index in indices)


def any_layer(text: str) -> str:
    """A regex for the text, with any numbers in place of its own."""
    return _NUMBER.sub(r"\\d+", re.escape(text))


def over_layers(matches: Iterable[Match], rules: Rules) -> list[list[Match]]:
    """Groups the tensors that differ only in the numbers in their names."""
    groups = defaultdict(list)
    for match in matches:
        tensor, rule = match.tensor, () if rules.match == "specs" else match.winners
        groups[_NUMBER.sub("0", tensor.name), tensor.shape, tensor.dtype, match.spec, rule].append(match)
    return list(groups.values())


def names(group: Sequence[Match]) -> tuple[str, ...]:
    return tuple(match.tensor.name for match in group)


def subject(group: Sequence[Match]) -> str:
    return f"{abridge(names(group))} {list(group[0].tensor.shape)}"


def either(options: Sequence[object]) -> str:
    *most, last = map(str, options)
    return f"{', '.join(most)} or {last}" if most else last
