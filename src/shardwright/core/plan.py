"""The plan, and its file."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from math import lcm
from typing import Any, ClassVar, Literal, Self

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.files import PathLike, format_json, read_json, validate, write_text
from shardwright.core.graph import CpAttention
from shardwright.core.mesh import LayerAxes, Mesh
from shardwright.core.names import size_text, starred
from shardwright.core.placement import Shard
from shardwright.core.schedule import Pace, ScheduleName, is_asynchronous
from shardwright.core.state_sharding import REPLICATED, ShardedBlock, State, StateSharding
from shardwright.core.unpadding import Unpadding
from shardwright.core.workload import Workload, require_counts

FORMAT = 1
FROZEN_PREFIX = "frozen:"  # of the names in a frozen model that the loss calls: `frozen:teacher.lm_head.weight`


@dataclass(frozen=True)
class Piece:
    """Module calls that run together on one device: a stage, as a user writes it."""

    device: int
    modules: tuple[str, ...]


@dataclass(frozen=True)
class SelectiveRun:
    """Consecutive blocks of a stage, each of which runs the same ops again in its backward pass."""

    first: int  # counted from the start of the stage
    blocks: int
    ops: tuple[str, ...]  # by module and kind, such as `h.*.mlp:gelu`. A name that a capture lacks is ignored

    def __post_init__(self) -> None:
        require_counts(blocks=self.blocks)
        if self.first < 0:
            raise InputError(f"A stage's blocks are counted from 0, so first={self.first} is none of them.")


@dataclass(frozen=True)
class Stage(Piece):
    parameters: tuple[str, ...] = ()
    recompute: tuple[int, ...] = ()  # how many blocks each recomputed run has, from the start of the stage
    sources: tuple[int, ...] = ()  # whose values it would need if it recomputed no masks: stages, and -1 for the batch
    pace: Pace = field(default_factory=lambda: Pace(0.0, 0.0))
    staleness: int = 0  # the updates that come between the weights that a batch starts with and its own update
    blocks: tuple[ShardedBlock, ...] = ()  # under FSDP, in the order of their use. Other parameters stay gathered
    selective: tuple[SelectiveRun, ...] = ()  # what the blocks that are not recomputed whole run again

    def __post_init__(self) -> None:
        if not self.modules:
            raise InputError("The stage lists no module.")
        for blocks in self.recompute:
            require_counts(recompute=blocks)
        if self.pace.deferred and not all(block.keeps_weights and block.keeps_gradients for block in self.blocks):
            raise InputError("A stage can defer its weight gradients only if all its blocks are kept.")


@dataclass(frozen=True)
class Flow:
    """What one stage hands to a later one for each microbatch. It takes no time on one device."""

    source: int
    target: int
    forward_bytes: int
    backward_bytes: int
    forward_s: float
    backward_s: float | None  # None if no gradient returns


@dataclass(frozen=True)
class DeviceEstimate:
    busy_s: float
    ties_s: float
    update_s: float  # part of `busy_s`
    flops: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int  # everything else at the peak: activations in flight, the batch, temporaries
    peaks_in_update: bool = False  # whether those are the optimizer's temporaries, and not activations
    nccl_bytes: int = 0  # the budget for NCCL's buffers, which are not tensors

    @property
    def tensor_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes + self.activation_bytes

    @property
    def peak_bytes(self) -> int:
        return self.tensor_bytes + self.nccl_bytes

    @property
    def parts_bytes(self) -> dict[str, int]:
        parts = {
            "weights": self.weight_bytes,
            "gradients": self.gradient_bytes,
            "optimizer state": self.optimizer_bytes,
            "activations": self.activation_bytes,
        }
        return parts | {"NCCL buffers": self.nccl_bytes} if self.nccl_bytes else parts


@dataclass(frozen=True)
class Estimate:
    """Predictions for one optimizer step."""

    step_s: float
    peak_bytes: tuple[int, ...]
    fits: bool
    forward_bytes_between_devices: int  # per microbatch
    devices: tuple[DeviceEstimate, ...]
    tokens_per_s: float | None = None  # None if the batch has no text
    utilisation: float = 0.0  # MFU: the model's FLOPs, without any that are repeated, over the devices' peak
    step_range_s: tuple[float, float] | None = None  # four in five measured runs have been this close to their `step_s`


@dataclass(frozen=True)
class RecomputedLayers:
    """Counts of the model's numbered layers, which leave out an embedding or a head."""

    total: int
    whole: int
    partly: int


