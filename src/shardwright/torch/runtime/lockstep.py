"""Replicas that hold each other's experts must all run each pass. One that has no microbatch for it runs a filler."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shardwright.core.errors import RankError
from shardwright.core.mesh import Mesh
from shardwright.torch.internals import tree_map
from shardwright.torch.runtime.microbatches import Microbatch, on_host
from shardwright.torch.runtime.rank_coordination import Ranks
from shardwright.torch.runtime.step_metadata import StepMetadata


def require_same_exchanges(every: Sequence[StepMetadata], mesh: Mesh) -> None:
    for replicas in mesh.groups("dp"):
        if len(frozenset().union(*(every[rank].exchanges for rank in replicas))) > 1:
            raise RankError(
                "The replicas hold each other's experts, and their batches take different paths through them. Give "
                "them batches of the same form, or plan with ep=1."
            )


def with_fillers(
    own: list[Microbatch],
    shares: Sequence[StepMetadata],
    ranks: Ranks,
    borrow: Callable[[Mapping[str, Any]], Microbatch],
) -> list[Microbatch]:
    """As many microbatches as any replica has. A filler repeats a microbatch that has labels, with a weight of zero.

    One without labels has a loss of 0/0, so a filler takes its place too. `borrow` takes another replica's batch.
    """
    usable = min((each for each in own if each.weight), key=lambda each: each.batch.rows, default=None)
    if any(not share.rows or share.unlabelled for share in shares):
        offer = usable.batch.keywords() if usable and ranks.rank == ranks.replica_ranks[0] else None
        with ranks.connected():
            offers = ranks.share(tree_map(on_host, offer))
        with ranks.all_or_none():
            usable = usable or borrow(next(filter(None, offers)))
    assert usable is not None
    filler, count = replace(usable, weight=0.0, is_filler=True), max(share.microbatches for share in shares)
    return [each if each.weight else filler for each in own] + [filler] * (count - len(own))
