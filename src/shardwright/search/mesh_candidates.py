"""The ways to lay a cluster out: so many devices along the pipeline, in a team, and as replicas."""

from math import isqrt
from typing import NamedTuple

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.schedule import is_asynchronous
from shardwright.core.workload import Workload
from shardwright.search.pinned_options import Pins


class Grid(NamedTuple):
    pp: int
    tp: int
    dp: int

    def share(self, batch: int) -> int:
        """The examples of one replica."""
        return -(-batch // self.dp)


def candidate_meshes(cluster: Cluster, workload: Workload, pins: Pins) -> list[Grid]:
    """Those that the pins allow. A team stays within a node unless it is pinned."""
    size, pp = cluster.size, pins.pp or (1 + max(piece.device for piece in pins.stages) if pins.stages else None)
    found = [
        Grid(size // width, tp, width // tp)
        for width in divisors(size)
        if not any(kind.count % width for kind in cluster.devices) and pp in (None, size // width)
        for tp in divisors(width)
        if pins.tp in (None, tp) and pins.dp in (None, width // tp)
    ]
    if not found:
        given = ", ".join(f"{name}={n}" for name, n in (("pp", pp), ("tp", pins.tp), ("dp", pins.dp)) if n)
        raise InputError(
            f"{given} cannot lay out {cluster}: pp x tp x dp must be {size}, and tp x dp must divide each kind's count."
        )
    elementwise = workload.optimizer != "adafactor"
    asynchronous = is_asynchronous(pins.schedule)
    needs = (
        (
            lambda grid: not asynchronous or (grid.pp > 1 and grid.tp == 1 and pins.state != "sharded"),
            "An asynchronous schedule needs pp above 1, and goes with neither tp nor sharded state.",
        ),
        (
            lambda _: pins.schedule != "async-predict" or (elementwise and pins.recompute != "none"),
            "async-predict needs AdamW or SGD, and recomputes every block. Use --schedule async.",
        ),
        (lambda grid: grid.tp == 1 or elementwise, "tp needs an optimizer that works value by value: not Adafactor."),
        (lambda grid: grid.tp > 1 or pins.rules is None, "rules say how to split layers, so they need tp above 1."),
        (
            lambda grid: pins.state != "sharded" or (grid.dp > 1 and elementwise),
            "Sharded state needs dp above 1, and an optimizer that works value by value: not Adafactor.",
        ),
        (
            lambda grid: (pins.microbatch or 1) <= grid.share(workload.batch),
            f"microbatch={pins.microbatch} is larger than the {found[0].share(workload.batch)} examples of a "
            "replica's batch.",
        ),
    )
    for meets, message in needs:
        if not (found := list(filter(meets, found))):
            raise InputError(message)
    for_pipelines = pins.split or pins.schedule or pins.stages_per_device  # whoever pins these wants one
    wishes = (
        lambda grid: grid.tp == 1 or pins.split != "blocks",  # other tools take whole layers
        lambda grid: grid.pp > 1 or not for_pipelines,
        lambda grid: grid.dp < 2 * workload.batch,  # or most replicas would have nothing
        lambda grid: cluster.link_among(grid.tp) == cluster.within_node,
    )
    for wish in wishes:
        found = list(filter(wish, found)) or found
    return found


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
