"""The options that the user has pinned. The rest are searched."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from shardwright.core.errors import InputError
from shardwright.core.graph import CpAttention
from shardwright.core.placement import Shard
from shardwright.core.plan import Piece, Stage, require_every_device
from shardwright.core.schedule import ScheduleName
from shardwright.core.sharding_rules import Rules
from shardwright.core.state_sharding import State
from shardwright.core.workload import require_choice, require_counts
from shardwright.pipeline.performance_model import Recompute
from shardwright.pipeline.recompute_segments import Checkpointing
from shardwright.pipeline.schedules import SCHEDULES, Schedule

SplitName = Literal["mixed", "contiguous", "blocks", "even", "parameters"]


@dataclass(frozen=True)
class Pins:
    pp: int | None = None
    tp: int | None = None
    dp: int | None = None
    microbatch: int | None = None
    schedule: ScheduleName | None = None
    stages_per_device: int | None = None
    recompute: Recompute | None = None
    split: SplitName | None = None
    stages: tuple[Piece, ...] | None = None
    state: State | None = None
    rules: Rules | Mapping[str, Shard] | None = None  # for tp: the user's, or a plan's splits
    shard_degree: int | None = None
    cp: int | None = None
    ep: int | None = None
    cp_attention: CpAttention | None = None  # a plan's

    @property
    def checkpointing(self) -> Recompute | tuple[Checkpointing, ...] | None:
        """The stages of a whole plan say for themselves what they recompute."""
        planned = [Checkpointing.of(piece) for piece in self.stages or () if isinstance(piece, Stage)]
        return tuple(planned) or self.recompute

    @property
    def shards_state(self) -> bool:
        return self.state in ("sharded", "fully-sharded") or (self.shard_degree or 1) > 1

    @property
    def loops(self) -> int:
        """The stages of each device, unless the split is mixed."""
        return self.stages_per_device or (2 if self.schedule == "interleaved" else 1)

    @property
    def schedule_type(self) -> type[Schedule]:
        """That of the pinned schedule, or else one that stands for all that are searched."""
        return SCHEDULES[self.schedule] if self.schedule else Schedule

    def __post_init__(self) -> None:
        """Refuses what is wrong whatever the model and the cluster."""
        require_counts(
            pp=self.pp, tp=self.tp, dp=self.dp, microbatch=self.microbatch, stages_per_device=self.stages_per_device
        )
        require_counts(shard_degree=self.shard_degree, cp=self.cp, ep=self.ep)
        require_choice("schedule", self.schedule, ScheduleName)
        require_choice("recompute", self.recompute, Recompute)
        require_choice("split", self.split, SplitName)
        require_choice("state", self.state, State)
        if self.state and self.shard_degree and (self.state == "replicated") != (self.shard_degree == 1):
            raise InputError(
                f"state={self.state} does not go with shard_degree={self.shard_degree}. Replicated state has a degree "
                "of 1, and sharded state one of 2 or more."
            )
        devices = 1 + max((piece.device for piece in self.stages or ()), default=0)
        one_each = self.stages_per_device == 1 or self.split == "blocks" or len(self.stages or ()) == devices
        if self.schedule == "interleaved" and one_each:
            raise InputError("An interleaved schedule needs several stages a device. With one, use 1f1b.")
        if self.split == "blocks" and (self.stages_per_device or 1) > 1:
            raise InputError("A split by blocks gives each device one run of blocks, so leave stages_per_device out.")
        if self.stages is not None:
            if self.split or self.stages_per_device:
                raise InputError("stages gives the whole split, so it goes with neither split nor stages_per_device.")
            require_every_device(self.stages, self.pp or devices)
