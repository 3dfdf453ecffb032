"""Faults in the rules themselves: ones that do nothing, and ones that match more than they seem to."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Any, NamedTuple

from shardwright.core.check_findings import Finding
from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.core.param_tree import ParamTree, Tensor
from shardwright.core.partition_specs import Spec, names_in, padded
from shardwright.core.sharding_rules import Rule, Rules
from shardwright.sharding.finding_text import any_layer, cite, names, spelled, unnumbered
from shardwright.sharding.regex_timeout import Pattern
from shardwright.sharding.rule_matching import Match, apply_rules, components_fitting, separator_for, window_matches

_FLAGS = re.compile(r"^(\(\?[a-z]+\))+")  # such as (?i), which is valid only at the very start
_CATCH_ALL = re.compile(r"\^?(\.[*+])?\$?")
_MOST_CANDIDATES = 2000  # comparing each takes long
_WORD = re.compile(r"(?<![\\\w])[A-Za-z_]\w+")
_FLAX_LEAVES = dict.fromkeys(("kernel", "embedding", "scale"), "weight")


def dead_rules(matches: Sequence[Match], rules: Rules, derived: Mapping[str, Spec]) -> Iterator[Finding]:
    """Finds rules that match nothing. The tensors that they were meant for share one `unmatched` finding."""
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
        cause = ""
        if any(corrections[at].for_torch for at in indices):
            cause = (
                "These are PyTorch's names and the rules have Flax's, whose kernel is a Linear's weight transposed. "
            )
        cited = f"{'rules' if len(indices) > 1 else 'rule'} {', '.join(str(at + 1) for at in indices)}"
        message = f"{abridge(missed, 2)}: no rule matches. {cause}Correct {cited}, as dead-rule says."
        yield Finding("unmatched", "error", missed, message)


class Correction(NamedTuple):
    rule: Rule
    tensors: tuple[str, ...]  # that it matches
    for_torch: bool  # the rule was written for Flax's names and layout


class Corrector:
    """Suggests a correction for a rule that matches no tensor."""

    def __init__(self, tensors: Iterable[Tensor], rules: Rules, derived: Mapping[str, Spec]) -> None:
        self.rules, self.derived = rules, derived
        self.having: dict[str, list[Tensor]] = defaultdict(list)  # by component, whatever its numbers
        self.components: set[str] = set()
        for tensor in tensors:
            self.components.update(path := tensor.path)
            for kind in set(map(unnumbered, path)):
                self.having[kind].append(tensor)
        self.spellings = Counter(map(unnumbered, self.components))
        kinds = {unnumbered(component): component for component in sorted(self.components, reverse=True)}
        self.examples = list(kinds.values())[:_MOST_CANDIDATES]

    def nearest(self, index: int) -> Iterator[tuple[str, str]]:
        """Each word of a rule that is no component, with the component that is most like it."""
        for word in self._unknown_words(index):
            yield from ((word, near) for near in get_close_matches(word, self.examples, n=1))

    def correction(self, index: int) -> Correction | None:
        """The rule with PyTorch's names for Flax's, one other word changed, or both, if it then matches."""
        if self.rules.match not in ("window", "search", "fullmatch"):
            return None
        leaves = {word: "weight" for word in self._unknown_words(index) if word in _FLAX_LEAVES}
        if "weight" not in self.components:
            leaves = {}
        elif leaves and (found := self._tried(index, leaves, "weight")):
            return found
        for word, near in self.nearest(index):
            pattern = any_layer(near) if self.spellings[unnumbered(near)] > 1 else re.escape(near)
            if found := self._tried(index, {word: pattern} | leaves, near):
                return found
        return None

    def _unknown_words(self, index: int) -> list[str]:
        words = _WORD.findall(" ".join(names_in(self.rules.rules[index].pattern)))
        return [word for word in dict.fromkeys(words) if word not in self.components]

    def _tried(self, index: int, changes: Mapping[str, str], component: str) -> Correction | None:
        old, spec = self.rules.rules[index]
        parts = tuple(_WORD.sub(lambda word: changes.get(word[0], word[0]), part) for part in names_in(old))
        pattern: Any = parts if self.rules.match == "window" else parts[0]
        needed = {component, *(parts if self.rules.match == "window" else ())} & self.components
        fewest = min((self.having[unnumbered(each)] for each in needed), key=len)
        candidates = ParamTree(tuple(fewest))
        try:
            matches = apply_rules(candidates, Rules.of([(pattern, ())], self.rules.match))
        except InputError:  # the word was part of the regex's own syntax, or the new one backtracks
            return None
        tensors = [match.tensor for match in matches if match.matches]
        ranks = {len(tensor.shape) for tensor in tensors}
        if not tensors or (isinstance(spec, tuple) and len(spec) > min(ranks)):
            return None
        if changes.get("kernel") == "weight" and isinstance(spec, tuple) and any(spec):
            if len(ranks) > 1:
                return None
            spec = padded(spec, *ranks)
            # Flax ends with inputs and outputs, and PyTorch begins with outputs. A layer may keep Flax's layout,
            # which shows in the derived specs.
            if not all(self.derived.get(tensor.name) == spec for tensor in tensors):
                spec = (*spec[::-1][:2], *spec[:-2])
        for_torch = any(changes.get(word) == leaf for word, leaf in _FLAX_LEAVES.items())
        return Correction(Rule(pattern, spec), tuple(tensor.name for tensor in tensors), for_torch)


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
    """The rules that shadow one that never wins. A final catch-all has none, as it may well go unused."""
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
    """Finds patterns with `|` that match more components in T5X's own matcher than in ours."""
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
    """Finds patterns that cover whole components of some paths, but only part of a component of others."""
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
