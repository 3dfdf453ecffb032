"""Turns one spec for each parameter into a few rules that give the same specs."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from shardwright.core.param_tree import ParamTree, Path, path_of
from shardwright.core.partition_specs import Spec
from shardwright.core.sharding_rules import Rules
from shardwright.sharding.finding_text import any_layer
from shardwright.sharding.rule_matching import unboxed_names
from shardwright.sharding.tensor_faults import may_be_misaligned

Member = tuple[Path, Spec]
FEW_RULES = 12  # up to so many, full-length specs are worth more than fewer rules
MOST_MERGED = 200  # more rules than that are not read anyway


class _Draft(NamedTuple):
    start: str  # what stands before the first component
    components: tuple[tuple[str, ...], ...]  # the alternatives for each
    spec: Spec

    @property
    def outline(self) -> tuple[str, int, Spec]:
        return self.start, len(self.components), self.spec

    @property
    def pattern(self) -> str:
        choices = (each[0] if len(each) == 1 else f"({'|'.join(each)})" for each in self.components)
        return f"{self.start}{'/'.join(choices)}$"


def fold_specs(specs: Mapping[str, Spec]) -> Rules:
    """Each suffix of a path gets its commonest spec, and longer suffixes come first to make the exceptions."""
    boxes = unboxed_names(specs)
    members = [(path_of(boxes.get(name, name)), spec) for name, spec in specs.items()]
    drafts = list(_endings(members, (), None))
    drafts = _merged(drafts, members) if len(drafts) <= MOST_MERGED else drafts
    return Rules.from_search((draft.pattern, draft.spec) for draft in drafts)


def compact_rules(specs: Mapping[str, Spec], tree: ParamTree) -> Rules:
    """`fold_specs`, without trailing `None`s if that saves rules: tensors of several ranks can then share one."""
    trimmed = {}
    for tensor in tree:
        spec = specs[tensor.name]
        last = max((dim for dim, axes in enumerate(spec) if axes), default=-1)
        unclear = tensor.shape[:1] == (1,) or may_be_misaligned(spec[: last + 1], tensor.shape)
        trimmed[tensor.name] = spec if unclear else spec[: last + 1]
    in_full = fold_specs(specs)
    return in_full if len(in_full) <= FEW_RULES else min(in_full, fold_specs(trimmed), key=len)


def _endings(members: list[Member], ending: Path, inherited: Spec | None) -> Iterator[_Draft]:
    """Rules for the members, whose paths all end with the patterns in `ending`, wherever `inherited` is wrong."""
    exhausted = [(path, spec) for path, spec in members if len(path) == len(ending)]
    longer = _by_component([member for member in members if len(member[0]) > len(ending)], -len(ending) - 1)
    if len({spec for _, spec in exhausted}) > 1:  # layers that differ from each other can only be named
        named = ((tuple(zip(map(re.escape, path))), spec) for path, spec in exhausted if spec != inherited)
        yield from (_Draft("^", components, spec) for components, spec in named)
    elif exhausted and exhausted[0][1] != inherited:
        yield _Draft("^", tuple(zip(ending)), exhausted[0][1])
    by_spec: dict[Spec, list[str]] = defaultdict(list)
    for component, group in longer.items():
        layers = {(tuple(map(any_layer, path)), spec) for path, spec in group}
        counts = Counter(spec for _, spec in sorted(layers, key=repr))
        commonest = max(counts, key=lambda spec: (counts[spec], spec == inherited))
        if len(counts) > 1:
            yield from _endings(group, (component, *ending), commonest)
        if commonest != inherited:
            by_spec[commonest].append(component)
    for spec, components in by_spec.items():
        yield _Draft("(^|/)", (tuple(components), *zip(ending)), spec)


def _merged(drafts: list[_Draft], members: list[Member]) -> list[_Draft]:
    """Joins rules that have one spec and differ in one component, unless that overtakes a rule between them."""
    paths = ["/".join(path) for path, _ in members]
    rules = [(draft, set(filter(re.compile(draft.pattern).search, paths))) for draft in drafts]
    later = 1
    while later < len(rules):
        second, matched = rules[later]
        for earlier in reversed(range(later)):
            first, its = rules[earlier]
            pairs = list(zip(first.components, second.components, strict=False))
            if first.outline == second.outline and sum(one != other for one, other in pairs) == 1:
                components = tuple(tuple(dict.fromkeys(one + other)) for one, other in pairs)
                rules[earlier] = first._replace(components=components), its | matched
                del rules[later]
                later = earlier - 1
                break
            if first.spec != second.spec and not its.isdisjoint(matched):
                break
        later += 1
    return [draft for draft, _ in rules]


def _by_component(members: list[Member], at: int) -> dict[str, list[Member]]:
    """Groups the members by one component, ignoring its numbers unless they tell specs apart, as in `fc1` and `fc2`."""
    kinds: dict[str, list[Member]] = defaultdict(list)
    for member in members:
        kinds[any_layer(member[0][at])].append(member)
    groups: dict[str, list[Member]] = defaultdict(list)
    for kind, alike in kinds.items():
        others = {(path[:at], path[len(path) + at + 1 :], spec) for path, spec in alike}
        telling = len({other[:2] for other in others}) < len(others)
        for path, spec in alike:
            groups[re.escape(path[at]) if telling else kind].append((path, spec))
    return groups
