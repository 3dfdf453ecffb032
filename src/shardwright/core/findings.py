"""What `check` found."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from shardwright.core.errors import InputError
from shardwright.core.specs import Mesh, Spec
from shardwright.core.workload import Optimizer

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    tensors: tuple[str, ...]
    message: str


@dataclass(frozen=True)
class Check:
    findings: tuple[Finding, ...]  # errors first
    specs: Mapping[str, Spec]  # an entry for each dimension; unmatched tensors are absent
    mesh: Mesh
    bytes_per_device: int  # of the parameters; a tensor without a usable spec counts as replicated
    total_bytes: int
    optimizer: Optimizer
    training_bytes_per_device: int  # parameters, gradients and optimizer state
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether there are warnings at most."""
        return all(finding.severity != "error" for finding in self.findings)

    def require_ok(self) -> None:
        if not self.ok:
            errors = [f"\n  {f.code}: {f.message}" for f in self.findings if f.severity == "error"]
            raise InputError("The rules do not fit these parameters:" + "".join(errors))

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"findings": [vars(finding) for finding in self.findings]}
