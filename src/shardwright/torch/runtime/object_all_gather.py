"""How the ranks exchange small Python values on the host."""

import pickle
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwright.torch.runtime import waiting

T = TypeVar("T")
FIRST_NOTE_BYTES = 512
_LENGTH_BYTES = 8


class Notes:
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
            request.wait(timedelta(seconds=waiting.QUIET_S))
        if request.is_completed():
            request.wait()
            return
        store = self.group.get_group_store()
        with waiting.reporting_wait(self.call, store, dist.get_rank(), self.size, waiting.QUIET_S):
            request.wait()
