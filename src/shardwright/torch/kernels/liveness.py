"""Finds the tokens of a batch that can reach the loss, by rules that the unpadding pass has derived from the graph."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch

from shardwright.core.errors import InputError
from shardwright.core.unpadding import PerRow
from shardwright.torch.internals import has_values
from shardwright.torch.kernels.masks import Mask, ValueOf
from shardwright.torch.kernels.packing import Selection
from shardwright.torch.kernels.segments import Pattern, Segments, Visibility, find_segments, select
from shardwright.torch.kernels.token_exchange import Route
from shardwright.torch.kernels.token_ownership import TokenOwnership
from shardwright.torch.program import Program, Source

Flags = np.ndarray  # one for each token, row by row


class ReadRule(NamedTuple):
    """An op reads only some tokens of its operand, such as those that have a label."""

    tokens: sympy.Symbol
    needed: sympy.Symbol | None  # the tokens of its result that are read in turn, unless all are
    sources: Sequence[Source]
    read: Callable[..., torch.Tensor]  # from the flags of those, and the sources' values


class AttentionRule(NamedTuple):
    """A query reads the keys that the mask shows it."""

    pairs: sympy.Symbol
    queries: sympy.Symbol
    keys: sympy.Symbol
    mask: Mask | Pattern
    shape: tuple[sympy.Expr, sympy.Expr, sympy.Expr]  # the padded numbers of rows, queries and keys

    def visibility(self, value_of: ValueOf, estimate: bool) -> Visibility:
        rows, queries, keys = (value_of(Source("size", size)) for size in self.shape)
        if isinstance(self.mask, str):
            return Visibility.of(self.mask, rows, queries, keys)
        return self.mask.visibility(value_of, (rows, queries, keys), estimate)


class Packing(NamedTuple):
    """What one batch's packed tensors hold, by the symbol of their length."""

    selected: Mapping[sympy.Symbol, Selection | Segments]
    lengths: Mapping[sympy.Symbol, np.ndarray]  # each row's part of it
    by_row: PerRow  # arrays, of all the ranks of a context-parallel group
    routes: Mapping[tuple[sympy.Symbol, sympy.Symbol], Route] = {}

    @property
    def symbols(self) -> dict[sympy.Symbol, int]:
        return {symbol: round(lengths.sum()) for symbol, lengths in self.lengths.items()}


