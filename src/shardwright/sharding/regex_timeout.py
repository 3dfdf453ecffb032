"""A rule's regex, with Python's meaning and a time limit.

`re` cannot be interrupted off the main thread, so the `regex` package does the matching.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, compress, count, repeat
from time import monotonic, thread_time
from typing import Any, Literal

import regex

from shardwright.core.errors import InputError

LIMIT_S = 2.0  # of CPU time for a pattern, so that a busy machine refuses nothing
MORE_PER_NAME_S = 0.0005  # a usual pattern takes a thousandth of this
NAMES_AT_ONCE = 32  # between looks at the clock, which take as long as a match
MOST_TOKENS = 250_000  # with repeats written out, as `regex` compiles them

_TOKEN = re.compile(r"\\N\{[^}]*\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{(?P<least>[0-9]*),?[0-9]*\}|.", re.DOTALL)


class Pattern:
    def __init__(self, text: str, rule: int) -> None:
        """`rule` is the index of the rule that it belongs to."""
        self._cited = f"Rule {rule + 1} ({text!r:.100})"
        tokens = list(_TOKEN.finditer(text))
        if _unrolled_tokens(tokens) > MOST_TOKENS:
            raise InputError(f"{self._cited}: its repeats are too many or too deeply nested. Use * in their place.")
        try:
            self._compiled = regex.compile("".join(_as_in_re(token[0]) for token in tokens), regex.VERSION0)
        except (regex.error, RecursionError) as error:
            raise InputError(f"{self._cited}: it is not a regex that we can match: {error}.") from None

    def matching(self, method: Literal["search", "match", "fullmatch"], names: Sequence[str]) -> list[int]:
        """The positions of the names that match."""
        return list(compress(count(), self._each(getattr(self._compiled, method), names)))

    def first_spans(self, names: Sequence[str]) -> Iterator[tuple[int, int]]:
        """Where it is first found in each name, all of which must match. This is much quicker than `spans`."""
        return (found.span() for found in self._each(self._compiled.search, names))

    def spans(self, names: Sequence[str]) -> Iterator[list[tuple[int, int]]]:
        """All the matches within each name."""

        def all_spans(name: str, *_: Any) -> list[tuple[int, int]]:
            return [found.span() for found in self._compiled.finditer(name, concurrent=False, timeout=LIMIT_S)]

        return self._each(all_spans, names)

    def _each(self, match: Callable[..., Any], names: Sequence[str]) -> Iterator[Any]:
        return chain.from_iterable(self._batches(match, names))

    def _batches(self, match: Callable[..., Any], names: Sequence[str]) -> Iterator[list[Any]]:
        start_s, start_cpu_s, done = monotonic(), thread_time(), 0
        # pos, endpos, concurrent, partial and timeout: keywords would double the time of a call.
        options = [repeat(option) for option in (None, None, False, False, LIMIT_S)]
        while batch := names[done : done + min(1 + done // 8, NAMES_AT_ONCE)]:
            results: list[Any] = []
            try:
                results.extend(map(match, batch, *options))
            except TimeoutError:
                raise self._too_slow(batch[len(results)]) from None
            done += len(batch)
            allowed_s = LIMIT_S + done * MORE_PER_NAME_S
            if monotonic() - start_s > allowed_s and thread_time() - start_cpu_s > allowed_s:  # the cheap clock first
                raise self._too_slow(batch[-1])
            yield results

    def _too_slow(self, name: str) -> InputError:
        return InputError(
            f"{self._cited}: matching took over {LIMIT_S:g} s, and was stopped at {name!r:.100}. It backtracks, since "
            r"it can match a name in very many ways. Write it without a repeat inside a repeat: [\w/]+ for (\w+/?)+."
        )


def _as_in_re(token: str) -> str:
    """To `regex` alone, `a{i}` is a fuzzy match and `[[:alpha:]]` a POSIX class."""
    if token.startswith("["):
        return re.sub(r"\\.|:", lambda found: r"\:" if found[0] == ":" else found[0], token, flags=re.DOTALL)
    return r"\{" if token == "{" else token


def _unrolled_tokens(tokens: Sequence[re.Match[str]]) -> int:
    open_groups, last = [0], 1  # the size of each group so far, and of what a repeat would apply to
    for token in tokens:
        if token[0] == "(":
            open_groups.append(0)
            continue
        if token[0] == ")" and len(open_groups) > 1:
            last = open_groups.pop()
        elif token[0] == "+" or token["least"]:
            last *= int(token["least"] or 1)
        else:
            last = 1
        open_groups[-1] += last
    return sum(open_groups)
