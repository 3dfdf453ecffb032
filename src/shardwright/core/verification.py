"""The results of `verify` and of `verify --dry-run`, and the errors that it allows."""

from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

from shardwright.core.plan import Plan
from shardwright.core.timeline import Timeline

TOLERANCE = 1e-4  # of a step without 16-bit values
MOST_ROUNDING = 1e-2  # in such a step, a larger error is never put down to rounding


def relative_error(value: float, reference: float) -> float:
    """The relative error of a loss; infinite for a NaN."""
    error = abs(value - reference) / max(abs(reference), 1e-3)
    return error if error == error else float("inf")


@dataclass(frozen=True)
class Rounding:
    """The unsplit model's own errors, against the same model in a wider dtype."""

    dtype: str
    loss: float
    gradients: dict[str, float]

    @cached_property
    def typical(self) -> float:
        return median(self.gradients.values())


@dataclass(frozen=True)
class RankResult:
    loss: float
    errors: dict[str, float]  # for each of the rank's parameters; infinite if only one side has a gradient
    digests: dict[str, int]  # of those gradients, to compare the copies of tied ones
    step_s: float
    peak_bytes: int
    device: str
    backend: str
    spans: Timeline


@dataclass(frozen=True)
class Verification:
    plan: Plan
    weights: str
    mixing: str | None
    reference_loss: float
    tolerance: float
    ranks: tuple[RankResult, ...]
    rounding: Rounding | None = None  # measured only if an error is over the tolerance

    @property
    def timeline(self) -> Timeline:
        """The timeline of one measured step, without the optimizer."""
        return [span for rank in self.plan.mesh.along("pp", self.ranks) for span in rank.spans]

    @property
    def loss_error(self) -> float:
        return max(relative_error(rank.loss, self.reference_loss) for rank in self.ranks)

    @property
    def worst(self) -> tuple[str, float]:
        """The parameter whose gradient's error is the largest share of what it may be, and that error."""
        errors = (item for rank in self.ranks for item in rank.errors.items())
        return max(errors, key=lambda item: item[1] / self.allowed(item[0]))

    @property
    def has_16_bits(self) -> bool:
        return self.tolerance > TOLERANCE

    def allowed(self, name: str) -> float:
        """The largest error of a gradient that passes. The split rounds too, and perhaps in the other direction."""
        if self.rounding is None:
            return self.tolerance
        own = self.rounding.gradients.get(name, 0.0)
        if self.has_16_bits:  # the own error of a small tensor may be far below the usual one by luck
            return max(self.tolerance, 2 * own + 1.5 * self.rounding.typical)
        return self.tolerance + 3 * own

    @property
    def allowed_loss_error(self) -> float:
        return self.tolerance + (2 * self.rounding.loss if self.rounding else 0.0)

    @property
    def unequal_copies(self) -> list[str]:
        first: dict[str, int] = {}
        return sorted(
            {name for r in self.ranks for name, digest in r.digests.items() if first.setdefault(name, digest) != digest}
        )

    @property
    def passed(self) -> bool:
        name, error = self.worst
        return error <= self.allowed(name) and self.loss_error <= self.allowed_loss_error and not self.unequal_copies

    @property
    def may_be_rounding(self) -> bool:
        error = max(self.loss_error, self.worst[1])
        return self.tolerance < error < (float("inf") if self.has_16_bits else MOST_ROUNDING)

    def to_dict(self) -> dict[str, Any]:
        def finite(number: float) -> float | None:
            return number if abs(number) < float("inf") else None

        return {
            "passed": self.passed,
            "tolerance": self.tolerance,
            "loss": {
                "split": finite(self.ranks[0].loss),
                "unsplit": self.reference_loss,
                "error": finite(self.loss_error),
            },
            "worst_gradient": {"parameter": self.worst[0], "error": finite(self.worst[1])},
            "rounding": self.rounding.gradients.get(self.worst[0]) if self.rounding else None,
            "unequal_copies": self.unequal_copies,
            "loss_kind": self.plan.model.loss,
            "mixing": self.mixing,
            "step_s": {"predicted": self.plan.estimate.step_s, "measured": max(rank.step_s for rank in self.ranks)},
            "peak_bytes": {
                "predicted": [device.tensor_bytes for device in self.plan.estimate.devices],
                "measured": [r.peak_bytes for r in self.plan.mesh.along("pp", self.ranks)],
            },
            "device": self.ranks[0].device,
            "backend": self.ranks[0].backend,
        }


@dataclass(frozen=True)
class DryRun:
    plan: Plan
    rank: int
    peak_bytes: int | None = None  # None if the step did not end
    stepped_microbatches: int = 0
    error: str | None = None

    @property
    def device(self) -> int:
        """The rank's place along the pipeline."""
        return self.plan.mesh.coordinate(self.rank, "pp")

    @property
    def predicted_bytes(self) -> int:
        """The predicted peak of tensors alone, which is what `peak_bytes` counts."""
        return self.plan.estimate.devices[self.device].tensor_bytes

    @property
    def capacity_bytes(self) -> int:
        """What NCCL's budget leaves for tensors."""
        return self.plan.cluster.device(self.rank).memory_bytes - self.plan.estimate.devices[self.device].nccl_bytes

    @property
    def passed(self) -> bool:
        return self.peak_bytes is not None and self.peak_bytes <= self.capacity_bytes

    def to_dict(self) -> dict[str, Any]:
        return {
            "passed": self.passed,
            "rank": self.rank,
            "device": self.device,
            "peak_bytes": {"predicted": self.predicted_bytes, "measured": self.peak_bytes},
            "capacity_bytes": self.capacity_bytes,
            "microbatches": {"planned": self.plan.microbatches, "stepped": self.stepped_microbatches},
            "error": self.error,
        }
