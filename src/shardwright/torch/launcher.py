"""Has torchrun start ranks on this machine, over loopback, and collects what each returns."""

import faulthandler
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shardwright.core.errors import RankError, summary

MAX_RANKS = 64
STOPPING_S = 35  # torchrun gives its ranks 30 s to end, and then kills them
_PROGRESS = "shardwright progress: "


def run_ranks(
    module: str,
    arguments: Sequence[str],
    ranks: int,
    threads: int,
    progress: Callable[[str], None],
    *,
    limit_s: float = inf,
    patience_s: float = inf,
) -> list[Any]:
    """Runs `python -m module` as each rank. That module must call `serve`.

    The ranks are stopped after `limit_s`, or when they have reported no progress for `patience_s`.
    A `RankError` has all that they printed as its note.
    """
    with TemporaryDirectory(prefix="shardwright-") as directory:
        folder = Path(directory)
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        options = [f"--nproc-per-node={ranks}", f"--log-dir={folder / 'logs'}"]
        command = [*launcher, *options, "-m", module, "--", directory, *arguments]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **os.environ}
        environment["OMP_NUM_THREADS"] = str(threads)
        with (output := folder / "output.txt").open("ab") as file:
            process = subprocess.Popen(command, env=environment, stdout=file, stderr=subprocess.STDOUT)
        try:
            overdue = _follow(process, output, progress, limit_s, patience_s)
        finally:
            _stop(process)
        if overdue or process.returncode:
            log = output.read_text(encoding="utf-8", errors="replace")
            error = RankError(_first_failure(folder, ranks) or overdue or _death(log))
            error.add_note(log)
            raise error
        return [json.loads(_result(folder, rank).read_bytes()) for rank in range(ranks)]


def serve(work: Callable[..., Any]) -> None:
    """Runs one rank. `work` gets the arguments of `run_ranks`, and returns something that JSON can hold."""
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)  # a rank that is stopped says where it was
    try:
        result = work(*sys.argv[2:])
    except Exception as error:
        _failure(folder, rank).write_text(summary(error), encoding="utf-8")
        raise
    _result(folder, rank).write_text(json.dumps(result), encoding="utf-8")


def report_progress(message: str) -> None:
    """Sends a message from rank 0 to the process that launched it."""
    if os.environ["RANK"] == "0":
        print(f"{_PROGRESS}{message}\n", end="", flush=True)  # in one write, so that it is read whole


def _follow(
    process: subprocess.Popen, output: Path, progress: Callable[[str], None], limit_s: float, patience_s: float
) -> str | None:
    """Passes on progress until the process has ended. If a limit comes first, says which."""
    start_s = heard_s = time.monotonic()
    with output.open(encoding="utf-8", errors="replace") as log:
        while True:
            ended, now_s = process.poll() is not None, time.monotonic()
            for line in log.readlines():
                if _PROGRESS in line:  # another rank's bar may have left its line open
                    heard_s = now_s
                    progress(line.partition(_PROGRESS)[2].strip())
            if ended:
                return None
            if now_s - heard_s > patience_s:
                return f"Stopped after {patience_s:.0f} s without progress."
            if now_s - start_s > limit_s:
                return f"Stopped at the time limit, {now_s - heard_s:.0f} s after the last progress."
            time.sleep(0.05)


def _stop(process: subprocess.Popen) -> None:
    process.terminate()  # torchrun then stops its ranks
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOPPING_S)
    process.kill()


def _first_failure(folder: Path, ranks: int) -> str | None:
    failures = [(file.stat().st_mtime_ns, rank) for rank in range(ranks) if (file := _failure(folder, rank)).exists()]
    if not failures:
        return None
    rank = min(failures)[1]
    cause = _failure(folder, rank).read_text(encoding="utf-8")
    return cause if cause.startswith("Rank ") else f"Rank {rank} failed: {cause}"


def _death(log: str) -> str:
    lines = [" ".join(line.split()) for line in log.splitlines()]
    exits = [line for line in lines if line.startswith("exitcode")]
    return f"A rank died, perhaps for lack of memory: {(exits or lines or [''])[-1]}"


def _result(folder: Path, rank: int) -> Path:
    return folder / f"result-{rank}.json"


def _failure(folder: Path, rank: int) -> Path:
    return folder / f"failure-{rank}.txt"
