"""Replaces analytic times with ones measured on this machine. Only one block's tensors exist at any moment."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import mean
from typing import Any

import torch
from torch import nn

from shardwright.core.cluster import Cluster
from shardwright.core.errors import InputError
from shardwright.core.graph import Graph, Op, Parameter
from shardwright.core.workload import Workload
from shardwright.cost.device_catalogue import kind_of
from shardwright.cost.gpu_data_sheets import CARDS
from shardwright.cost.time import computing_s
from shardwright.pipeline.cuts import block_bounds
from shardwright.torch.batch import Batch
from shardwright.torch.frozen_models import trained_model
from shardwright.torch.profile.block_benchmark import Bench
from shardwright.torch.profile.clock import Clock
from shardwright.torch.profile.timing_cache import Timings
from shardwright.torch.profile.updates import time_update
from shardwright.torch.program import Program

VISITS = 3


def device_to_profile(cluster: Cluster) -> torch.device:
    """Times from one kind of device say little about another."""
    if cluster.platform == "cpu" and len(cluster.devices) == 1:
        return torch.device("cpu")
    here = "no GPU"
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties()
        here = card.name
        name = cluster.devices[0].name  # a cluster file may call it anything
        if len(cluster.devices) == 1 and (name not in CARDS or name == kind_of(card.name, card.total_memory)):
            return torch.device("cuda", torch.cuda.current_device())
    raise InputError(f"--profile times this machine, which has {here}, but the plan is for {cluster}. Leave it out.")


def profiled(
    graph: Graph,
    program: Program,
    model: nn.Module,
    batch: Batch,
    cluster: Cluster,
    workload: Workload,
    device: torch.device,
) -> Graph:
    """`graph` describes `program` on the microbatch `batch`. A block's time is shared out as its analytic time is."""
    kind, bounds = cluster.devices[0], block_bounds(graph)
    blocks: dict[int, list[int]] = defaultdict(list)
    for index, op in enumerate(graph.ops):
        if not op.rematerialized:
            blocks[bisect_right(bounds, index)].append(index)
    # An opaque call needs the model's own weights and a real batch, so its block keeps its analytic time.
    blocks = {at: block for at, block in blocks.items() if not any(graph.ops[index].opaque for index in block)}
    share_bytes = sum(parameter.size_bytes for parameter in graph.parameters.values()) // cluster.size
    clock = Clock(device, share_bytes)
    bench = Bench(graph, program, model, batch, workload.compile, clock)
    block_keys = [bench.describe(block) for block in blocks.values()]
    update_keys = {
        name: (workload.optimizer, p.shape, p.size_bytes) for name, p in graph.parameters.items() if p.trained
    }
    jobs: dict[Any, Any] = {
        key: partial(bench.time, block) for key, block in zip(block_keys, blocks.values(), strict=True)
    }
    jobs |= {
        key: partial(time_update, key[1], trained_model(model).get_parameter(name).dtype, key[0], clock)
        for name, key in update_keys.items()
    }

    cache = Timings((clock.describe(), kind.threads, workload.compile, workload.precision))
    timings = {key: times_s for key in jobs if (times_s := cache.load(key))}
    missing = [key for key in jobs if key not in timings]
    with _undisturbed(kind.threads, device), clock.beside_others(cluster.size - 1 if missing else 0, kind.threads):
        # A machine's speed drifts, so each job gets several visits, spread over the time that all of them take.
        visits: dict[Any, list[list[float]]] = defaultdict(list)
        for key in missing * VISITS:
            visits[key].append(jobs[key]())
    for key, found in visits.items():
        timings[key] = [mean(times_s) for times_s in zip(*found, strict=True)]
        cache.store(key, timings[key])

    crowding = clock.crowding(kind.threads * cluster.size)
    ops = list(graph.ops)
    for key, block in zip(block_keys, blocks.values(), strict=True):
        analytic_s = [[computing_s(ops[index].passes[phase], kind) for index in block] for phase in range(3)]
        scales = [crowding * time_s / (sum(each) or 1.0) for time_s, each in zip(timings[key], analytic_s, strict=True)]
        for position, index in enumerate(block):
            ops[index] = _timed(
                ops[index], [scale * each[position] for scale, each in zip(scales, analytic_s, strict=True)]
            )
    parameters: dict[str, Parameter] = dict(graph.parameters)
    for name, key in update_keys.items():
        parameters[name] = replace(parameters[name], measured_update_s=crowding * timings[key][0])
    return replace(graph, ops=tuple(ops), parameters=parameters)


def _timed(op: Op, times_s: Sequence[float]) -> Op:
    forward, backward, weight = (replace(work, measured_s=s) for work, s in zip(op.passes, times_s, strict=True))
    return replace(op, forward=forward, backward=backward, weight=weight)


@contextmanager
def _undisturbed(threads: int, device: torch.device) -> Iterator[None]:
    """Gives torch the threads of one rank, and afterwards its own threads and random state back."""
    before = torch.get_num_threads()
    torch.set_num_threads(threads if device.type == "cpu" else before)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(before)
