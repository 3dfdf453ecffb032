"""This rank's place in the mesh, its groups, and the meetings by which a failure on one rank reaches all."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from shardwright.core.errors import InputError, RankError
from shardwright.core.mesh import Group, Mesh
from shardwright.pipeline.process_groups import Connections
from shardwright.torch.collectives import AxisGroup
from shardwright.torch.runtime.failure_diagnosis import LostPeerError, cause, is_lost_touch
from shardwright.torch.runtime.object_all_gather import ObjectAllGather, reporting_wait
from shardwright.torch.runtime.process_groups import Groups, as_bytes, connect_collectives, destroy_unused, join_job

T = TypeVar("T")
HOST = torch.device("cpu")
_FAILURE_KEY = "shardwright/failure"
_LATER_MEETING = "something else"


@dataclass
class Meeting:
    """A rank sets its `note` inside the block, and finds every rank's `notes` after it."""

    note: Any = None
    notes: Sequence[Any] = ()


def card_of(device: torch.device) -> tuple[str | None, str] | None:
    """What NCCL knows a GPU by. It takes ranks with different `NCCL_HOSTID`s to be on different machines."""
    if device.type != "cuda":
        return None
    return os.environ.get("NCCL_HOSTID"), str(torch.cuda.get_device_properties(device).uuid)


def backend_for(cards: Sequence[object]) -> str:
    """NCCL refuses two ranks on one card."""
    return "nccl" if None not in cards and len(set(cards)) == len(cards) and dist.is_nccl_available() else "gloo"


