"""Joins the job under torchrun, and makes, aborts and destroys the process groups of each split."""

import atexit
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist

from shardwright.core.errors import RankError
from shardwright.core.mesh import Group
from shardwright.torch.collectives import AxisGroup
from shardwright.torch.runtime.object_all_gather import reporting_wait

Table = dict[tuple[str, Group], Any]  # by backend and members; `None` for a group without this rank

# NCCL chooses an algorithm by a message's size, and connects each algorithm when it first runs.
CONNECTING_BYTES = {"nccl": (2**6, 2**11, 2**16, 2**21, 2**26), "gloo": (2**6,)}

# For each job, the groups that its splits have made. They outlive a split, as they do in torch's own table.
_MADE: WeakKeyDictionary[Any, list[tuple[ref["Groups"], Table]]] = WeakKeyDictionary()


class Groups:
    """We talk in groups of our own, so that hanging up on a failure leaves the user's groups as they were."""

    def __init__(self, timeout: timedelta) -> None:
        self.timeout = timeout
        self.table: Table = {}
        if dist.is_initialized():
            _MADE.setdefault(dist.group.WORLD, []).append((ref(self), self.table))

    def make(self, backend: str, members: Group) -> Any:
        """Every rank, member or not, must make the same groups in the same order."""
        key = (backend, members)
        if key not in self.table and dist.is_initialized():
            group = dist.new_group(list(members), self.timeout, backend)
            self.table[key] = group if dist.get_rank() in members else None
        return self.table.get(key)

    def hang_up(self) -> None:
        """Whoever waits for this rank on the host gets an error at once."""
        own = [(*key, group) for key, group in self.table.items() if group is not None]
        for backend, members, group in own:
            # Gloo has no abort, but it closes all of a group's sockets when one receive times out.
            for peer in set(members) - {dist.get_rank()} if backend == "gloo" else ():
                with suppress(RuntimeError):
                    request: Any = dist.irecv(torch.empty(1, device="cpu"), peer, group, tag=1)
                    request.wait(timedelta(milliseconds=1))
        # All at once: an abort waits for the card, on which another group's kernel may be waiting for its own abort.
        with ThreadPoolExecutor(len(own) or 1) as pool:
            for backend, _, group in own:
                if backend == "nccl":
                    pool.submit(group.abort)


def connect_collectives(axis: AxisGroup, backend: str, has_shards: bool) -> None:
    """Runs each collective that the group will, so that NCCL takes its buffers before a step has filled the card."""
    dist.broadcast(torch.zeros(1, device=axis.wire), dist.get_process_group_ranks(axis.group)[0], axis.group)
    for size_bytes in CONNECTING_BYTES[backend]:
        rows = torch.zeros(axis.size, max(size_bytes // 4 // axis.size, 1), dtype=torch.float32, device=axis.wire)
        axis.start("all-reduce", rows)()
        if has_shards:
            axis.start("all-gather", rows)()
            axis.start("reduce-scatter", rows)()


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor. NCCL lacks several dtypes, such as int16."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def destroy_unused(share: Callable[[list[bool]], list[list[bool]]]) -> None:
    """Ends the groups of the splits that every rank has let go of. All ranks must call this together.

    NCCL may hang unless all of a group's ranks destroy it at the same point, so the garbage collector cannot do this.
    """
    made = _MADE.get(dist.group.WORLD, []) if dist.is_initialized() else []
    unused = list(map(all, zip(*share([owner() is None for owner, _ in made]), strict=True)))
    for position in reversed(range(len(made))):
        if unused[position]:
            for group in made.pop(position)[1].values():
                if group is not None:
                    dist.destroy_process_group(group)


def join_job(device: torch.device, timeout: timedelta) -> None:
    """torchrun keeps its store when it restarts the ranks, and the dead ranks' addresses in it can hang the new ones.

    So each attempt works under a name of its own.
    """
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    store.set_timeout(timeout)
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" and dist.is_nccl_available() else "gloo"
    with reporting_wait("parallelize", store, rank, size):
        attempt = fresh_name(dist.PrefixStore("shardwright", store), rank, size, timeout)
        dist.init_process_group(
            backend, store=dist.PrefixStore(attempt, store), rank=rank, world_size=size, timeout=timeout
        )
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def fresh_name(store: dist.Store, rank: int, size: int, timeout: timedelta) -> str:
    """Rank 0's random name. Each rank asks under its own, so no answer to a dead rank can be mistaken for its own."""
    own = secrets.token_hex(8)
    if rank:
        store.set(f"asks/{rank}", own)
        name = store.get(f"answer/{own}").decode()
        store.set(f"{name}/{rank}", "")
        return name
    waiting, deadline = list(range(1, size)), time.monotonic() + timeout.total_seconds()
    while waiting := [other for other in waiting if not store.check([f"{own}/{other}"])]:
        if time.monotonic() > deadline:
            raise RankError(f"Rank {waiting[0]} did not call parallelize within {timeout.total_seconds():.0f} s.")
        for other in waiting:
            if store.check([f"asks/{other}"]):
                store.set(f"answer/{store.get(f'asks/{other}').decode()}", own)
        time.sleep(0.02)
    return own
