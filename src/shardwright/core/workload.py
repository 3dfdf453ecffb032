"""The work that a plan is made for."""

from dataclasses import dataclass
from typing import Literal, get_args

from shardwright.core.errors import InputError

Optimizer = Literal["adamw", "adamw-fused", "adafactor", "sgd"]
Precision = Literal["fp32", "bf16", "bf16-true"]  # the model's own dtypes; autocast; weights cast to bf16
EXAMPLES_PER_DEVICE = 8  # unless the user gives the batch
SAMPLE_ROWS = 64
MAX_TOKENS = 2**20  # of one example

Lengths = tuple[tuple[int, int], ...]  # the tokens of each example's prompt and answer


@dataclass(frozen=True)
class Workload:
    """One optimizer step.

    `seq` and `target_seq` are the example batch's widths. `lengths` are its rows, if they are a sample of real ones.
    """

    batch: int
    optimizer: Optimizer = "adamw"
    precision: Precision = "fp32"
    compile: bool = False
    seq: int | None = None
    target_seq: int | None = None
    lengths: Lengths | None = None

    def __post_init__(self) -> None:
        require_counts(batch=self.batch, seq=self.seq, target_seq=self.target_seq)
        require_choice("optimizer", self.optimizer, Optimizer)
        require_choice("precision", self.precision, Precision)
        if self.lengths is not None and not (
            0 < len(self.lengths) <= SAMPLE_ROWS
            and all(min(row) >= 0 and 0 < sum(row) <= MAX_TOKENS for row in self.lengths)
        ):
            raise InputError(f"lengths must be 1 to {SAMPLE_ROWS} examples, each of 1 to {MAX_TOKENS:,} tokens.")

    def rows(self, dp: int) -> int:
        """The examples of one replica."""
        return -(-self.batch // dp)

    def microbatches(self, microbatch: int, dp: int) -> int:
        """Of one replica. A short last one is counted as a full one."""
        return -(-self.batch // (microbatch * dp))


def require_counts(**counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and (not isinstance(count, int) or count < 1):
            raise InputError(f"{name} must be a whole number from 1 up, not {count!r}.")


def require_choice(name: str, value: str | None, choices: object) -> None:
    """`choices` is a `Literal` type. `None` leaves the choice open."""
    if value is not None and value not in get_args(choices):
        raise InputError(f"{name} cannot be {value!r}. Use {' or '.join(get_args(choices))}.")
