"""All-gathers small Python values on the host. A long wait is no error, but stderr says which ranks it is for."""

import pickle
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")
FIRST_NOTE_BYTES = 512
_LENGTH_BYTES = 8
QUIET_S = 5.0  # a wait so short needs no watching
PATIENCE_S = 25.0  # after that, until the first line. Each further line takes twice as long
MOST_NAMED = 8


class ObjectAllGather:
    """An all-gather of objects that takes one collective if all fit a note, and a second one if not.

    Gloo aborts the process if the messages of a collective differ in size. Notes have one size on every rank, so ranks
    that are in different calls can still find that out.
    """

    def __init__(self, group: Any, size: int) -> None:
        self.group, self.size, self.note_bytes = group, size, FIRST_NOTE_BYTES
        self.call = "parallelize"  # the public call that the notes belong to

    def exchange(self, item: T, recurring: bool) -> list[T]:
        """Every rank's item. After a `recurring` one that did not fit, notes are large enough for its like."""
        if self.size == 1:
            return [item]
        pickled = pickle.dumps(item)
        message = (_LENGTH_BYTES + len(pickled)).to_bytes(_LENGTH_BYTES) + pickled
        notes = self._all_gather(message, self.note_bytes)
        longest = max(int.from_bytes(note[:_LENGTH_BYTES]) for note in notes)
        if longest > self.note_bytes:
            notes = self._all_gather(message, longest)
            self.note_bytes = 2 * longest if recurring else self.note_bytes
        return [pickle.loads(note[_LENGTH_BYTES:]) for note in notes]

    def _all_gather(self, message: bytes, size_bytes: int) -> list[memoryview]:
        """Of the message, cut or padded to that size."""
        own, every = bytearray(message[:size_bytes].ljust(size_bytes)), bytearray(self.size * size_bytes)
        rows = torch.frombuffer(every, dtype=torch.uint8).split(size_bytes)
        self._wait(dist.all_gather(list(rows), torch.frombuffer(own, dtype=torch.uint8), self.group, async_op=True))
        return [memoryview(every)[start : start + size_bytes] for start in range(0, len(every), size_bytes)]

    def _wait(self, request: Any) -> None:
        with suppress(RuntimeError):  # the collective outlasts this timeout, and a failure of its own is raised again
            request.wait(timedelta(seconds=QUIET_S))
        if request.is_completed():
            request.wait()
            return
        store = self.group.get_group_store()
        with reporting_wait(self.call, store, dist.get_rank(), self.size, QUIET_S):
            request.wait()


@contextmanager
def reporting_wait(call: str, store: dist.Store, rank: int, size: int, waited_s: float = 0.0) -> Iterator[None]:
    """Around a wait for all the other ranks. Those that are waiting too say so in the store, and the rest are late."""
    stream, done, start_s = sys.stderr, threading.Event(), time.monotonic() - waited_s

    def watch() -> None:
        if done.wait(max(QUIET_S - waited_s, 0)):
            return
        with suppress(RuntimeError):  # the store may have gone with its rank, and then the wait is about to fail
            own = store.clone()  # type: ignore[attr-defined]  # the waiting thread may be using its connection
            own.set(_key(rank), "")
            pause_s = PATIENCE_S
            while not done.wait(pause_s):
                late = [other for other in range(size) if not own.check([_key(other)])]
                if rank == next(other for other in range(size) if other == rank or other not in late):  # one speaks
                    print(_line(call, rank, late, time.monotonic() - start_s), file=stream, flush=True)
                pause_s *= 2
            own.delete_key(_key(rank))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    finally:
        done.set()


def _name_ranks(ranks: Sequence[int]) -> str:
    more = f" and {len(ranks) - MOST_NAMED} more" if len(ranks) > MOST_NAMED else ""
    return f"rank{'s' if len(ranks) > 1 else ''} {', '.join(map(str, ranks[:MOST_NAMED]))}{more}"


def _key(rank: int) -> str:
    return f"shardwright/waiting/{rank}"


def _line(call: str, rank: int, late: Sequence[int], waited_s: float) -> str:
    whom = _name_ranks(late) if late else "the other ranks, which are waiting too"
    return (
        f"shardwright: rank {rank} has been waiting in {call} for {whom} ({waited_s:.0f} s). "
        "Every rank must make the same calls."
    )
