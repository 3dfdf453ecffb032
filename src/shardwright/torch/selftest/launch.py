"""Runs the checks in ranks that torchrun starts, so that a crash or a hang costs only the check that it happens in."""

import gc
import json
import os
import platform
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist

from shardwright.core.errors import InputError, MissingExtraError, RankError
from shardwright.core.files import read_json, write_text
from shardwright.core.installed_version import installed_version
from shardwright.core.selftest import Comparison, Failure, Machine, Selftest, Timing
from shardwright.torch.launcher import STOPPING_S, report_progress, run_ranks
from shardwright.torch.runtime.process_groups import join_job
from shardwright.torch.selftest.gradient_checks import CASES, RANKS, SHARED_CARD_CASES, compare
from shardwright.torch.selftest.speed_benchmark import VARIANTS, size_for, time_variant

LIMIT_S = 8 * 60 - STOPPING_S - 5
PATIENCE_S = 75  # for ranks to start, and for each gradient check
LEAST_S = 10  # with less time left, no ranks are started


@dataclass(frozen=True)
class Job:
    """Checks that share their ranks."""

    part: str  # `nccl`, `gloo` or `speed`
    checks: Sequence[str]
    deadline_s: float  # from the command's start, so that time which one job leaves goes to the next


def jobs_for(machine: Machine, only: str) -> list[Job]:
    """The jobs whose checks have `only` in their name. Each timed variant has a new process, with clean memory."""
    cases = [case.name for case in CASES]
    if "NCCL" in machine.software:
        jobs = [Job("nccl", cases, 190), Job("gloo", [case.name for case in SHARED_CARD_CASES], 260)]
    else:
        jobs = [Job("gloo", cases, 260)]
    deadlines_s = 330, 370, LIMIT_S, LIMIT_S
    jobs += [Job("speed", [name], deadline_s) for name, deadline_s in zip(VARIANTS, deadlines_s, strict=True)]
    chosen = [
        Job(job.part, checks, LIMIT_S if only else job.deadline_s)
        for job in jobs
        if (checks := [check for check in job.checks if only in f"{job.part}: {check}"])
    ]
    if not chosen:
        parts = ", ".join(dict.fromkeys(job.part for job in jobs))
        raise InputError(f"No check on this machine has {only!r} in its name. Names start with {parts}.")
    return chosen


def selftest(only: str, start_s: float, progress: Callable[[str], None], log: Callable[[str], None]) -> Selftest:
    """Runs the checks. The command began at the monotonic time `start_s`. `log` gets failed ranks' output."""
    if find_spec("transformers") is None:
        raise MissingExtraError("transformers", "torch")
    machine = this_machine()
    gradients: dict[str, Comparison | Failure] = {}
    timings: dict[str, Timing | Failure] = {}
    for job in jobs_for(machine, only):
        found = run_job(job, machine, start_s, progress, log)
        if job.part == "speed":
            timings |= found
        else:
            gradients |= {f"{job.part}: {check}": result for check, result in found.items()}
    return Selftest(machine, gradients, str(size_for(machine.card_bytes)), timings, time.monotonic() - start_s)


def run_job(
    job: Job, machine: Machine, start_s: float, progress: Callable[[str], None], log: Callable[[str], None]
) -> dict[str, Any]:
    """Each check's result. After a failure, new ranks take up the checks that are left."""
    kind, ranks, patience_s = (Timing, 1, inf) if job.part == "speed" else (Comparison, RANKS, PATIENCE_S)
    found: dict[str, Any] = {}
    while left := [check for check in job.checks if check not in found]:
        left_s = start_s + job.deadline_s - time.monotonic()
        if left_s < LEAST_S:
            return found | dict.fromkeys(left, Failure("Not run: no time was left."))
        progress(f"{job.part}: starting")
        with TemporaryDirectory(prefix="shardwright-") as directory:
            work, failure = partial(_run_rank, directory, job.part, machine.card_bytes, left), None
            try:
                run_ranks(work, ranks, 1, progress, limit_s=left_s, patience_s=patience_s)
            except RankError as error:
                log("\n".join(getattr(error, "__notes__", ())))
                failure = str(error)
            finished = [check for check in left if Path(directory, check).exists()]
            found |= {check: kind(**read_json(Path(directory, check))) for check in finished}
        if failure and len(finished) < len(left):
            found[left[len(finished)]] = Failure(failure)
        elif failure:
            found["the ranks' exit"] = Failure(failure)
    return found


def this_machine() -> Machine:
    """The versions and the cards that a bug report needs."""
    software = {
        "shardwright": installed_version("shardwright"),
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
        "transformers": installed_version("transformers"),
    }
    if not torch.cuda.is_available():
        return Machine(software, (), 0)
    software |= {"CUDA": str(torch.version.cuda), "driver": _driver_version()}
    if dist.is_nccl_available():
        software["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    return Machine(software, tuple(card.name for card in cards), cards[0].total_memory)


def _driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True, timeout=10).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"


def place(part: str, rank: int, cards: int) -> tuple[torch.device, dict[str, str]]:
    """A rank's device, and what its environment needs.

    NCCL refuses two ranks on one card of one host. So ranks that share a card name different hosts, and talk over
    the loopback sockets that the launcher has chosen.
    """
    if not cards:
        return torch.device("cpu"), {}
    if part != "nccl":
        return torch.device("cuda", 0), {}
    host, card = divmod(rank, cards)
    as_hosts = {"NCCL_HOSTID": f"shardwright-{host}", "NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}
    return torch.device("cuda", card), as_hosts if cards < RANKS else {}


def _run_rank(directory: str, part: str, card_bytes: int, checks: Sequence[str]) -> None:
    """Writes each check's result as soon as it has one, so that a later crash loses nothing."""
    rank = int(os.environ["RANK"])
    device, environment = place(part, rank, torch.cuda.device_count() if card_bytes else 0)
    os.environ.update(environment)
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    join_job(device, timedelta(minutes=10))
    cases = {case.name: case for case in CASES}
    for check in checks:
        report_progress(f"{part}: {check}")
        found: Timing | Comparison
        if part == "speed":
            found = time_variant(check, size_for(card_bytes), device)
        else:
            found = compare(cases[check], device, part)
        if rank == 0:
            write_text(Path(directory, check), json.dumps(asdict(found)))
        gc.collect()  # the next split then frees this one's groups, and NCCL's buffers with them
