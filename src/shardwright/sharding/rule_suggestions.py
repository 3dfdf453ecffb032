"""What a rule that matches nothing was probably meant to be."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from shardwright.core.errors import InputError
from shardwright.core.param_tree import ParamTree, Tensor
from shardwright.core.partition_specs import Spec, names_in, padded
from shardwright.core.sharding_rules import Rule, Rules
from shardwright.sharding.finding_text import any_layer, unnumbered
from shardwright.sharding.rule_matching import apply_rules

_MOST_CANDIDATES = 2000  # comparing each takes long
_WORD = re.compile(r"(?<![\\\w])[A-Za-z_]\w+")
_FLAX_LEAVES = dict.fromkeys(("kernel", "embedding", "scale"), "weight")


class Correction(NamedTuple):
    rule: Rule
    tensors: tuple[str, ...]  # that it matches
    for_torch: bool  # the rule was written for Flax's names and layout


class Corrector:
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
        """With PyTorch's names for Flax's, one other word changed, or both. It is offered only if it then matches."""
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