@dataclass(frozen=True)
class Alternative:
    """Another way to split, under the same simulator."""

    split: str
    stages: int
    microbatch: int
    schedule: ScheduleName
    step_s: float
    fits: bool


@dataclass(frozen=True)
class RunnerUp:
    """The best that was found for another layout of the cluster."""

    pp: int
    tp: int
    dp: int
    sharded: bool
    microbatch: int
    schedule: ScheduleName
    recomputes: bool
    step_s: float
    tokens_per_s: float | None
    utilisation: float
    peak_bytes: int  # of the fullest device
    fits: bool
    fully_sharded: bool = False
    shard_degree: int | None = None
    cp: int = 1
    ep: int = 1


@dataclass(frozen=True)
class ModelRecord:
    name: str  # a Hub id, a path, or a class name
    fingerprint: str
    loss: Literal["model", "custom", "stand-in"] = "model"
    mixing: str | None = None  # why the result depends on the microbatch size, if it does
    tied: dict[str, tuple[str, ...]] = field(default_factory=dict)  # the other names of each tied parameter
    buffers: tuple[str, ...] = ()
    config: dict[str, Any] | None = None
    dtype: str | None = None  # of most of its weights, as they are trained
    lora: int | None = None  # the rank of the adapters that `--lora` added
    opaque: tuple[str, ...] = ()  # the calls that run as the user's own Python, each with the reason
    frozen: dict[str, str] = field(default_factory=dict)  # the fingerprints of the frozen models that the loss calls


