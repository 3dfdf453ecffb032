"""The plan, and its file."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.files import PathLike, format_json, read_json, validate, write_text
from shardwright.core.schedule import Pace, ScheduleName
from shardwright.core.workload import Workload, require_counts

FORMAT = 1


@dataclass(frozen=True)
class Piece:
    """Module calls that run together on one device: a stage, as a user writes it."""

    device: int
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Stage(Piece):
    parameters: tuple[str, ...]
    recompute: tuple[int, ...]  # how many blocks each recomputed run has, from the start of the stage
    pace: Pace

    def __post_init__(self) -> None:
        for blocks in self.recompute:
            require_counts(recompute=blocks)


@dataclass(frozen=True)
class DeviceEstimate:
    busy_s: float
    flops: int
    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    activation_bytes: int  # everything else at the peak: activations in flight, the batch, temporaries

    @property
    def peak_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes + self.activation_bytes


@dataclass(frozen=True)
class Estimate:
    """Predictions for one optimizer step."""

    step_s: float
    peak_bytes: tuple[int, ...]
    fits: bool
    forward_bytes_between_devices: int  # per microbatch
    devices: tuple[DeviceEstimate, ...]


@dataclass(frozen=True)
class Baseline:
    """Another way to cut, under the same simulator and microbatch size."""

    split: str
    schedule: ScheduleName
    step_s: float
    fits: bool


@dataclass(frozen=True)
class ModelRecord:
    name: str  # a Hub id, a path, or a class name
    fingerprint: str
    loss: Literal["model", "custom", "stand-in"] = "model"
    mixing: str | None = None  # why the result depends on the microbatch size, if it does
    config: dict[str, Any] | None = None


@dataclass(frozen=True)
class Plan:
    """How to split one model over one cluster, and what that is predicted to cost."""

    workload: Workload
    microbatch: int
    microbatch_pinned: bool  # only the user may choose it for a model that mixes examples
    schedule: ScheduleName
    split: str
    costs: Literal["analytic", "profiled"]
    estimate: Estimate
    lower_bound_s: float  # no split has a faster step at this microbatch size
    baselines: tuple[Baseline, ...]
    copied: tuple[str, ...]  # small parameters that every device has, so that what comes from them is not sent
    stages: tuple[Stage, ...]  # in dependency order
    cluster: Cluster
    model: ModelRecord
    remedy: str | None = None  # if it does not fit, the smallest change that would

    def __post_init__(self) -> None:
        require_counts(microbatch=self.microbatch)
        require_every_device(self.stages, self.cluster.size)
        if not len(self.estimate.devices) == len(self.estimate.peak_bytes) == self.pp:
            raise InputError(f"The estimate does not cover the plan's {self.pp} devices.")

    @property
    def pp(self) -> int:
        """The number of devices along the pipeline."""
        return 1 + max(stage.device for stage in self.stages)

    def to_json(self) -> str:
        return format_json({"format": FORMAT, **asdict(self)}) + "\n"

    def save(self, path: PathLike) -> None:
        """Writes the plan, replacing `path` atomically."""
        write_text(path, self.to_json())

    @staticmethod
    def load(path: PathLike) -> "Plan":
        """Reads a plan. No code from the file is run."""
        document = read_json(path)
        if not isinstance(document, dict) or "format" not in document:
            raise InputError(f"{path}: not a plan, since it has no 'format'. Make one with `shardwright plan -o`.")
        if document["format"] != FORMAT:
            raise InputError(
                f"{path}: the plan has format {document['format']!r}, and this Shardwright reads format {FORMAT}. "
                "Upgrade Shardwright, or plan again."
            )
        return validate(Plan, document, str(path))


def require_every_device(pieces: tuple[Piece, ...], devices: int) -> None:
    used = {piece.device for piece in pieces}
    if used != set(range(devices)):
        listed = ", ".join(map(str, sorted(used))) or "none"
        raise InputError(f"The stages must use each of the devices 0 to {devices - 1}, but they use {listed}.")
