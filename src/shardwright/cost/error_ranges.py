"""How far measured steps have been from predicted ones. docs/benchmarks.md has the measurements."""

from typing import Literal

# Measured over predicted time, with the tenth of the runs at each end left out.
PUBLISHED_GPU_RUNS = 0.75, 1.1  # by benchmarks/published_runs.py, each run predicted by a fit without it
CPU_RUNS = 0.95, 1.1  # by benchmarks/predictions.py


def step_range_s(step_s: float, platform: Literal["cpu", "cuda"]) -> tuple[float, float]:
    low, high = PUBLISHED_GPU_RUNS if platform == "cuda" else CPU_RUNS
    return low * step_s, high * step_s