@dataclass(frozen=True, repr=False)
class Plan:
    """How to split one model over one cluster, and what that is predicted to cost."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}  # a misspelt key must not pass for an edit that took effect

    workload: Workload
    tp: int  # the size of a tensor-parallel group
    dp: int  # data-parallel replicas of the pipeline
    sharded: bool  # whether they shard the optimizer's state, as both ZeRO-1 and FSDP do
    microbatch: int
    microbatch_pinned: bool  # only the user may choose it for a model that mixes examples
    schedule: ScheduleName
    split: str
    costs: Literal["analytic", "profiled"]
    estimate: Estimate
    lower_bound_s: float  # no split has a faster step at this microbatch size
    baselines: tuple[Alternative, ...]  # as people split by hand
    alternatives: tuple[Alternative, ...]  # the best of what else was tried in this layout
    runners_up: tuple[RunnerUp, ...]
    copied: tuple[str, ...]  # small parameters that every device has, so that what comes from them is not sent
    splits: dict[str, Shard]  # of the parameters, over `tp`. In a name, `*` stands for any layer's number.
    stages: tuple[Stage, ...]  # in dependency order
    flows: tuple[Flow, ...]
    cluster: Cluster
    model: ModelRecord
    unpadding: Unpadding | None = None  # None if the example had nothing that could be skipped
    fully_sharded: bool = False  # whether the replicas shard the weights and gradients too (FSDP)
    shard_degree: int | None = None  # the replicas that share one copy of sharded state. None stands for all
    dp_pinned: bool = False  # with opaque calls: the user has chosen `dp`, and so may pass shares that mix examples
    cp: int = 1  # the ranks that share the tokens of each microbatch
    cp_attention: CpAttention | None = None
    ep: int = 1  # the ranks that share each mixture's experts
    experts: tuple[str, ...] = ()  # the parameters that `ep` cuts along their first dimension, with `*` as in `splits`
    expert_load: float | None = None  # memory allows for a rank that gets so many times its even share of the tokens
    plain_fsdp: RunnerUp | None = None  # what users run by hand, with its best microbatch and recomputation
    recomputed_layers: RecomputedLayers | None = None
    remedy: str | None = None  # if it does not fit, the smallest change that would
    seal: str | None = None  # kept only if it is broken: the file was edited, so its predictions are stale

    def __post_init__(self) -> None:
        require_counts(microbatch=self.microbatch, dp=self.dp, tp=self.tp, shard_degree=self.shard_degree)
        require_counts(cp=self.cp, ep=self.ep)
        require_every_device(self.stages, self.pipeline.size)
        replicas = self.dp * self.cp
        if self.sharded and replicas == 1:
            raise InputError("Only replicas can shard their state, and dp is 1.")
        if (self.fully_sharded or self.shard_degree) and not self.sharded:
            raise InputError("fully_sharded and shard_degree say how state is sharded, and sharded is false.")
        if self.shard_degree == 1 or replicas % (self.shard_degree or 1):
            raise InputError(f"shard_degree={self.shard_degree} must be above 1 and divide dp x cp = {replicas}.")
        if is_asynchronous(self.schedule) and (self.sharded or self.axes != LayerAxes()):
            raise InputError("An asynchronous schedule goes with neither tp, cp, ep nor sharded state.")
        if replicas * self.tp % self.ep:
            raise InputError(f"ep={self.ep} must divide dp x cp x tp = {replicas * self.tp}.")
        if bool(self.experts) != (self.ep > 1):
            raise InputError("A plan lists experts if, and only if, its ep is above 1. Plan again with --ep.")
        if bool(self.splits) != (self.tp > 1):
            raise InputError("A plan has splits if, and only if, its tp is above 1. Plan again with --tp.")

    @property
    def pp(self) -> int:
        """The number of devices along the pipeline."""
        return 1 + max(stage.device for stage in self.stages)

    @property
    def mesh(self) -> Mesh:
        return Mesh(pp=self.pp, dp=self.dp, cp=self.cp, tp=self.tp)

    @property
    def axes(self) -> LayerAxes:
        return LayerAxes(self.tp, self.cp, self.ep)

    @property
    def state(self) -> State:
        return "fully-sharded" if self.fully_sharded else "sharded" if self.sharded else "replicated"

    @property
    def state_sharding(self) -> StateSharding:
        return StateSharding(self.state, self.shard_degree or self.dp * self.cp) if self.sharded else REPLICATED

    @property
    def ranks_per_copy(self) -> int:
        """So many adjacent ranks hold all of a stage's weights between them."""
        return lcm(self.tp * (self.state_sharding.degree if self.fully_sharded else 1), self.ep)

    @property
    def shares_experts_across_replicas(self) -> bool:
        return self.cp * self.tp % self.ep > 0

    @property
    def keeps_gradients(self) -> bool:
        """Whether they are all reduced just once a step, as they are without FSDP."""
        return all(block.keeps_gradients for stage in self.stages for block in stage.blocks)

    @property
    def placement(self) -> list[int]:
        """The device of each stage."""
        return [stage.device for stage in self.stages]

    @property
    def microbatches(self) -> int:
        return self.workload.microbatches(self.microbatch, self.dp)

    @property
    def unpads(self) -> bool:
        """Whether a step skips the positions that cannot reach the loss, if the model has any."""
        return self.unpadding is None or self.unpadding.enabled

    @property
    def pipeline(self) -> Cluster:
        """One replica's devices."""
        return self.cluster.along_pipeline(self.dp * self.cp * self.tp)

    @property
    def fullest(self) -> int:
        """The device along the pipeline whose peak is the largest share of its memory."""
        peaks, pipeline = self.estimate.peak_bytes, self.pipeline
        return max(range(len(peaks)), key=lambda at: peaks[at] / pipeline.device(at).memory_bytes)

    def shards(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Shard]:
        """How each of these parameters is split over `tp`, if it is."""
        found = {name: its for name in shapes if (its := self.splits.get(name) or self.splits.get(starred(name)))}
        for name, shard in found.items():
            size = shapes[name][shard.dim] if shard.dim < len(shapes[name]) else 0
            even = not any(segment % self.tp for segment in shard.segments) or shard.segments == (size,)
            if not (even and size and size % sum(shard.segments) == 0 and all(shard.spans(size, self.tp - 1, self.tp))):
                raise InputError(f"The plan's split of {name} does not fit its shape {list(shapes[name])}. Plan again.")
        return found

    def expert_shards(self, shapes: Mapping[str, Sequence[int]]) -> dict[str, Shard]:
        """Likewise over `ep`."""
        listed = set(self.experts)
        found = {name: shape for name, shape in shapes.items() if name in listed or starred(name) in listed}
        for name, shape in found.items():
            if len(shape) != 3 or shape[0] % self.ep or self.shards({name: shape}):
                raise InputError(f"The plan's ep={self.ep} does not fit {name}, of shape {list(shape)}. Plan again.")
        return {name: Shard(0, (shape[0],)) for name, shape in found.items()}

    @property
    def edits(self) -> set[str]:
        """What was changed in the file by hand: the stages' `modules`, their `parameters`, or `anything`."""
        found = (self.seal + "--").split("-") if self.seal is not None else None
        digests = enumerate(self._digests().items() if found else ())
        return {part for at, (part, digest) in digests if found and found[at] != digest}

    def to_json(self) -> str:
        seal = "-".join(self._digests().values()) if self.seal is None else self.seal
        return format_json({"format": FORMAT, "pp": self.pp, **asdict(self), "seal": seal}) + "\n"

    def save(self, path: PathLike) -> None:
        """Writes the plan, replacing `path` atomically."""
        write_text(path, self.to_json())

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Reads a plan. No code from the file is run."""
        document = read_json(path)
        if not isinstance(document, dict) or "format" not in document:
            raise InputError(f"{path}: not a plan, since it has no 'format'. Make one with `shardwright plan -o`.")
        if (version := document.pop("format")) not in (FORMAT, str(FORMAT)):
            raise InputError(
                f"{path}: the plan has format {version!r:.40}, and this Shardwright reads format {FORMAT}. "
                "Upgrade Shardwright, or plan again."
            )
        document.pop("pp", None)  # it is there to be read; the stages say it too
        plan = validate(cls, document | {"seal": document.get("seal") or ""}, str(path))
        # A file that an earlier release sealed lacks the keys that were added since, so it is compared as it stands.
        if plan.edits and not str(plan.seal).endswith(f"-{_digest(document | {'seal': None})}"):
            return plan
        if not _is_consistent(plan):
            raise InputError(f"{path}: the plan is damaged, since its estimate does not match its stages. Plan again.")
        return replace(plan, seal=None)

    def _digests(self) -> dict[str, str]:
        parts = {
            "modules": [stage.modules for stage in self.stages],
            "parameters": [stage.parameters for stage in self.stages],
            "anything": asdict(self) | {"seal": None},
        }
        return {name: _digest(part) for name, part in parts.items()}

    def __repr__(self) -> str:
        about = (
            f"Plan for {self.model.name!r} on {str(self.cluster)!r}: {degrees_text(self)}, "
            f"batch {self.workload.batch} in microbatches of {self.microbatch}, {self.schedule}."
        )
        if self.edits:
            return f"<{about} It was edited, so its predictions are stale.>"
        peak, capacity = self.estimate.peak_bytes[self.fullest], self.pipeline.device(self.fullest).memory_bytes
        verdict = "It fits." if self.estimate.fits else f"It does not fit. {self.remedy or ''}".strip()
        figures = f"{self.estimate.step_s:.3g} s a step, and a peak of {size_text(peak)} in {size_text(capacity)}"
        return f"<{about} Predicted: {figures}. {verdict}>"


def degrees_text(plan: Plan) -> str:
    further = (f" {axis}={degree}" for axis, degree in (("cp", plan.cp), ("ep", plan.ep)) if degree > 1)
    return f"pp={plan.pp} tp={plan.tp} dp={plan.dp}{''.join(further)}"


def _digest(value: Any) -> str:
    """The same however the file is laid out. Some editors write 1.0 as 1."""
    numbers_alike = json.loads(json.dumps(value), parse_int=float)
    return hashlib.sha256(json.dumps(numbers_alike, sort_keys=True).encode()).hexdigest()[:8]


def _is_consistent(plan: Plan) -> bool:
    covered = len(plan.estimate.devices) == len(plan.estimate.peak_bytes) == plan.pp
    return covered and all(0 <= flow.source < flow.target < len(plan.stages) for flow in plan.flows)


def require_every_device(pieces: tuple[Piece, ...], devices: int) -> None:
    used = {piece.device for piece in pieces}
    if used != set(range(devices)):
        listed = ", ".join(map(str, sorted(used))) or "none"
        raise InputError(f"The stages must use each of the devices 0 to {devices - 1}, but they use {listed}.")
