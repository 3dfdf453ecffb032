"""Moves tensors between ranks over the groups and peers that the plan already has.

Any other way would make NCCL open a connection, in memory that no plan counts.
"""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist

from shardwright.core.mesh import Group, Mesh
from shardwright.torch.runtime.process_groups import as_bytes
from shardwright.torch.runtime.rank_coordination import HOST, Ranks


def broadcast(ranks: Ranks, tensor: torch.Tensor, source: int, members: Group) -> None:
    """Overwrites the tensor of each of a group's members with the source's. Other ranks do nothing."""
    if ranks.rank not in members or len(members) == 1 or not tensor.numel():
        return
    values = ranks.sendable(tensor) if ranks.rank == source else _blank(tensor, ranks.wire)
    dist.broadcast(as_bytes(values), source, ranks.group(members))
    if ranks.rank != source:
        _overwrite(tensor, values)


def broadcast_to_replicas(ranks: Ranks, mesh: Mesh, tensor: torch.Tensor, source: int, devices: Iterable[int]) -> None:
    """From `source` to the ranks of all the replicas on these devices, within this rank's place along `tp`."""
    broadcast(ranks, tensor, source, mesh.group(source, "dp_shard"))
    source = mesh.moved(source, dp_shard=mesh.coordinate(ranks.rank, "dp_shard"))
    broadcast(ranks, tensor, source, mesh.group(source, "dp_replicate", pp=devices))


def relay(ranks: Ranks, tensor: torch.Tensor, source: int) -> None:
    """Overwrites the tensor on each device of this rank's pipeline with that of the device `source`."""
    for parent, child in ranks.connections.tree(source):
        if ranks.pp_rank == parent:
            _send(ranks, tensor, child)
        elif ranks.pp_rank == child:
            _overwrite(tensor, _receive(ranks, tensor, parent))


def gather_numbers(ranks: Ranks, number: torch.Tensor) -> torch.Tensor:
    """Every rank's number, bit for bit the same on all. Over NCCL it stays on the device, and the host does not wait.

    Each rank fills its own place in a row of zeros, so the rows' sum is exact in any order. They are summed towards
    the first device, which ends a step last, then over its replicas and parts, and the result is relayed back.
    """
    own = number.reshape(1).to(ranks.wire, torch.float64)
    row = torch.nn.functional.pad(own, (ranks.rank, ranks.size - ranks.rank - 1))
    for parent, child in reversed(ranks.connections.tree(0)):
        if ranks.pp_rank == child:
            _send(ranks, row, parent)
        elif ranks.pp_rank == parent:
            row += _receive(ranks, row, child)
    for axis in "tp", "dp_shard", "dp_replicate":
        members = ranks.connections.mesh.group(ranks.rank, axis)
        if ranks.pp_rank == 0 and len(members) > 1:
            dist.all_reduce(row, group=ranks.group(members))
    relay(ranks, row, 0)
    return row


def copy_on_host(ranks: Ranks, tensor: torch.Tensor, source: int, target: int) -> None:
    """Between any two ranks. It is slow, and serves only to set up."""
    if source == target or ranks.rank not in (source, target) or not tensor.numel():
        return
    if ranks.rank == source:
        dist.send(as_bytes(_blank(tensor, HOST).copy_(tensor.detach())), target, ranks.control)
    else:
        dist.recv(as_bytes(values := _blank(tensor, HOST)), source, ranks.control)
        _overwrite(tensor, values)


def _send(ranks: Ranks, tensor: torch.Tensor, device: int) -> None:
    values = ranks.sendable(tensor)
    _wait(ranks.post(dist.isend, [values], ranks.pp_ranks[device]))


def _receive(ranks: Ranks, like: torch.Tensor, device: int) -> torch.Tensor:
    values = _blank(like, ranks.wire)
    _wait(ranks.post(dist.irecv, [values], ranks.pp_ranks[device]))
    return values


def _wait(requests: Sequence[dist.Work]) -> None:
    for request in requests:
        request.wait()


def _blank(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    return torch.empty(like.shape, dtype=like.dtype, device=device)


def _overwrite(tensor: torch.Tensor, values: torch.Tensor) -> None:
    # An expanded buffer cannot be written, and need not be.
    if all(tensor.stride()) or not torch.equal(tensor, values.to(tensor.device)):
        # Through `data`: batch norm has saved its statistics for any batch in flight, but will not read them.
        tensor.data.copy_(values)
