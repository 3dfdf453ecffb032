"""Times work as it runs within a step: after other work has pushed its weights out of the caches."""

import os
import platform
import statistics
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from shardwright.core.installed_version import installed_version
from shardwright.cost.device_catalogue import usable_cores

CACHE_BYTES = 2**26  # more than a core's or a card's caches hold
ROUNDS = 5
ENOUGH_S = 0.5  # slow work gets fewer rounds


class Clock:
    def __init__(self, device: torch.device, rank_bytes: int) -> None:
        """A rank whose weights take few bytes does keep them in its caches."""
        self.device = device
        self.other_work = torch.zeros(min(2 * rank_bytes, CACHE_BYTES) // 4, dtype=torch.float32, device=device)

    def describe(self) -> tuple[object, ...]:
        """Everything about this machine that a time depends on."""
        name = torch.cuda.get_device_name(self.device) if self.device.type == "cuda" else platform.node()
        software = torch.__version__, installed_version("shardwright"), torch.get_float32_matmul_precision()
        return name, os.cpu_count(), self.other_work.numel().bit_length(), *software

    def crowding(self, threads: int) -> float:
        """How much longer work takes because the ranks have more threads than there are cores."""
        return max(threads / usable_cores(), 1.0) if self.device.type == "cpu" else 1.0

    @contextmanager
    def beside_others(self, ranks: int, threads: int) -> Iterator[None]:
        """Keeps the other ranks' cores busy, since cores share caches, memory and a power budget."""
        done = threading.Event()

        def work() -> None:
            weights = torch.ones(CACHE_BYTES // 4 // 1024, 1024, device="cpu")
            rows, result = torch.ones(128, 1024, device="cpu"), torch.empty(128, len(weights), device="cpu")
            while not done.is_set():
                torch.mm(rows, weights.t(), out=result)

        count = min(ranks, usable_cores() // threads - 1, 8) if self.device.type == "cpu" else 0
        others = [threading.Thread(target=work, daemon=True) for _ in range(count)]
        for other in others:
            other.start()
        try:
            yield
        finally:
            done.set()
            for other in others:
                other.join()

    def means_s(self, passes: Sequence[Callable[[], object]]) -> list[float]:
        """Runs the passes in turn, several times. The first round allocates and compiles, and does not count."""
        rounds: list[list[float]] = []
        while len(rounds) < 2 or (len(rounds) <= ROUNDS and sum(map(sum, rounds[1:])) < ENOUGH_S):
            rounds.append(list(map(self._time_s, passes)))
        return [statistics.mean(times_s) for times_s in zip(*rounds[1:], strict=True)]

    def _time_s(self, work: Callable[[], object]) -> float:
        self.other_work.add_(1)
        self._wait()
        start_s = time.perf_counter()
        work()
        self._wait()
        return time.perf_counter() - start_s

    def _wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
