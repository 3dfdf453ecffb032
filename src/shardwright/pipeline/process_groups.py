"""Who talks to whom under a plan. The planner budgets memory for these connections, and the runtime opens them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from shardwright.core.cluster import Cluster
from shardwright.core.plan import Plan
from shardwright.cost.nccl_memory import nccl_bytes

Pair = tuple[int, int]


@dataclass(frozen=True)
class Connections:
    """Between the devices along a pipeline. Each also has a group of its replicas, and a tensor-parallel group."""

    pp: int
    dp: int
    tp: int
    pairs: tuple[Pair, ...]  # of point-to-point peers, which join all the devices
    ties: tuple[
        tuple[int, ...], ...
    ] = ()  # the devices that hold one parameter, which form a group with their replicas

    @staticmethod
    def of(pp: int, dp: int, tp: int, flows: Iterable[Pair], holders: Iterable[Collection[int]]) -> "Connections":
        """`flows` has the devices at the ends of each transfer, and `holders` those of each parameter."""
        pairs = {(min(ends), max(ends)) for ends in flows if ends[0] != ends[1]}
        # The loss must also reach a device that exchanges nothing with the rest.
        while apart := set(range(1, pp)) - {child for _, child in _spanning_tree(pairs, 0)}:
            pairs.add((min(apart) - 1, min(apart)))
        ties = {tuple(sorted(devices)) for devices in holders if len(devices) > 1}
        return Connections(pp, dp, tp, tuple(sorted(pairs)), tuple(sorted(ties)))

    @staticmethod
    def planned(plan: Plan) -> "Connections":
        placement = {number: stage.device for number, stage in enumerate(plan.stages)}
        # An edit may have removed stages that the flows still name.
        flows = [(placement.get(flow.source, 0), placement.get(flow.target, 0)) for flow in plan.flows]
        holders: dict[str, set[int]] = {}
        for stage in plan.stages:
            for name in stage.parameters:
                holders.setdefault(name, set()).add(stage.device)
        return Connections.of(plan.pp, plan.dp, plan.tp, flows, holders.values())

    @staticmethod
    def chain(pp: int, dp: int = 1, tp: int = 1) -> "Connections":
        """The fewest that a layout can have: each device with its neighbours, and no ties."""
        return Connections(pp, dp, tp, tuple(pairwise(range(pp))))

    def peers(self, device: int) -> list[int]:
        """In the order of `pairs`, in which both ends of each can meet."""
        return [one if other == device else other for one, other in self.pairs if device in (one, other)]

    def groups(self, device: int) -> int:
        """How many the device is in. Without replicas, a tie of all the devices uses the pipeline's own."""
        ties = sum(device in tie for tie in self.ties if self.dp > 1 or len(tie) < self.pp)
        return ties + sum(degree > 1 for degree in (self.pp, self.dp, self.tp))

    def nccl_bytes(self, device: int, cluster: Cluster) -> int:
        return nccl_bytes(cluster, self.groups(device), len(self.peers(device)))

    def tree(self, root: int) -> list[Pair]:
        """A way from `root` to every other device, as pairs of a parent and a child. Parents are reached first."""
        if root not in self._trees:
            self._trees[root] = _spanning_tree(self.pairs, root)
        return self._trees[root]

    @cached_property
    def _trees(self) -> dict[int, list[Pair]]:
        return {}


def _spanning_tree(pairs: Iterable[Pair], root: int) -> list[Pair]:
    neighbours: dict[int, list[int]] = {}
    for one, other in pairs:
        neighbours.setdefault(one, []).append(other)
        neighbours.setdefault(other, []).append(one)
    tree, queue, reached = [], [root], {root}
    for parent in queue:
        for child in neighbours.get(parent, ()):
            if child not in reached:
                tree.append((parent, child))
                queue.append(child)
                reached.add(child)
    return tree
