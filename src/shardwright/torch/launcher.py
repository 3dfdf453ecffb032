"""Has torchrun start ranks on this machine, over loopback, and collects what each returns."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shardwright.core.errors import RankError, summary

MAX_RANKS = 64
_PROGRESS = "shardwright progress: "


def run_ranks(
    module: str, arguments: Sequence[str], ranks: int, threads: int, progress: Callable[[str], None]
) -> list[Any]:
    """Runs `python -m module` as each rank. That module must call `serve`."""
    with TemporaryDirectory(prefix="shardwright-") as directory:
        folder = Path(directory)
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        options = [f"--nproc-per-node={ranks}", f"--log-dir={folder / 'logs'}"]
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        environment = {"GLOO_SOCKET_IFNAME": loopback, "NCCL_SOCKET_IFNAME": loopback, **os.environ}
        environment["OMP_NUM_THREADS"] = str(threads)
        status, log = _follow([*launcher, *options, "-m", module, "--", directory, *arguments], environment, progress)
        if status:
            raise RankError(_first_failure(folder, ranks) or _death(log))
        return [json.loads(_result(folder, rank).read_bytes()) for rank in range(ranks)]


def serve(work: Callable[..., Any]) -> None:
    """A rank's side. `work` gets the arguments of `run_ranks`, and returns something that JSON can hold."""
    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    try:
        result = work(*sys.argv[2:])
    except Exception as error:
        _failure(folder, rank).write_text(summary(error), encoding="utf-8")
        raise
    _result(folder, rank).write_text(json.dumps(result), encoding="utf-8")


def report_progress(message: str) -> None:
    """From a rank to the process that launched it. The first rank speaks for all."""
    if os.environ["RANK"] == "0":
        print(_PROGRESS + message, flush=True)


def _follow(command: list[str], environment: dict[str, str], progress: Callable[[str], None]) -> tuple[int, list[str]]:
    log = []
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        try:
            for raw in process.stdout or ():
                log.append(line := raw.decode(errors="replace").strip())
                if _PROGRESS in line:  # another rank's bar may have left its line open
                    progress(line.partition(_PROGRESS)[2])
            return process.wait(), log
        finally:
            process.terminate()  # on an interrupt, torchrun then stops its ranks


def _first_failure(folder: Path, ranks: int) -> str | None:
    failures = [(file.stat().st_mtime_ns, rank) for rank in range(ranks) if (file := _failure(folder, rank)).exists()]
    if not failures:
        return None
    rank = min(failures)[1]
    cause = _failure(folder, rank).read_text(encoding="utf-8")
    return cause if cause.startswith("Rank ") else f"Rank {rank} failed: {cause}"


def _death(log: Sequence[str]) -> str:
    exits = [line for line in log if line.startswith("exitcode")]
    return f"A rank died, perhaps for lack of memory: {' '.join((exits or log or [''])[-1].split())}"


def _result(folder: Path, rank: int) -> Path:
    return folder / f"result-{rank}.json"


def _failure(folder: Path, rank: int) -> Path:
    return folder / f"failure-{rank}.txt"
