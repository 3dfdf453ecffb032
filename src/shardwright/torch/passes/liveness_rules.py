"""Names each set of tokens or pairs that the analysis has found, and makes the rules that find it in a batch."""

from typing import Any

import sympy
import torch
from torch import fx

from shardwright.torch.analysis.dead_positions import Attention, DeadPositions, Demand, Read, Sequence
from shardwright.torch.kernels.liveness import AttentionRule, Liveness, ReadRule
from shardwright.torch.kernels.masks import Mask
from shardwright.torch.nodes import ndim, spec
from shardwright.torch.passes.mask_extraction import extract_mask
from shardwright.torch.passes.rewriting import Subgraph


class Symbols:
    def __init__(self, found: DeadPositions, device: torch.device) -> None:
        self._token_sets: dict[tuple[Sequence, bool], sympy.Symbol] = {}
        self._pair_sets: dict[tuple[Sequence, Sequence, Any], sympy.Symbol] = {}
        self._padded: dict[sympy.Symbol, sympy.Expr] = {}
        reads = [self._read_rule(read) for read in found.reads]
        attentions = {self.pairs(own): own for step in found.packed.values() if (own := step.attention)}
        rules = [self._attention_rule(own) for own in attentions.values()]
        subsets = {
            symbol: self._token_sets[sequence, True]
            for (sequence, attended), symbol in self._token_sets.items()
            if not attended and (sequence, True) in self._token_sets
        }
        self.liveness = Liveness(self._padded, subsets, reads, rules, device)

    def of(self, demand: Demand) -> sympy.Symbol:
        among = demand.among
        return self.pairs(among) if isinstance(among, Attention) else self._tokens(among, demand.attended)

    def pairs(self, own: Attention) -> sympy.Symbol:
        """Layers that have the same sequences and mask share it."""
        return self._symbol(
            self._pair_sets, (own.queries.root, own.keys.root, own.mask), "pairs", sympy.Mul(*own.shape)
        )

    def _tokens(self, sequence: Sequence, attended: bool) -> sympy.Symbol:
        name = "tokens" if attended else "labels"
        return self._symbol(self._token_sets, (sequence.root, attended), name, sequence.root.size)

    def _symbol(self, named: dict[Any, sympy.Symbol], key: Any, name: str, padded: sympy.Expr) -> sympy.Symbol:
        if key not in named:
            named[key] = sympy.Symbol(f"{name}_{len(self._padded)}", integer=True, positive=True)
            self._padded[named[key]] = padded
        return named[key]

    def _read_rule(self, read: Read) -> ReadRule:
        function, given = Subgraph(leading=1), list[fx.Node]()
        fx.map_arg(read.arguments, given.append)
        function.copy_with_ancestors(given)
        shape = tuple(function.size(size) for size in read.shape)
        run = function.finish_with(read.flags, *function.leading, shape, *fx.map_arg(read.arguments, function.value))
        return ReadRule(self._tokens(read.sequence, False), read.needed and self.of(read.needed), function.sources, run)

    def _attention_rule(self, own: Attention) -> AttentionRule:
        rank = ndim(own.softmax) if own.softmax else 4
        mask: Any = own.mask if isinstance(own.mask, str | Mask) else extract_mask(own.mask, spec(own.scores), rank)
        queries, keys = (self._tokens(sequence, True) for sequence in (own.queries, own.keys))
        return AttentionRule(self.pairs(own), queries, keys, mask, own.shape)
