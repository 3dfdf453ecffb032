"""The result of `verify --dry-run`, which steps one rank of a plan on fake tensors."""

from dataclasses import dataclass
from typing import Any

from shardwright.core.plan import Plan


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
