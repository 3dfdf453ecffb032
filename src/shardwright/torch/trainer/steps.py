"""Runs a `Trainer`'s batches on a split. Each process has its own, as under DDP, and a replica takes its members'."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch

from shardwright.torch.internals import tree_map
from shardwright.torch.parallel_model import Split
from shardwright.torch.program import LossFunction
from shardwright.torch.runtime.batch_agreement import Request
from shardwright.torch.runtime.loss_terms import Terms, joined_by_term
from shardwright.torch.runtime.microbatches import Term, on_host

Keywords = Mapping[str, Any]
Outputs = dict[str, torch.Tensor]


class Steps:
    def __init__(self, split: Split) -> None:
        self.split, self.ranks = split, split._ranks
        self._members = self.ranks.replica_ranks
        self._microbatcher = cache(split._microbatcher)

    def run(
        self, loss: LossFunction, batches: Sequence[Keywords], weight: float | None = None
    ) -> tuple[torch.Tensor, list[Outputs]]:
        """Returns the sum of all the processes' losses, and the outputs for each of this one's batches.

        With a `weight`, that sum is multiplied by it, and its gradients are added to the parameters'.
        """
        call, terms = "training_step" if weight else "prediction_step", Terms(self._of_members(batches), weight or 1.0)
        request = Request(call, lambda: terms, self._microbatcher(loss), None, bool(weight), joined_by_term)
        total, outputs = self.split._stepper.run(request)
        own = (outputs.get(Term(self.split.rank, number), {}) for number in range(len(batches)))
        return total, [{name: tensor.to(self.split.device) for name, tensor in each.items()} for each in own]

    def _of_members(self, own: Sequence[Keywords]) -> dict[Term, Keywords]:
        every = {self.split.rank: own}
        if len(self._members) > 1:
            with self.ranks.connected():
                every = dict(enumerate(self.ranks.share(tree_map(on_host, own))))
        return {Term(rank, number): batch for rank in self._members for number, batch in enumerate(every[rank])}
