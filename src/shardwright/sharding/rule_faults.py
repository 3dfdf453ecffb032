"""Faults in the rules themselves: ones that do nothing, and ones that match more than they seem to."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import cache

from shardwright.core.check_findings import Finding
from shardwright.core.names import abridge
from shardwright.core.partition_specs import Spec, names_in
from shardwright.core.sharding_rules import Rules
from shardwright.sharding.finding_text import cite, names, spelled
from shardwright.sharding.rule_matching import Match, components_fitting, separator_for, window_matches
from shardwright.sharding.rule_regex import Pattern
from shardwright.sharding.rule_suggestions import Corrector

_FLAGS = re.compile(r"^(\(\?[a-z]+\))+")  # such as (?i), which is valid only at the very start
_CATCH_ALL = re.compile(r"\^?(\.[*+])?\$?")


def dead_rules(matches: Sequence[Match], rules: Rules, derived: Mapping[str, Spec]) -> Iterator[Finding]:
    """Also one `unmatched` finding for the tensors that they were meant for, which need no rules of their own."""
    live = {index for match in matches for index in match.matches}
    dead = [index for index in range(len(rules)) if index not in live]
    if not dead:
        return
    if rules.match in ("specs", "logical"):  # these come by the dozen, so they share a finding
        unused = abridge(list(dict.fromkeys(rules.rules[index].pattern for index in dead)))
        kind, purpose = ("tensor", "") if rules.match == "specs" else ("dimension", ", unless they are for activations")
        message = f"{len(dead)} of the rules name no {kind}: {unused}. Correct or remove them{purpose}."
        yield Finding("dead-rule", "warning", (), message)
        return
    corrector = Corrector((match.tensor for match in matches), rules, derived)
    corrections = {index: found for index in dead if (found := corrector.correction(index))}
    for index in dead:
        if found := corrections.get(index):
            fix = f"If it is for {abridge(found.tensors, 1)}, write {spelled(found.rule)}."
        else:
            hint = next((f"Did you mean {near}? " for _, near in corrector.nearest(index)), "")
            fix = f"{hint}Correct or remove it."
        yield Finding("dead-rule", "warning", (), f"{cite(rules, [index])} matches no tensor. {fix}")
    unmatched = [match.tensor.name for match in matches if match.spec is None]
    owner = {name: index for index, found in reversed(corrections.items()) for name in found.tensors}
    if missed := tuple(name for name in unmatched if name in owner):
        indices = sorted({owner[name] for name in missed})
        cause = "These are PyTorch's names and the rules have Flax's, whose kernel is a Linear's weight transposed. "
        message = (
            f"{abridge(missed, 2)}: no rule matches. {cause * any(corrections[at].for_torch for at in indices)}"
            f"Correct rule{'s' * (len(indices) > 1)} {', '.join(str(at + 1) for at in indices)}, as dead-rule says."
        )
        yield Finding("unmatched", "error", missed, message)


def shadowed_rules(matches: Sequence[Match], rules: Rules) -> Iterator[Finding]:
    winning = {index for match in matches for index in match.winners}
    losing: dict[int, list[Match]] = defaultdict(list)
    for match in matches:
        for index in match.matches:
            if index not in winning:
                losing[index].append(match)
    for index, group in sorted(losing.items()):
        if ahead := _ahead_of(index, group, rules):
            message = (
                f"{cite(rules, [index])} never applies, because {cite(rules, ahead[:3])} takes precedence for all that "
                f"it matches ({abridge(names(group))}). Remove it, or move it before rule {ahead[0] + 1}."
            )
            yield Finding("shadowed-rule", "warning", names(group), message)


def _ahead_of(index: int, group: Sequence[Match], rules: Rules) -> list[int]:
    """The rules that shadow one that never wins. None do if it is a fallback, which is meant to be idle."""
    rule = rules.rules[index]
    if rules.match == "logical":
        earlier = enumerate(rules.rules[:index])
        return [
            at for at, (name, axes) in earlier if name == rule.pattern and {*names_in(axes)} <= {*names_in(rule.spec)}
        ]
    if index == len(rules) - 1 and _CATCH_ALL.fullmatch("".join(rule.pattern)):
        return []
    return sorted({match.winners[0] for match in group})


def loose_windows(matches: Sequence[Match], rules: Rules) -> Iterator[Finding]:
    """A pattern with `|` to which T5X's own matcher would give more components than ours does."""
    if not any("|" in pattern for rule in rules.rules for pattern in rule.pattern):
        return
    components = list({component for match in matches for component in match.tensor.path})
    in_t5x = cache(lambda: window_matches([match.tensor for match in matches], rules, as_t5x=True))
    for index, rule in enumerate(rules.rules):
        for pattern in (pattern for pattern in rule.pattern if "|" in pattern):
            theirs = components_fitting(pattern, index, components, as_t5x=True)
            if extra := sorted(set(theirs).difference(components_fitting(pattern, index, theirs))):
                pairs = zip(matches, in_t5x(), strict=True)
                hit = [match for match, there in pairs if index in there and index not in match.matches]
                effect = f", and so the rule {abridge(names(hit))}" if hit else ""
                message = (
                    f"{cite(rules, [index])}: we match whole components, but in T5X's own matcher "
                    f"{spelled(pattern)} would also match {abridge(extra)}{effect}. "
                    f"Write {spelled(f'({pattern})')}."
                )
                yield Finding("loose-pattern", "warning", names(hit), message)


def loose_searches(matches: Sequence[Match], rules: Rules) -> Iterator[Finding]:
    """A pattern that covers whole components of some paths, but only part of a component of others."""
    won: dict[int, list[Match]] = defaultdict(list)
    for match in matches:
        for index in match.winners:
            won[index].append(match)
    for index, group in sorted(won.items()):
        separator = separator_for(written := rules.rules[index].pattern)
        pattern, texts = Pattern(written, index), [separator.join(match.tensor.path) for match in group]
        doubtful = [
            at for at, span in enumerate(pattern.first_spans(texts)) if not _is_whole(span, texts[at], separator)
        ]
        partial = [
            group[at]
            for at, spans in zip(doubtful, pattern.spans([texts[at] for at in doubtful]), strict=True)
            if not any(_is_whole(span, texts[at], separator) for span in spans)
        ]
        if 0 < len(partial) < len(group):
            body, between = _FLAGS.sub("", written), re.escape(separator)
            tight = f"{written.removesuffix(body)}(^|{between})({body.strip('/')})({between}|$)"
            message = (
                f"{cite(rules, [index])} also matches part of a name in {abridge(names(partial))}. "
                f"If that is not meant, write {spelled(tight)}."
            )
            yield Finding("loose-pattern", "warning", names(partial), message)


def _is_whole(span: tuple[int, int], text: str, separator: str) -> bool:
    start, end = span
    begins = start in (0, len(text)) or separator in text[start - 1 : start + 1]
    return begins and (end in (0, len(text)) or separator in text[end - 1 : end + 1])
