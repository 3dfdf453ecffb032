"""The results of `selftest`."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.core.verification import relative_error

OURS, PLAIN = "shardwright", "plain"  # the variants that the speed benchmark times, eager and compiled
BENCHMARK_TOLERANCE = 2**-4  # eight roundings of bf16


@dataclass(frozen=True)
class Machine:
    software: Mapping[str, str]  # versions by name
    cards: tuple[str, ...]
    card_bytes: int  # of the first card, on which the speed benchmark runs; 0 without one


@dataclass(frozen=True)
class Failure:
    """A check that crashed, hung or found no time left."""

    cause: str


@dataclass(frozen=True)
class Comparison:
    """A split model beside the plain one. The error is the largest over the loss, the gradients and the ranks."""

    error: float
    where: str
    tolerance: float
    backend: str  # the one that ran
    wanted_backend: str

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance and self.backend == self.wanted_backend


@dataclass(frozen=True)
class Timing:
    """One variant's training step."""

    step_s: float
    peak_bytes: int | None
    loss: float
    gradient_norm: float
    predicted_step_s: float | None = None
    predicted_peak_bytes: int | None = None


@dataclass(frozen=True)
class Selftest:
    machine: Machine
    gradients: Mapping[str, Comparison | Failure]
    timed_model: str
    timings: Mapping[str, Timing | Failure]
    elapsed_s: float

    @property
    def failed(self) -> list[str]:
        """The gradient checks that did not pass, and our variants whose step is not the plain model's."""
        checks = [name for name, found in self.gradients.items() if isinstance(found, Failure) or not found.passed]
        return [*checks, *(name for name in self.timings if name.startswith(OURS) and self._differs(name))]

    def _differs(self, variant: str) -> bool:
        own, plain = self.timings[variant], self.timings.get(PLAIN)
        if not (isinstance(own, Timing) and isinstance(plain, Timing)):
            return False
        errors = relative_error(own.loss, plain.loss), relative_error(own.gradient_norm, plain.gradient_norm)
        return max(errors) > BENCHMARK_TOLERANCE
