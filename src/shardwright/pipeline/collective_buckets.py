"""Puts the collectives on parameters into a schedule: gradient reductions block by block, and ZeRO-1's all-gathers."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from shardwright.core.mesh import Mesh
from shardwright.core.placement import PARTIAL, REPLICATE, Placement, Shard, collective_between
from shardwright.core.schedule import Action, Collective, Compute

SMALL_BYTES = 2**20  # smaller tensors are copied into shared messages
MESSAGE_BYTES = 2**22  # and one of those is about so large
FEWEST_SLICES = 4  # for each rank, if they do not divide evenly
DETERMINISTIC_PLATFORMS = ("cpu",)  # whose kernels give the same bits for the same inputs

_Names = dict[tuple[Any, str, tuple[int, ...], str | int], list[str]]  # by kind, axis, devices and block or message


class ParameterLayout(NamedTuple):
    """What decides the collectives of one parameter."""

    block: str | None  # the path of its numbered layer, or else of its module. None if it is small
    size_bytes: int
    dp: Placement  # of the values that the optimizer updates, within the tensor-parallel rank's own
    is_copied: bool  # to be padded or permuted for a message
    staging_copies: float  # that a reduction of its gradient makes
    needs_tp_broadcast: bool
    mesh: Mesh  # with `dp_shard` and `dp_replicate`. Experts have their own

    @staticmethod
    def of(
        name: str, shape: Sequence[int], size_bytes: int, tp: Shard | None, sharded: bool, mesh: Mesh, platform: str
    ) -> "ParameterLayout":
        """The shape and the size are those on the first rank of a tensor-parallel group. `mesh` has `dp_shard`."""
        # DTensor can shard one dimension twice only if the first shards are plain and even.
        dims = [dim for dim, size in enumerate(shape) if not tp or tp.dim != dim or tp.segments == (size * mesh.tp,)]
        dp: Placement = REPLICATE
        is_copied, copies = False, 0.0
        if sharded and dims and size_bytes and (shards := mesh["dp_shard"]) > 1:
            # A few large slices, such as experts, would leave some ranks with much more than their share.
            is_lumpy = size_bytes >= SMALL_BYTES and shape[dims[0]] < FEWEST_SLICES * shards
            dim = next((dim for dim in dims if is_lumpy and shape[dim] % shards == 0), dims[0])
            dp = Shard(dim, (shape[dim],))
            is_copied = dp.dim > 0 or shape[dp.dim] % shards > 0
            copies = int(is_copied) + (1 - 1 / shards if platform == "cpu" else 0)  # gloo receives all the terms first
        # Each rank of a tensor-parallel group computes the gradient of a replicated weight. Where kernels may round
        # differently from run to run the copies would drift, so all take the first rank's.
        drifts = mesh.tp > 1 and tp is None and platform not in DETERMINISTIC_PLATFORMS
        layer = re.match(r"(?:.*?\.)??\d+(?=\.)", name)
        block = layer[0] if layer else name.rpartition(".")[0] or name
        own_block = None if size_bytes < SMALL_BYTES else block
        return ParameterLayout(own_block, size_bytes, dp, is_copied, copies, drifts, mesh)


class Buckets:
    """The collectives of one step on all devices, other than those of FSDP's blocks.

    Along `dp` a gradient is partial, and must get its parameter's placement. It is first reduce-scattered among the
    replicas that share one copy of the state, if any do. Then all the ranks that hold the same values sum it: DDP's
    replicas, and the devices of a tie. The passes need parameters replicated, which for a shard takes an all-gather.
    """

    def __init__(
        self,
        layouts: Mapping[str, ParameterLayout],
        trained: Collection[str],
        stage_parameters: Sequence[Sequence[str]],
        placement: Sequence[int],
        overlap: bool,
        by_block: Collection[str] = (),
    ) -> None:
        """With `overlap`, a block's reduction starts in its stage's last pass if it needs no copy of the gradients.

        FSDP gathers and reduces the parameters `by_block`, which leaves only their ties and tp broadcasts.
        """
        stages: dict[str, list[int]] = defaultdict(list)
        for stage, names in enumerate(stage_parameters):
            for name in names:
                stages[name].append(stage)
        gathers: _Names = defaultdict(list)
        reductions: dict[int | None, _Names] = defaultdict(lambda: defaultdict(list))  # by the stage that they overlap
        broadcasts: _Names = defaultdict(list)
        small_bytes = 0
        for name, own in reversed(stages.items()):  # as the backward pass finishes them
            layout, devices = layouts[name], tuple(sorted({placement[stage] for stage in own}))
            shards, copies = layout.mesh["dp_shard"], layout.mesh["dp_replicate"]
            small_bytes += 0 if layout.block else layout.size_bytes
            block = layout.block or small_bytes // MESSAGE_BYTES
            overlaps = overlap and len(own) == 1 and layout.block is not None and not layout.staging_copies
            within, is_whole = own[0] if overlaps else None, name not in by_block
            for device in devices:
                if is_whole and (kind := collective_between(layout.dp, REPLICATE)):
                    gathers[kind, "dp_shard", (device,), block].append(name)
                if is_whole and name in trained and shards > 1:
                    reductions[within][collective_between(PARTIAL, layout.dp), "dp_shard", (device,), block].append(
                        name
                    )
                if layout.needs_tp_broadcast and name in trained:
                    broadcasts["broadcast", "tp", (device,), block].append(name)
            if name in trained and (len(devices) > 1 or (is_whole and copies > 1)):
                reductions[within if shards == 1 else None]["all-reduce", "dp_replicate", devices, block].append(name)
        late = _collectives(reductions.pop(None, {}))
        late.sort(key=lambda each: (each.axis != "dp_shard", len(each.devices)))
        self.before, self.after = _collectives(gathers)[::-1], late + _collectives(broadcasts)
        self.within = {stage: _collectives(names, overlaps=True) for stage, names in reductions.items()}

    def around(self, actions: Sequence[Action]) -> list[Action]:
        """The passes and transfers of a step, with its collectives."""
        merged, pending = list(actions), dict(self.within)
        for position in reversed(range(len(actions))):
            if not pending:
                break
            if isinstance(action := actions[position], Compute):
                merged[position + 1 : position + 1] = pending.pop(action.stage, ())
        return [*self.before, *merged, *self.after]


def by_mesh(bucket: Collective, layouts: Mapping[str, ParameterLayout]) -> dict[Mesh, Collective]:
    """The parts of a bucket that travel among different ranks."""
    names: dict[Mesh, list[str]] = defaultdict(list)
    for name in bucket.parameters:
        names[layouts[name].mesh].append(name)
    return {mesh: bucket._replace(parameters=tuple(own)) for mesh, own in names.items()}


def _collectives(buckets: _Names, overlaps: bool = False) -> list[Collective]:
    return [
        Collective(kind, axis, devices, tuple(names), overlaps) for (kind, axis, devices, _), names in buckets.items()
    ]
