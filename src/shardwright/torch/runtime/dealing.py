"""The planner may choose replicas for a script that knows nothing of them, and gives every rank the whole batch."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from shardwright.torch.runtime.microbatches import Microbatcher
from shardwright.torch.runtime.ranks import Ranks
from shardwright.torch.state import Batch, has_examples, mixed_precision


class Dealer:
    """Deals such a batch's rows out. Taken for shares, they would cost each replica all the work, and count twice."""

    def __init__(self, microbatcher: Microbatcher, ranks: Ranks, device: torch.device) -> None:
        self.microbatcher, self.ranks, self.device = microbatcher, ranks, device
        self.rank_known = False  # the script has asked for its replica's number
        self._needed = ranks.replicas > 1  # the same on every rank
        self._begun = self._warned = False

    def share_of(self, keywords: Mapping[str, Any]) -> Mapping[str, Any]:
        if not self._needed:
            return keywords
        with self.ranks.all_or_none():
            batch = Batch.of(keywords) if has_examples(keywords) else None
            digest = batch.digest() if batch else -1
        with self.ranks.connected():
            notes = self.ranks.gather([self.rank_known, digest])
        known, equal = bool(notes[:, 0].any()), bool((notes[:, 1] == digest).all())
        # A script that knew its replica before its first batch passes shares, even if they happen to be equal.
        self._needed, self._begun = self._begun or not known, True
        if not (known or equal or self._warned):
            self._warned = True
            warnings.warn(
                f"The ranks passed different batches, which are taken as the shares of {self.ranks.replicas} replicas. "
                "Choose shares by split.dp_rank or, to pass whole batches on every rank, seed the data loader alike.",
                stacklevel=3,
            )
        if not (self._needed and equal and batch):
            return keywords
        plan = self.microbatcher.plan
        with self.ranks.all_or_none(), mixed_precision(plan.workload.precision, self.device):
            program = self.microbatcher.cut(batch.to(self.device)).whole.pipeline.program
        together = plan.microbatch if program.mixing else 1  # examples that meet stay on one replica
        shares = batch.split(-(-batch.rows // (together * plan.dp)) * together, program.signature.batched)
        return shares[self.ranks.replica].keywords() if self.ranks.replica < len(shares) else {}