class Ranks:
    """Small facts go over gloo on the host. Tensors go over NCCL if every rank has a GPU to itself, else over gloo.

    NCCL ignores tags, and any of its calls may block the card until the other ends have made theirs. So all calls, in
    all groups, must follow one order that every rank shares. The tests replay each job's calls to hold that.
    """

    connections: Connections  # once connected

    def __init__(self, device: torch.device, mesh: Mesh | None, timeout_s: float) -> None:
        """Without a mesh, the job is one pipeline."""
        if not 0 < timeout_s < 1e9:
            raise InputError(f"timeout_s must be a positive, finite number of seconds, not {timeout_s}.")
        # Giving up takes time too, which must fit within the timeout.
        self.asking_s = min(2.0, timeout_s / 20)
        timeout = timedelta(seconds=timeout_s - 2 * self.asking_s)
        if not dist.is_initialized() and "WORLD_SIZE" in os.environ:
            join_job(device, timedelta(seconds=timeout_s))
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.everyone = tuple(range(self.size))
        self.lay_out(mesh or Mesh(pp=self.size))
        self.tp_group = self.cp_group = self.ep_group = AxisGroup()
        self._along: dict[tuple[Mesh, str, tuple[int, ...]], AxisGroup] = {}
        self.groups = Groups(timeout)
        self.failure: str | None = None
        self.backend = "gloo"
        world: Any = dist.group.WORLD
        with reporting_wait("parallelize", world.get_group_store(), self.rank, self.size) if world else nullcontext():
            self.control = self._make_group(self.everyone)
        self._objects = ObjectAllGather(self.control, self.size)
        destroy_unused(self.share)
        self.backend = backend_for(self.share(card_of(device)))
        self.wire = device if self.backend == "nccl" else HOST

    def lay_out(self, mesh: Mesh) -> None:
        """Before `connect`."""
        self.mesh = mesh
        self.pp_rank, self.dp_rank, self.tp_rank = (mesh.coordinate(self.rank, axis) for axis in ("pp", "dp", "tp"))
        self.pp_ranks, self.dp_ranks, self.tp_ranks = (mesh.group(self.rank, axis) for axis in ("pp", "dp", "tp"))
        self.stage_ranks = mesh.group(self.rank, "cp", "tp")  # they run this stage of this replica together
        self.replica_ranks = mesh.group(self.rank, "pp", "cp", "tp")

    def connect(self, connections: Connections) -> None:
        """Makes every group that tensors travel in, and opens every connection. The job must have that layout.

        No group is made anywhere else, so all ranks make the same ones in the same order.
        """
        self.connections, mesh = connections, connections.mesh
        has_shards: dict[Group, bool] = {}  # each group that has collectives, and whether it holds shards
        for own in connections.state_meshes:
            ties = [members for tie in connections.ties for members in own.groups("dp_replicate", pp=tie)]
            has_shards |= {members: has_shards.get(members, False) for members in own.groups("dp_replicate") + ties}
            has_shards |= dict.fromkeys(own.groups("tp") + own.groups("dp_shard"), True)
        has_shards |= dict.fromkeys(self.mesh.groups("cp"), True)
        for members in *has_shards, *mesh.groups("pp"):
            if len(members) > 1:
                self._make_group(members)
        for members in has_shards:
            if len(members) > 1 and self.rank in members:
                connect_collectives(self.axis_group(members), self.backend, has_shards[members])
        message = torch.zeros(1, device=self.wire)  # NCCL connects all of a peer's channels for any size, but one way
        for peer in connections.peers(self.pp_rank):
            for call in (dist.isend, dist.irecv) if self.pp_rank < peer else (dist.irecv, dist.isend):
                for request in self.post(call, [message], self.pp_ranks[peer]):
                    request.wait()
        self.tp_group, self.cp_group = (self.axis_group(self.mesh.group(self.rank, axis)) for axis in ("tp", "cp"))
        if connections.expert_mesh:
            self.ep_group = self.along(connections.expert_mesh, "tp")

    def along(self, mesh: Mesh, axis: str, devices: tuple[int, ...] = ()) -> AxisGroup:
        """The ranks that differ from this one only along the axis, here or at these places along the pipeline."""
        if (key := (mesh, axis, devices)) not in self._along:
            self._along[key] = self.axis_group(mesh.group(self.rank, axis, pp=devices or (self.pp_rank,)))
        return self._along[key]

    def axis_group(self, members: Group) -> AxisGroup:
        group = self.group(members) if len(members) > 1 else None
        return AxisGroup(len(members), members.index(self.rank), group, self.wire)

    def group(self, members: Group) -> Any:
        """One that `connect` has made."""
        return self.groups.table[self.backend, members]

    def _make_group(self, members: Group) -> Any:
        return self.groups.make(self.backend, members)

    def share(self, item: T, recurring: bool = False) -> list[T]:
        """Every rank's item. It pickles, and takes one collective on the host if the items are small or `recurring`."""
        return self._objects.exchange(item, recurring)

    def send(self, item: Any, peer: int) -> None:
        """Pickled, on the host. It waits for the peer to `receive` it."""
        dist.send_object_list([item], peer, self.control, HOST)

    def receive(self, peer: int) -> Any:
        dist.recv_object_list(items := [None], peer, self.control, HOST)
        return items[0]

    def gather(self, numbers: Sequence[float]) -> torch.Tensor:
        """Every rank's numbers, a row each, on the host."""
        return torch.tensor(self.share(list(numbers)), dtype=torch.float64, device=HOST)

    def sendable(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().resolve_conj().resolve_neg().contiguous().to(self.wire)

    def post(self, call: Callable[..., Any], tensors: Sequence[torch.Tensor], peer: int) -> list[Any]:
        """Starts `dist.isend` or `dist.irecv` of contiguous tensors on the wire. Keep them until the requests end.

        They go as a batch. For single calls NCCL would connect each pair of ranks anew, in memory that no plan counts.
        """
        group = self.group(self.pp_ranks)
        calls = [dist.P2POp(call, as_bytes(tensor), peer, group) for tensor in tensors if tensor.numel()]
        return dist.batch_isend_irecv(calls) if calls else []

    @contextmanager
    def meeting(self, call: str) -> Iterator[Meeting]:
        """Around work that does not communicate. After it, the ranks exchange their notes in one collective.

        If they are in different calls, or the work raised on any of them, all raise, and they stay in step.
        Each public call begins with a meeting.
        """
        self._require_running()
        meeting, failure = Meeting(), None
        try:
            yield meeting
        except Exception as error:
            failure = error
        with self.connected():
            own = call, failure and cause(failure), meeting.note
            calls, causes, meeting.notes = zip(*self._meet(call, own), strict=True)
        for rank, other in enumerate(calls):
            if other != calls[0]:
                raise RankError(
                    f"Rank 0 called {calls[0]}, and rank {rank} {other}. Make the same calls on every rank."
                )
        if failure:
            raise failure
        for rank, its in enumerate(causes):
            if its:
                raise RankError(f"Rank {rank} failed: {its}")

    def _meet(self, call: str, own: T) -> list[T]:
        if call == _LATER_MEETING:
            return self.share(own, recurring=True)
        self._objects.call = call
        try:
            return self.share(own, recurring=True)
        except RuntimeError as error:
            if not is_lost_touch(error):
                raise
            other = f"rank {1 - self.rank}" if self.size == 2 else "another rank"
            raise LostPeerError(
                f"Rank {self.rank} called {call}, and lost touch with {other}, which ended, died or timed out without "
                f"calling it. Make the same calls on every rank. {cause(error)}"
            ) from error

    def require_same_call(self, call: str) -> None:
        with self.meeting(call):
            pass

    def all_or_none(self) -> AbstractContextManager[Meeting]:
        """A later meeting of a call that the ranks have agreed on."""
        return self.meeting(_LATER_MEETING)

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Around work that communicates. If it raises, this rank hangs up, so that no other waits for it."""
        self._require_running()
        try:
            yield
        except BaseException as error:
            if self.size == 1 or self.failure:
                raise
            self.failure = own = f"Rank {self.rank} failed: {cause(error)}"
            if is_lost_touch(error):
                self.failure = f"Rank {self.rank} lost touch with another rank, which died or timed out. {cause(error)}"
            if isinstance(error, LostPeerError):
                self.failure = str(error)
            self._agree_on_cause()
            self.groups.hang_up()
            if self.failure == own:
                raise
            raise RankError(self.failure) from error

    def _require_running(self) -> None:
        if self.failure:
            raise RankError(f"This split has stopped. {self.failure} Call parallelize again on every rank.")

    def _agree_on_cause(self) -> None:
        """The first failure is everybody's. The store may have gone with its rank, or be out of reach."""

        def ask(own: str) -> None:
            with suppress(RuntimeError):
                self.failure = self.control.get_group_store().compare_set(_FAILURE_KEY, "", own).decode()

        asking = threading.Thread(target=ask, args=(self.failure,), daemon=True)
        asking.start()
        asking.join(self.asking_s)
