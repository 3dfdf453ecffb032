"""Says what a long wait is for, in plain lines that suit a log and do not disturb the user's own progress bars."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from shardwright.report.text import printable

PATIENCE_S, LOG_PATIENCE_S = 3.0, 10.0  # of someone at a terminal, and of a log's reader
REPEAT_S = 30.0


@contextmanager
def announcing(doing: str) -> Iterator[Callable[[str], None]]:
    """Yields a function that names the next step. Quick work prints nothing, nor does any rank but the first."""
    if os.environ.get("RANK", "0") != "0":
        yield lambda _: None
        return
    stream, done, start_s = sys.stderr, threading.Event(), time.monotonic()

    def say(step: str) -> None:
        nonlocal doing
        doing = step

    def watch() -> None:
        said, said_s = None, start_s
        while not done.wait(PATIENCE_S if stream.isatty() else LOG_PATIENCE_S):
            now_s = time.monotonic()
            if doing != said or now_s - said_s >= REPEAT_S:
                said, said_s = doing, now_s
                print(f"shardwright: {printable(said)} ({now_s - start_s:.0f} s)", file=stream, flush=True)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield say
    finally:
        done.set()
        watcher.join()
