"""The processes of one split: who is where, how they compare notes, and how a failure reaches all of them."""

import os
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwright.core.errors import InputError, RankError, summary
from shardwright.torch.runtime.groups import Groups, destroy_unused
from shardwright.torch.runtime.joining import join_job
from shardwright.torch.team import Team

T = TypeVar("T")
_FAILURE_KEY = "shardwright/failure"


class LostPeerError(RankError):
    """A transfer failed, and we know whose."""


def is_lost_touch(error: BaseException) -> bool:
    return "gloo/transport" in str(error) or isinstance(error, dist.DistError)


class Ranks:
    """Small facts go over gloo on the host. Tensors go over NCCL if every rank has a GPU to itself, else over gloo.

    NCCL ignores tags, and any of its calls may block the card until the other ends have made theirs. So all calls, in
    all groups, must follow one order that every rank shares. The tests replay each job's calls to hold that.
    """

    def __init__(self, device: torch.device, replicas: int, parts: int, timeout_s: float) -> None:
        if not 0 < timeout_s < 1e9:
            raise InputError(f"timeout_s must be a positive, finite number of seconds, not {timeout_s}.")
        # Giving up takes time too, which must fit within the timeout.
        self.asking_s = min(2.0, timeout_s / 20)
        timeout = timedelta(seconds=timeout_s - 2 * self.asking_s)
        if not dist.is_initialized() and "WORLD_SIZE" in os.environ:
            join_job(device, timedelta(seconds=timeout_s))
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.everyone = tuple(range(self.size))
        # Ranks that have the most to send to each other are neighbours: first a team, and then its replicas.
        self.parts, self.part = parts, self.rank % parts
        self.replicas, (self.device, self.replica) = replicas, divmod(self.rank // parts, replicas)
        self.twins = self.on_devices([self.device])
        self.mates = tuple(range(self.rank - self.part, self.rank - self.part + parts))
        self.lane = self.everyone[self.part :: parts]  # all that have the same part of their layers
        self.team = Team(1)
        self.groups = Groups(timeout)
        self.failure: str | None = None
        self.backend, self.wire = "gloo", torch.device("cpu")
        self.control = self.group(self.everyone)
        destroy_unused(self.share)
        cards = self.share(str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None)
        if None not in cards and len(set(cards)) == self.size and dist.is_nccl_available():
            self.backend, self.wire = "nccl", device
        self.data = self.group(self.everyone)

    def rank_of(self, device: int, replica: int | None = None) -> int:
        """The rank with this one's part at a device along the pipeline, by default in this one's replica."""
        return (device * self.replicas + (self.replica if replica is None else replica)) * self.parts + self.part

    def on_devices(self, devices: Iterable[int], part: int | None = None) -> tuple[int, ...]:
        shift = 0 if part is None else part - self.part
        return tuple(self.rank_of(at, replica) + shift for at in sorted(devices) for replica in range(self.replicas))

    def form_teams(self) -> None:
        """Once it is known that the job has the plan's size."""
        if self.parts > 1:
            for first in range(0, self.size, self.parts):
                self.group(self.everyone[first : first + self.parts])
            self.team = Team(self.parts, self.part, self.group(self.mates), self.wire)

    def group(self, members: tuple[int, ...]) -> Any:
        """For tensors. Every rank, member or not, must first ask for the same groups in the same order."""
        return self.groups.get(self.backend, members, self.wire)

    def share(self, item: T) -> list[T]:
        """Every rank's item. For setting up and for errors: it pickles."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item, self.control)
        return items

    def gather(self, numbers: Sequence[float]) -> torch.Tensor:
        """Every rank's numbers, a row each."""
        row = torch.tensor(numbers, dtype=torch.float64, device="cpu")
        rows = [row.clone() for _ in self.everyone]
        if self.size > 1:
            dist.all_gather(rows, row, self.control)
        return torch.stack(rows)

    def require_same_call(self, name: str) -> None:
        """Gloo aborts the process if messages differ in size, so each public call begins with this one."""
        with self.connected():
            names = self.share(name) if len(self.gather([zlib.crc32(name.encode())]).unique()) > 1 else []
        for rank, other in enumerate(names):
            if other != names[0]:
                raise RankError(
                    f"Rank 0 called {names[0]}, and rank {rank} {other}. Make the same calls on every rank."
                )

    def sendable(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().resolve_conj().resolve_neg().contiguous().to(self.wire)

    def post(self, call: Callable[..., Any], tensors: Sequence[torch.Tensor], peer: int) -> list[Any]:
        """Starts `dist.isend` or `dist.irecv` of contiguous tensors on the wire. Keep them until the requests end.

        They go as a batch. For single calls NCCL would connect each pair of ranks anew, in memory that no plan counts.
        """
        calls = [dist.P2POp(call, _as_bytes(tensor), peer, self.data) for tensor in tensors if tensor.numel()]
        return dist.batch_isend_irecv(calls) if calls else []

    def copy(self, tensor: torch.Tensor, source: int, targets: Sequence[int]) -> None:
        """Overwrites the targets' tensor with the source's."""
        receives = self.rank != source
        if not tensor.numel() or set(targets) == {source} or (receives and self.rank not in targets):
            return
        values = torch.empty(tensor.shape, dtype=tensor.dtype, device=self.wire) if receives else self.sendable(tensor)
        group = self.groups.table.get((self.backend, tuple(targets))) if source in targets else None
        if group is not None and len(targets) > 2:
            dist.broadcast(_as_bytes(values), source, group)
        else:
            for peer in [source] if receives else sorted(set(targets) - {source}):
                for request in self.post(dist.irecv if receives else dist.isend, [values], peer):
                    request.wait()
        # An expanded buffer cannot be written, and need not be.
        if receives and (all(tensor.stride()) or not torch.equal(tensor, values.to(tensor.device))):
            # Through `data`: batch norm has saved its statistics for any batch in flight, but will not read them.
            tensor.data.copy_(values)

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """Around work that does not communicate. If it raises on any rank, it raises on all, and they stay in step."""
        failure = None
        try:
            yield
        except Exception as error:
            failure = error
        with self.connected():
            failed = bool(self.gather([failure is not None]).any())
            causes = self.share(failure and summary(failure)) if failed else []
        if failure:
            raise failure
        for rank, cause in enumerate(causes):
            if cause:
                raise RankError(f"Rank {rank} failed: {cause}")

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Around work that communicates. If it raises, this rank hangs up, so that no other waits for it."""
        if self.failure:
            raise RankError(f"This split has stopped. {self.failure} Call parallelize again on every rank.")
        try:
            yield
        except BaseException as error:
            if self.size == 1 or self.failure:
                raise
            self.failure = own = f"Rank {self.rank} failed: {summary(error)}"
            if is_lost_touch(error):
                self.failure = (
                    f"Rank {self.rank} lost touch with another rank, which died or timed out. {summary(error)}"
                )
            if isinstance(error, LostPeerError):
                self.failure = str(error)
            self._agree_on_cause()
            self.groups.hang_up()
            if self.failure == own:
                raise
            raise RankError(self.failure) from error

    def _agree_on_cause(self) -> None:
        """The first failure is everybody's. The store may have gone with its rank, or be out of reach."""

        def ask(own: str) -> None:
            with suppress(RuntimeError):
                self.failure = self.control.get_group_store().compare_set(_FAILURE_KEY, "", own).decode()

        asking = threading.Thread(target=ask, args=(self.failure,), daemon=True)
        asking.start()
        asking.join(self.asking_s)


def _as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor. NCCL lacks several dtypes, such as int16."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
