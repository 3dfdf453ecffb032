"""Keeps a CPU rank's resident memory within its plan's.

glibc keeps freed memory for later, but often cannot use it for a tensor of the same size, since torch asks for aligned
blocks. FSDP frees and allocates every weight in each pass, so those holes grow to a third of the model's state.
"""

import ctypes
import mmap
from collections.abc import Callable
from functools import cache
from pathlib import Path

from shardwright.core.cluster import Device
from shardwright.cost.device_catalogue import PROCESS_BYTES

TRIMMING_SHARE = 0.85  # of the device's memory. Pages that are given back take time to touch again


@cache
def heap_trimmer(device: Device) -> Callable[[], object]:
    """What to call between blocks. It gives free pages back to the system, once the process is nearly full."""
    holds_process = device.platform == "cpu" and device.memory_bytes > PROCESS_BYTES
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if holds_process else None
    if trim is None:
        return lambda: None
    return lambda: _resident_bytes() > TRIMMING_SHARE * device.memory_bytes and trim(0)


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE
