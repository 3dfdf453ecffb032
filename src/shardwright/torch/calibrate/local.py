"""This machine's GPUs as a cluster. Every rank of a job finds the same one, without communicating."""

import os
import warnings
from collections.abc import Iterable
from dataclasses import replace
from itertools import cycle, islice
from math import isclose

import torch
import torch.distributed as dist

from shardwright.core.cluster import MAX_DEVICES, Cluster, Device
from shardwright.core.errors import InputError
from shardwright.cost.device_catalogue import device_of, links_of, recognise, usable_bytes
from shardwright.cost.gpu_data_sheets import CARDS, PLAIN_NODE, Node
from shardwright.torch.calibrate.unknown import NotMeasuredError, measured_once

STAND_IN = "t4"  # the slowest kind, so that a card which cannot be measured is promised little
MEMORY_TOLERANCE = 0.02  # equal cards differ in how much of their memory the driver keeps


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
    """Equal neighbours become one entry, since replicas and tensor-parallel groups must lie within an entry."""
    runs: list[list[Device]] = []
    for device in devices:
        first = runs[-1][0] if runs else None
        if (
            first
            and first.name == device.name
            and isclose(first.memory_bytes, device.memory_bytes, rel_tol=MEMORY_TOLERANCE)
        ):
            runs[-1].append(device)
        else:
            runs.append([device])
    return tuple(replace(min(run, key=lambda device: device.memory_bytes), count=len(run)) for run in runs)


def _world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", 1))


def _job_spans_machines() -> bool:
    return _world_size() > int(os.environ.get("LOCAL_WORLD_SIZE", torch.cuda.device_count()))
