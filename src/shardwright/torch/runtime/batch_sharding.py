"""Shards a batch over the data-parallel replicas, for a script that gives every rank the whole batch."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from shardwright.core.errors import InputError
from shardwright.report.text import counted
from shardwright.torch.batch import Batch, has_examples
from shardwright.torch.runtime.microbatches import Microbatcher
from shardwright.torch.runtime.rank_coordination import Ranks
from shardwright.torch.runtime.step_metadata import SAMPLED_VALUES


class BatchSummary(NamedTuple):
    """What one rank was given."""

    rank_known: bool
    rows: int = 0
    digest: int | None = None


class BatchSharder:
    """Taken for the replicas' shares, whole batches would cost each replica all the work, and count twice.

    Equal batches could also be shares that happen to be equal. A plain mean is the same either way. Otherwise they
    are a whole batch only if they have the planned size, or follow such a one in a script that has passed no shares.
    """

    def __init__(self, microbatcher: Microbatcher, ranks: Ranks, device: torch.device) -> None:
        self.microbatcher, self.ranks, self.device = microbatcher, ranks, device
        self.rank_known = False  # the script has asked for its replica's number. That only silences a warning.
        self.enabled = ranks.mesh.dp > 1  # this and the rest are alike on every rank
        self._equal = self._whole = self._warned = False  # the first two describe the latest batch
        self._share_rows: set[int] = set()

    @property
    def state(self) -> tuple[bool, bool]:
        """What `share_of` assumes."""
        return self._equal, self._whole

    def summarise(self, keywords: Mapping[str, Any]) -> BatchSummary | None:
        """A sample of the values is enough to see that shares differ."""
        if not self.enabled:
            return None
        if not has_examples(keywords):
            return BatchSummary(self.rank_known)
        batch = Batch.of(keywords)
        return BatchSummary(self.rank_known, batch.rows, batch.digest(None if self._equal else SAMPLED_VALUES))

    def decide(self, summaries: Sequence[BatchSummary], keywords: Mapping[str, Any]) -> None:
        """From every rank's summary."""
        if not self.enabled:
            return
        sampled, self._equal = not self._equal, len({summary.digest for summary in summaries}) == 1
        if self._equal and sampled:
            with self.ranks.all_or_none() as meeting:
                meeting.note = self.summarise(keywords)
            self._equal = len({summary.digest for summary in meeting.notes}) == 1
        if self._equal:
            rows = summaries[0].rows
            planned = rows == self.microbatcher.plan.workload.batch and rows not in self._share_rows
            self._whole = planned or (self._whole and not self._share_rows)
            return
        self._whole = False
        self._share_rows.update(summary.rows for summary in summaries)
        if not (self._warned or any(summary.rank_known for summary in summaries)):
            self._warned = True
            warnings.warn(
                f"The ranks passed different batches, which are taken as the shares of {self.ranks.mesh.dp} replicas. "
                "Choose shares by split.dp_rank or, to pass whole batches on every rank, seed the data loader alike.",
                stacklevel=6,
            )

    def share_of(self, keywords: Mapping[str, Any]) -> Mapping[str, Any]:
        if not (self.enabled and self._equal and has_examples(keywords)):
            return keywords
        batch, plan = Batch.of(keywords), self.microbatcher.plan
        program = self.microbatcher.as_whole(batch.to(self.device)).pipeline.program
        if not self._whole and (program.signature.branches_on_rows or not program.averaged):
            cause = "The model or its loss branches on their number" if program.averaged else "The loss is not a mean"
            raise InputError(
                f"Every rank passed the same {counted(batch.rows, 'example')}, which could be the whole batch or each "
                f"of the {plan.dp} replicas' share of it. {cause}, so that matters. Give each replica "
                f"its own rows by split.dp_rank, pass whole batches of the planned {plan.workload.batch}, or plan "
                "with dp=1."
            )
        if not self._whole and batch.rows * plan.dp == plan.workload.batch:
            return keywords
        together = plan.microbatch if program.mixing else 1  # examples that meet stay on one replica
        together = batch.rows if self.microbatcher.keeps_whole(program) else together
        shares = batch.split(-(-batch.rows // (together * plan.dp)) * together, program.signature.batched)
        return shares[self.ranks.dp_rank].keywords() if self.ranks.dp_rank < len(shares) else {}
