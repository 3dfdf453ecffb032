"""Calibrates this machine, in ranks that are started for the purpose."""

from collections.abc import Callable

import torch

from shardwright.core.calibration import Calibration
from shardwright.core.errors import InputError
from shardwright.core.files import validate
from shardwright.cost.device_catalogue import cluster_of, usable_cores
from shardwright.torch.launcher import MAX_RANKS, run_ranks


def calibrate_locally(count: int | None, progress: Callable[[str], None]) -> Calibration:
    """By default a rank for each GPU or, on a CPU, two to four: it takes two to measure a link."""
    if count is None:
        count = torch.cuda.device_count() if torch.cuda.is_available() else min(max(usable_cores(), 2), 4)
    if not 1 <= count <= MAX_RANKS:
        raise InputError(f"calibrate starts from 1 to {MAX_RANKS} ranks on this machine, not {count}.")
    threads = 1 if torch.cuda.is_available() else cluster_of(count, "cpu").device(0).threads
    progress(f"Starting {count} process{'es' * (count > 1)}")
    results = run_ranks("shardwright.torch.calibrate.rank", [], count, threads, progress)
    return validate(Calibration, results[0], "Rank 0's result")
