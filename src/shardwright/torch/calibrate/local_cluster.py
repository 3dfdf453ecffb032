"""Describes this machine's GPUs as a cluster. Every rank of a job finds the same one, without communicating.

A card that the catalogue lacks is measured once and cached, so that every rank and every run gets the same rates.
"""

import fcntl
import hashlib
import json
import os
import subprocess
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import cycle, islice
from math import isclose
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from shardwright.core.cluster import MAX_DEVICES, Cluster, Device
from shardwright.core.errors import InputError, ShardwrightError
from shardwright.core.files import cache_folder, read_json, write_text, writing
from shardwright.cost.calibration import equal_runs
from shardwright.cost.device_catalogue import device_of, links_of, recognise, usable_bytes
from shardwright.cost.gpu_data_sheets import CARDS, PLAIN_NODE, Node

STAND_IN = "t4"  # the slowest kind, so that a card which cannot be measured is promised little
MEMORY_TOLERANCE = 0.02  # equal cards differ in how much of their memory the driver keeps
TIMEOUT_S = 300
Rates = dict[str, float]  # by the names of a device's fields


def local_cluster(count: int) -> Cluster:
    """The first `count` GPUs, each with its own memory and form. Any beyond this machine's are in machines like it."""
    if not 1 <= count <= MAX_DEVICES:
        raise InputError(f"The number of devices must be from 1 to {MAX_DEVICES}, not {count}.")
    present = torch.cuda.device_count()
    gpus = [torch.cuda.get_device_properties(index) for index in range(min(count, present))]
    products = [(gpu.name, gpu.total_memory) for gpu in gpus]
    found = {product: _describe(*product, products.index(product)) for product in dict.fromkeys(products)}
    devices = islice(cycle(found[product][0] for product in products), count)
    nodes = [node for _, node in found.values()]
    node = Node(
        cards=present if present > 1 else nodes[0].cards,  # a scheduler may show each rank only its own card
        within_gb_per_s=min(node.within_gb_per_s for node in nodes),
        between_gb_per_s=min(node.between_gb_per_s for node in nodes),
    )
    return Cluster(_entries(devices), node.cards, *links_of(node))


def _describe(product: str, memory_bytes: int, index: int) -> tuple[Device, Node]:
    known = recognise(product, memory_bytes)
    if known is None:
        return _unknown(product, memory_bytes, index), PLAIN_NODE
    name, card = known
    usual = CARDS.get(name, card)
    if _job_spans_machines() and isclose(card.memory_gib, usual.memory_gib, rel_tol=MEMORY_TOLERANCE):
        card = usual  # the one figure that all the machines can agree on
    return device_of(name, card), card.node


def _unknown(product: str, memory_bytes: int, index: int) -> Device:
    stand_in = replace(device_of(product, CARDS[STAND_IN]), memory_bytes=usable_bytes(memory_bytes))
    if _job_spans_machines():
        reason = "Each machine of this job would measure other rates, and so make another plan."
    else:
        try:
            return measured_once(stand_in, f"cuda:{index}", alone=_world_size() == 1)
        except NotMeasuredError as error:
            reason = str(error)
    warnings.warn(
        f"{product} is not in the catalogue and was not measured, so times are predicted with a {STAND_IN}'s rates. "
        f"{reason} Run `shardwright calibrate -o cluster.json`, and plan for that file.",
        stacklevel=2,
    )
    return stand_in


def _entries(devices: Iterable[Device]) -> tuple[Device, ...]:
    """Equal neighbours become one entry, since data-parallel and tensor-parallel groups must lie within an entry."""

    def fits(run: list[Device], card: Device) -> bool:
        return run[0].name == card.name and isclose(run[0].memory_bytes, card.memory_bytes, rel_tol=MEMORY_TOLERANCE)

    runs = equal_runs(devices, fits)
    return tuple(replace(min(run, key=lambda device: device.memory_bytes), count=len(run)) for run in runs)


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def _job_spans_machines() -> bool:
    return _world_size() > int(os.environ.get("LOCAL_WORLD_SIZE", torch.cuda.device_count()))


class NotMeasuredError(ShardwrightError):
    """The rates could not be measured, or could not be kept for the other ranks."""


def measured_once(card: Device, where: str, alone: bool) -> Device:
    """`card` with the rates of the torch device `where`. A process that is `alone` can do without the cache.

    The first rank to take the lock measures. The others wait, which leaves the card to it, and read what it wrote.
    """
    key = repr((card.name, card.memory_bytes, str(torch.__version__)))
    path = cache_folder("cards") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"
    if found := _cached(card, path):
        return found
    try:
        with _locked(path):
            if found := _cached(card, path):
                return found
            rates = time_card(where)
            write_text(path, json.dumps(rates))
    except InputError as error:
        if not alone:
            raise NotMeasuredError(f"The ranks share its rates through a file. {error}") from error
        rates = time_card(where)
    return _with_rates(card, rates)


def time_card(where: str) -> Rates:
    """Times the card in a new process, which has none of the caller's torch settings and leaves no CUDA context."""
    command = [sys.executable, "-m", "shardwright.torch.calibrate.device_benchmark", where]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_S, check=False)
    except subprocess.TimeoutExpired:
        raise NotMeasuredError(f"Timing it took more than {TIMEOUT_S} s.") from None
    last_line = done.stdout.strip().rpartition("\n")[2]
    if done.returncode:
        raise NotMeasuredError(f"Timing it failed: {last_line or f'exit code {done.returncode}.'}")
    return json.loads(last_line)


def _cached(card: Device, path: Path) -> Device | None:
    """The card with its cached rates. A file that is missing or damaged only costs a new measurement."""
    with suppress(InputError, TypeError, ValueError, AttributeError):
        return _with_rates(card, read_json(path))
    return None


def _with_rates(card: Device, rates: Rates) -> Device:
    """The card with measured rates. It has no data sheet, so MFU is counted against those."""
    figures: dict[str, Any] = {name: float(rate) for name, rate in rates.items()}
    return Device(card.name, card.count, card.platform, card.memory_bytes, **figures)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system releases the lock if its holder dies, so nobody waits for ever."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield
