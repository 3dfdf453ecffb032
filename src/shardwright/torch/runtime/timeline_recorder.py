"""Measures when each pass of this rank runs."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from shardwright.core.timeline import Span

Spanning = Callable[..., AbstractContextManager[None]]  # takes a kind of work, and a pass's stage and microbatch


def unrecorded(*what: object) -> AbstractContextManager[None]:
    return nullcontext()


class Recorder:
    """On a GPU the marks are events in the stream, so recording makes the host wait for nothing."""

    def __init__(self, rank: int, device: torch.device) -> None:
        self.rank, self.on_gpu = rank, device.type == "cuda"
        self.marks: list[tuple[Any, int, int, Any, Any]] = []
        self.origin: Any = None

    def begin(self) -> Spanning:
        """To be called just after the ranks have met, so that their clocks agree."""
        self.origin = self.origin or self._now()
        return self._span

    @contextmanager
    def _span(self, kind: str, stage: int = -1, microbatch: int = -1) -> Iterator[None]:
        start = self._now()
        yield
        self.marks.append((kind, stage, microbatch, start, self._now()))

    def spans(self) -> list[Span]:
        if self.on_gpu:
            torch.cuda.synchronize()
        return [Span(self.rank, *what, self._since(start), self._since(end)) for *what, start, end in self.marks]  # type: ignore[call-arg, arg-type]

    def _now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _since(self, mark: Any) -> float:
        return self.origin.elapsed_time(mark) / 1e3 if self.on_gpu else mark - self.origin
