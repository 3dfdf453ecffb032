"""The result of `check`: findings, bytes on each device, and predicted traffic."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any, Literal

from shardwright.core.errors import InputError
from shardwright.core.partition_specs import Spec
from shardwright.core.workload import Optimizer

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    tensors: tuple[str, ...]
    message: str


@dataclass(frozen=True)
class Traffic:
    """The predicted communication of one training step."""

    collectives: Mapping[str, int]  # how many of each kind
    bytes_per_device: int  # that each device sends, if collectives run as rings


@dataclass(frozen=True)
class Check:
    findings: tuple[Finding, ...]  # errors first
    specs: Mapping[str, Spec] = field(repr=False)  # an entry for each dimension; unmatched tensors are absent
    mesh: Mapping[str, int]
    bytes_per_device: int  # of the parameters; a tensor without a usable spec counts as replicated
    total_bytes: int
    optimizer: Optimizer
    training_bytes_per_device: int  # parameters, gradients and optimizer state
    notes: tuple[str, ...] = ()
    traffic: Traffic | None = None  # these two need the model
    derived_traffic: Traffic | None = None

    @property
    def ok(self) -> bool:
        """Whether there are warnings at most."""
        return all(finding.severity != "error" for finding in self.findings)

    def require_ok(self) -> None:
        if not self.ok:
            errors = [f"\n  {f.code}: {f.message}" for f in self.findings if f.severity == "error"]
            raise InputError("The rules do not fit these parameters:" + "".join(errors))

    def with_findings(self, *findings: Finding) -> "Check":
        return replace(self, findings=tuple(sorted(self.findings + findings, key=attrgetter("severity", "code"))))

    def with_notes(self, *notes: str) -> "Check":
        return replace(self, notes=(*self.notes, *notes))

    def to_dict(self) -> dict[str, Any]:
        priced = {name: vars(value) for name, value in vars(self).items() if isinstance(value, Traffic)}
        return vars(self) | priced | {"findings": [vars(finding) for finding in self.findings]}
