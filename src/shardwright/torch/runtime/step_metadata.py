"""Step metadata: what the ranks tell each other before a step. It makes the replicas' shares count as one batch."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch

from shardwright.core.errors import RankError
from shardwright.core.mesh import Mesh

SAMPLED_VALUES = 4096  # of each tensor of a batch: cheap, and enough to tell most batches apart
_JOIN = {"sum": torch.sum, "max": torch.amax, "min": torch.amin}


class StepMetadata(NamedTuple):
    """One rank's account of its replica's share of the batch."""

    sample: int  # a digest of the batch
    program: int = 0  # and one of what runs
    rows: int = 0
    trained: int = 0  # a bit for each slot
    seed: int | None = None  # if the program draws random numbers
    updated: tuple[tuple[int, int], ...] = ()  # each device that changes buffers, and a bit for each slot
    loss_dtype: torch.dtype = torch.float32
    pools: tuple[tuple[str, Any], ...] = ()  # each reduction over the rows that the loss needs first: how, and what
    labels: float = 0.0  # that the loss of a model which mixes examples averages over
    microbatches: int = 0
    unlabelled: tuple[int, ...] = ()  # the microbatches that have no backward pass
    needs_all_rows: bool = False  # it was cut for an assumed number of rows on all the replicas
    row_times_s: tuple[float, ...] = ()  # predicted, if its rows may go to another replica
    settings: int | None = None  # a digest of all that the other replica must have alike
    mixes: bool = False  # its program mixes examples
    has_outputs: bool = False
    has_opaque_calls: bool = False
    opaque_only: int = 0  # of the trained parameters, those that only opaque calls use, and so perhaps nothing
    weight_use: tuple[int, ...] = ()  # under FSDP: each field of a `WeightUse`, as a bit for each slot
    edges: tuple[tuple[int, int, bool], ...] = ()  # under FSDP, where all replicas take one schedule
    exchanges: frozenset[int] = frozenset()  # for each program, a digest of its all-to-alls with other replicas
    keeps_state: bool = False  # an opaque call does
    communicates: bool = False  # an opaque call has a collective of its own


def as_bits(chosen: Collection[str], names: Iterable[str]) -> int:
    """A set of names in a form that fits a note."""
    return sum(1 << position for position, name in enumerate(names) if name in chosen)


def from_bits(bits: int, names: Iterable[str]) -> list[str]:
    return [name for position, name in enumerate(names) if bits >> position & 1]


def take_same_actions(shares: Sequence[StepMetadata]) -> bool:
    """Whether all replicas take the same actions. Only then may they sum gradients between their other calls.

    Otherwise one could have a sum before a transfer and another after it, and NCCL would leave each waiting.
    """
    return len({(share.program, share.microbatches, share.unlabelled) for share in shares}) == 1


def require_agreement(shares: Sequence[StepMetadata], mesh: Mesh) -> None:
    for rank, share in enumerate(shares):
        first = mesh.moved(rank, pp=0, cp=0, tp=0)
        if share.sample != shares[first].sample:
            raise RankError(
                f"Of ranks {first} and {rank}, one got a different batch. Every rank of a pipeline needs the same "
                "one: seed the data loader alike, and shard data by split.dp_rank, not by the process's rank."
            )
        if share.program != shares[first].program:
            raise RankError(
                f"Of ranks {first} and {rank}, one has a model that computes something else. Give it the same code, "
                "mode and settings on every rank."
            )
    forms = {tuple((how, torch.tensor(value).shape) for how, value in share.pools) for share in shares if share.rows}
    if len(forms) > 1:
        raise RankError("The replicas' losses count different things. Give them batches of the same form and lengths.")


def pooled(shares: Sequence[StepMetadata]) -> list[torch.Tensor]:
    """Each reduction over all the replicas' rows, in double precision."""
    present = [share for share in shares if share.rows]
    rows = torch.tensor([share.rows for share in present], dtype=torch.float64, device="cpu")
    results = []
    for parts in zip(*(share.pools for share in present), strict=True):
        how, values = parts[0][0], torch.tensor([value for _, value in parts], dtype=torch.float64, device="cpu")
        results.append(torch.tensordot(rows / rows.sum(), values, 1) if how == "mean" else _JOIN[how](values, 0))  # type: ignore[operator]
    return results
