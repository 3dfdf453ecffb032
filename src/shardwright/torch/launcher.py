"""Has torchrun start ranks on this machine, over loopback, and collects what each returns."""

import faulthandler
import os
import pickle
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TypeVar

from shardwright.core.errors import RankError, summary

T = TypeVar("T")
MAX_RANKS = 64
STOPPING_S = 35  # torchrun gives its ranks 30 s to end, and then kills them
_PROGRESS = "shardwright progress: "


def run_ranks(
    work: Callable[[], T],
    ranks: int,
    threads: int,
    progress: Callable[[str], None],
    *,
    limit_s: float = inf,
    patience_s: float = inf,
) -> list[T]:
    """Calls `work` in each rank. It and its results are pickled, in a folder that only this user can open.

    The ranks are stopped after `limit_s`, or when they have reported no progress for `patience_s`.
    A `RankError` has all that they printed as its note.
    """
    with TemporaryDirectory(prefix="shardwright-") as directory:
        folder = Path(directory)
        (folder / "work").write_bytes(pickle.dumps(work))
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        options = [f"--nproc-per-node={ranks}", f"--log-dir={folder / 'logs'}"]
        command = [*launcher, *options, "-m", __name__, directory]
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
            error = RankError(_first_failure(folder) or overdue or _death(log))
            error.add_note(log)
            raise error
        return [pickle.loads((folder / f"result-{rank}").read_bytes()) for rank in range(ranks)]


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


def _first_failure(folder: Path) -> str | None:
    failures = sorted((file.stat().st_mtime_ns, file) for file in folder.glob("failure-*"))
    return failures[0][1].read_text(encoding="utf-8") if failures else None


def _death(log: str) -> str:
    lines = [" ".join(line.split()) for line in log.splitlines()]
    exits = [line for line in lines if line.startswith("exitcode")]
    return f"A rank died, perhaps for lack of memory: {(exits or lines or [''])[-1]}"


def _serve(folder: Path, rank: int) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)  # a rank that is stopped says where it was
    try:
        work = pickle.loads((folder / "work").read_bytes())
        result = work()
    except Exception as error:
        cause = summary(error)
        message = cause if cause.startswith("Rank ") else f"Rank {rank} failed: {cause}"
        (folder / f"failure-{rank}").write_text(message, encoding="utf-8")
        raise
    (folder / f"result-{rank}").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(os.environ["RANK"]))
