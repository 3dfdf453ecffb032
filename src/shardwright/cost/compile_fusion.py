"""What `torch.compile` saves: a chain of elementwise ops and reductions becomes one pass over memory."""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby

from shardwright.core.graph import Graph, Work


def fuse(graph: Graph) -> Graph:
    """A chain reads what comes from outside it once, and writes only what is needed outside it.

    Its backward pass reads those inputs and the results' gradients, and writes the inputs' gradients. Memory is left
    as it is without compiling, which the compiler only lowers.
    """
    ops = list(graph.ops)
    users: dict[int, list[int]] = defaultdict(list)
    for index, op in enumerate(ops):
        for operand in op.inputs:
            users[operand].append(index)
    own = (index for index, op in enumerate(ops) if not op.rematerialized)
    for fusible, group in groupby(own, lambda index: ops[index].fusible):
        chain = list(group)
        working = [index for index in chain if fusible and not ops[index].view]
        if len(working) < 2:
            continue
        members = set(chain)
        read = {operand for index in chain for operand in ops[index].inputs} - members
        written = [index for index in chain if not members.issuperset(users[index])]
        moved_bytes = sum(ops[index].result_bytes for index in (*read, *written))
        # Masks and the results of reductions such as softmax are stored for the backward pass. The rest is redone.
        moved_bytes += sum(
            ops[i].saved_bytes + (ops[i].result_bytes if i in ops[i].saves and i not in written else 0) for i in chain
        )
        gradient_bytes = sum(ops[index].result_bytes for index in read if ops[index].differentiable)
        forward = _shrink([ops[index].forward for index in chain], moved_bytes)
        backward = _shrink([ops[index].backward for index in chain], moved_bytes + gradient_bytes)
        for index, forward_work, backward_work in zip(chain, forward, backward, strict=True):
            ops[index] = replace(ops[index], forward=forward_work, backward=backward_work)
    return replace(graph, ops=tuple(ops))


def _shrink(works: list[Work], moved_bytes: int) -> list[Work]:
    """One kernel that moves at most this much, shared out as the ops' traffic was."""
    share = min(moved_bytes / max(sum(work.moved_bytes for work in works), 1), 1.0)
    largest = max(range(len(works)), key=lambda at: works[at].moved_bytes)
    return [
        replace(work, moved_bytes=int(work.moved_bytes * share), kernels=min(work.kernels, int(at == largest)))
        for at, work in enumerate(works)
    ]
