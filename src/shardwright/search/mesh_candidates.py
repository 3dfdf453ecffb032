"""The meshes that a cluster can be laid out as: so many devices along `pp`, `dp`, `cp` and `tp`."""

from math import isqrt

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.mesh import Mesh
from shardwright.core.workload import Workload
from shardwright.search.pinned_options import Pins


def candidate_meshes(cluster: Cluster, workload: Workload, pins: Pins) -> list[Mesh]:
    """Those that the pins allow. A tensor-parallel group stays within a node unless it is pinned."""
    size, pp = cluster.size, pins.pp or (1 + max(piece.device for piece in pins.stages) if pins.stages else None)
    found = [
        Mesh(pp=size // width, dp=width // (cp * tp), cp=cp, tp=tp)
        for width in divisors(size)
        if not any(kind.count % width for kind in cluster.devices) and pp in (None, size // width)
        for tp in divisors(width)
        for cp in divisors(width // tp)
        if pins.tp in (None, tp) and pins.cp in (None, cp) and pins.dp in (None, width // (cp * tp))
    ]
    if not found:
        degrees = {"pp": pp, "tp": pins.tp, "dp": pins.dp, "cp": pins.cp}
        given = ", ".join(f"{name}={degree}" for name, degree in degrees.items() if degree)
        raise InputError(
            f"{given} cannot lay out {cluster}: pp x tp x dp x cp must be {size}, and tp x dp x cp must divide each "
            "kind's count."
        )
    pins.schedule_type.versioning.require_options(workload.optimizer, pins.recompute)
    refusals = {mesh: _refusals(mesh, workload, pins) for mesh in found}
    by_cp = [[mesh for mesh in found if mesh.cp == cp] for cp in sorted({mesh.cp for mesh in found})]
    if all(any(refusals[mesh]) for mesh in by_cp[0]):  # the message is that of the mesh which meets the most
        closest = min(map(refusals.__getitem__, by_cp[0]), key=lambda own: list(map(bool, own)))
        raise InputError(next(filter(None, closest)))
    allowed = ([mesh for mesh in own if not any(refusals[mesh])] for own in by_cp)
    return [mesh for own in allowed for mesh in _preferred(own, cluster, workload, pins)]


def _preferred(found: list[Mesh], cluster: Cluster, workload: Workload, pins: Pins) -> list[Mesh]:
    for_pipelines = pins.split or pins.schedule or pins.stages_per_device  # whoever pins these wants one
    preferences = (
        lambda mesh: mesh.tp == 1 or pins.split != "blocks",  # other tools take whole layers
        lambda mesh: mesh.pp > 1 or not for_pipelines,
        lambda mesh: mesh.dp < 2 * workload.batch,  # or most replicas would have nothing
        lambda mesh: cluster.link_among(mesh.tp) == cluster.within_node,
    )
    for preference in preferences:
        found = list(filter(preference, found)) or found
    return found


def _refusals(mesh: Mesh, workload: Workload, pins: Pins) -> list[str | None]:
    """For each requirement, why the mesh does not meet it."""
    elementwise, sharded, rows = workload.optimizer != "adafactor", pins.shards_state, workload.rows(mesh.dp)
    ep = pins.ep or 1
    faults = {
        "tp needs an optimizer that works value by value: not Adafactor.": mesh.tp > 1 and not elementwise,
        "rules say how to split layers, so they need tp above 1.": mesh.tp == 1 and pins.rules is not None,
        "Sharded state needs an optimizer that works value by value: not Adafactor.": sharded and not elementwise,
        "Sharded state needs dp above 1.": sharded and mesh.replicas == 1,
        f"shard_degree={pins.shard_degree} must divide dp x cp, and divides none that the other options allow.": (
            mesh.replicas % (pins.shard_degree or 1) > 0
        ),
        "ep needs an optimizer that works value by value: not Adafactor.": ep > 1 and not elementwise,
        f"ep={ep} must divide dp x cp x tp, and divides none that the other options allow.": mesh.stride("pp") % ep > 0,
        f"microbatch={pins.microbatch} is larger than the {rows} examples of a replica's batch.": (
            (pins.microbatch or 1) > rows
        ),
    }
    return [
        pins.schedule_type.refusal(mesh, sharded or ep > 1),
        *(text if fault else None for text, fault in faults.items()),
    ]


def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})