@dataclass(frozen=True, eq=False)
class Liveness:
    """Each symbol stands for a set of tokens, and for its size. The sets are the smallest that obey all the rules."""

    padded: Mapping[sympy.Symbol, sympy.Expr]  # each set's size if nothing is skipped
    subsets: Mapping[sympy.Symbol, sympy.Symbol]  # from the tokens after the last attention to those before it
    reads: Sequence[ReadRule]
    attentions: Sequence[AttentionRule]
    device: torch.device
    ownership: TokenOwnership | None = None  # under context parallelism

    @cached_property
    def _origins(self) -> Mapping[sympy.Symbol, sympy.Symbol]:
        return self.ownership.origins if self.ownership else {}

    @staticmethod
    def of(program: Program) -> "Liveness | None":
        """`None` if it packs nothing."""
        return next((liveness for liveness, _ in program.sources("selection")), None)

    def kind(self, symbol: sympy.Symbol) -> str:
        """The field of `PerRow` that it counts towards."""
        symbol = self._origins.get(symbol, symbol)
        if any(symbol == rule.pairs for rule in self.attentions):
            return "pairs"
        return "tokens" if any(symbol in (rule.queries, rule.keys) for rule in self.attentions) else "labels"

    def find(self, value_of: ValueOf, rows: int, estimate: bool = False) -> Packing:
        """On a GPU this waits for the device, so it belongs before a step. An `estimate` looks at a few queries."""
        visible = {rule: rule.visibility(value_of, estimate) for rule in self.attentions}
        sizes = {
            each: value_of(Source("size", size)) for each, size in self.padded.items() if each not in self._origins
        }
        live = {each: np.zeros(size, bool) for each, size in sizes.items() if self.kind(each) != "pairs"}
        _grow(
            live,
            [
                *((rule.needed, rule.tokens, partial(self._read, rule, value_of)) for rule in self.reads),
                *((subset, superset, np.copy) for subset, superset in self.subsets.items()),
                *((rule.queries, rule.keys, visible[rule].keys_of) for rule in self.attentions),
            ],
            fewest=self.ownership.group.size if self.ownership else 1,
        )
        selected: dict[sympy.Symbol, Selection | Segments] = {each: select(live[each], self.device) for each in live}
        lengths = {symbol: _by_row(flags, rows) for symbol, flags in live.items()}
        for rule, visibility in visible.items():
            selected[rule.pairs] = segments = find_segments(
                visibility, live[rule.queries], live[rule.keys], self.device
            )
            pairs = np.zeros(len(live[rule.queries]), np.int64)
            pairs[live[rule.queries]] = segments.keys_per_query
            lengths[rule.pairs] = _by_row(pairs, rows)
        by_row: dict[str, Any] = {kind: np.zeros(rows) for kind in PerRow._fields}
        for symbol, own in lengths.items():
            by_row[self.kind(symbol)] += own
        outermost = [symbol for symbol in live if self.kind(symbol) == "tokens"] or list(live)[:1]
        by_row["positions"] += sum(len(live[symbol]) for symbol in outermost) / rows
        packing = Packing(selected, lengths, PerRow(**by_row))
        return self._with_own_part(packing, live, {rule.pairs: own for rule, own in visible.items()}, estimate)

    def _with_own_part(
        self,
        whole: Packing,
        live: Mapping[sympy.Symbol, Flags],
        visible: Mapping[sympy.Symbol, Visibility],
        estimate: bool,
    ) -> Packing:
        """An `estimate` takes an equal part of each row, which needs all of the row's keys."""
        if (ownership := self.ownership) is None:
            return whole
        ranks, origins, totals = ownership.group.size, self._origins.items(), whole.symbols
        routes: Mapping[tuple[sympy.Symbol, sympy.Symbol], Route] = {}
        if estimate:
            selected = {own: whole.selected[origin] for own, origin in origins}
            counts = {own: totals[origin] / (ranks if own == ownership.own[origin] else 1) for own, origin in origins}
        elif (positions := min(map(len, live.values()))) < ranks:
            raise InputError(f"A microbatch has {positions} positions, which cp={ranks} cannot share. Pad it.")
        else:
            selected, counts, routes = ownership.find(live, visible, self.device)  # type: ignore[assignment]
        lengths = {own: whole.lengths[origin] * counts[own] / max(totals[origin], 1) for own, origin in origins}
        return Packing({**whole.selected, **selected}, {**whole.lengths, **lengths}, whole.by_row, routes)

    def _read(self, rule: ReadRule, value_of: ValueOf, needed: Flags | None) -> Flags:
        values = [value_of(source) for source in rule.sources]
        if not all(has_values(value) for value in values if torch.is_tensor(value)):
            return np.array(True)
        flags = None if needed is None else torch.from_numpy(needed).to(self.device)
        return rule.read(flags, *values).flatten().cpu().numpy()


def _grow(
    live: Mapping[sympy.Symbol, Flags], rules: Sequence[tuple[Any, sympy.Symbol, Callable[..., Flags]]], fewest: int
) -> None:
    """Applies the rules until they add nothing. Each takes the flags of one set, or of none, and gives another's."""
    applied_to: dict[int, Any] = {}  # how many tokens each rule's source had
    while True:
        counts = [0 if source is None else np.count_nonzero(live[source]) for source, _, _ in rules]
        if due := [at for at, count in enumerate(counts) if applied_to.get(at) != count]:
            source, target, rule = rules[due[0]]
            applied_to[due[0]] = counts[due[0]]
            live[target][:] |= rule(None if source is None else live[source])
        elif short := [flags for flags in live.values() if np.count_nonzero(flags) < min(fewest, len(flags))]:
            short[0][short[0].argmin()] = True  # not every op takes an empty tensor, and every weight needs a gradient
        else:
            return


def _by_row(counts: np.ndarray, rows: int) -> np.ndarray:
    """Only the balance of work relies on the tokens being in the order of the batch's rows."""
    return counts.reshape(rows, -1).sum(1) if len(counts) % rows == 0 else np.full(rows, counts.sum() / rows)
