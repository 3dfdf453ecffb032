"""Holds a job on gloo to NCCL's rules: there are no tags, and any call may block until all its ranks have made it.

Each rank notes its calls, and afterwards they are replayed under those rules. It needs no GPU, and cannot hang.
"""

import inspect
from collections import deque
from contextlib import contextmanager
from functools import wraps

GATHERS = "all_gather", "all_gather_into_tensor", "all_gather_single"
REDUCE_SCATTERS = "reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"
COLLECTIVES = "all_reduce", "broadcast", "all_to_all", "all_to_all_single", *GATHERS, *REDUCE_SCATTERS
CALLS = []  # this process's, since its job began


def note_calls():
    """Returns a list that gets this process's calls: the ranks that must make each, and what they must agree on."""
    import torch
    import torch.distributed as dist

    calls = CALLS

    def note(name, describe):
        call = getattr(dist, name)
        signature = inspect.signature(call)

        @wraps(call)
        def noting(*args, **kwargs):
            calls.append(describe(name, signature.bind(*args, **kwargs).arguments))
            return call(*args, **kwargs)

        setattr(dist, name, noting)

    def sizes(values):
        tensors = [value for value in values if torch.is_tensor(value)]
        assert all(tensor.is_contiguous() and tensor.dtype != torch.int16 for tensor in tensors)
        return [tensor.nbytes for tensor in tensors]

    def collective(name, arguments):
        group = arguments.get("group") or dist.group.WORLD
        agreed = sizes(arguments.values())
        if arguments.get("input_split_sizes"):  # each pair of ranks has its own number of rows
            agreed = arguments["input"].shape[1:], arguments["input"].dtype
        return dist.get_process_group_ranks(group), name, group.group_name, agreed

    def transfer(name, arguments):
        first, *_ = ops = arguments["p2p_op_list"]
        assert {(op.op, op.peer) for op in ops} == {(first.op, first.peer)}
        ends = [dist.get_rank(), first.peer] if first.op is dist.isend else [first.peer, dist.get_rank()]
        return ends, "transfer", first.group.group_name, sizes(op.tensor for op in ops)

    for name in *COLLECTIVES, "all_gather_object", "destroy_process_group":
        if hasattr(dist, name):
            note(name, collective)
    note("batch_isend_irecv", transfer)
    note("send_object_list", lambda name, arguments: ([dist.get_rank(), arguments["dst"]], "objects"))
    note("recv_object_list", lambda name, arguments: ([arguments["src"], dist.get_rank()], "objects"))
    note("new_group", lambda name, arguments: (list(range(dist.get_world_size())), name, arguments.get("ranks")))

    from shardwright.torch.collectives import AxisGroup
    from shardwright.torch.runtime.process_groups import Groups

    pairwise = AxisGroup._start_pairwise  # how gloo does what would be one call over NCCL

    def noting_pairwise(axis, kind, rows):
        calls.append(collective(f"{kind.replace('-', '_')}_single", {"group": axis.group, "rows": rows}))
        return pairwise(axis, kind, rows)

    AxisGroup._start_pairwise = noting_pairwise
    hang_up = Groups.hang_up
    Groups.hang_up = lambda groups: calls.append(None) or hang_up(groups)
    return calls


@contextmanager
def calls_made():
    """On a rank: a list that, after the block, has the calls that were made in it."""
    made, start = [], len(CALLS)
    yield made
    made += CALLS[start:]


def blocked(calls_by_rank):
    """Where each rank would wait for ever. A job in which a rank has hung up is not judged."""
    if any(None in calls for calls in calls_by_rank):
        return {}
    queues, moved = [deque(calls) for calls in calls_by_rank], True
    while moved:
        moved = False
        for queue in queues:
            while queue and all(queues[rank] and queues[rank][0] == queue[0] for rank in queue[0][0]):
                for rank in queue[0][0]:
                    queues[rank].popleft()
                moved = True
    return {rank: queue[0] for rank, queue in enumerate(queues) if queue}
