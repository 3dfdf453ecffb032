"""A plan's process groups and point-to-point peers. The planner budgets memory for them, and the runtime opens them."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise

from shardwright.core.cluster import Cluster
from shardwright.core.mesh import Mesh
from shardwright.core.plan import Plan
from shardwright.core.state_sharding import StateSharding
from shardwright.cost.nccl_memory import nccl_bytes

Pair = tuple[int, int]


@dataclass(frozen=True)
class Connections:
    """Between the devices along a pipeline. Each device is also in one group for each axis of the mesh."""

    mesh: Mesh  # with `dp` as `dp_replicate` and `dp_shard`
    pairs: tuple[Pair, ...]  # of point-to-point peers, which join all the devices
    ties: tuple[tuple[int, ...], ...] = ()  # the devices that hold one parameter form a group along `dp_replicate`
    cp: int = 1
    expert_mesh: Mesh | None = None

    @staticmethod
    def of(mesh: Mesh, flows: Iterable[Pair], held: Iterable[tuple[int, Iterable[str]]]) -> "Connections":
        """`flows` has the devices at the ends of each transfer, and `held` devices with their parameters."""
        pairs = {(min(ends), max(ends)) for ends in flows if ends[0] != ends[1]}
        # The loss must also reach a device that exchanges nothing with the rest.
        while apart := set(range(1, mesh.pp)) - {child for _, child in _spanning_tree(tuple(pairs), 0)}:
            pairs.add((min(apart) - 1, min(apart)))
        holders: dict[str, set[int]] = defaultdict(set)
        for device, names in held:
            for name in names:
                holders[name].add(device)
        ties = {tuple(sorted(devices)) for devices in holders.values() if len(devices) > 1}
        return Connections(mesh, tuple(sorted(pairs)), tuple(sorted(ties)))

    @staticmethod
    def planned(plan: Plan) -> "Connections":
        placement = dict(enumerate(plan.placement))
        # An edit may have removed stages that the flows still name.
        flows = [(placement.get(flow.source, 0), placement.get(flow.target, 0)) for flow in plan.flows]
        held = ((stage.device, stage.parameters) for stage in plan.stages)
        sharding, mesh = plan.state_sharding, plan.mesh
        return Connections.of(sharding.divide(mesh), flows, held).with_axes(mesh, plan.ep, sharding)

    @staticmethod
    def chain(mesh: Mesh) -> "Connections":
        """The fewest that a mesh can have: each device with its neighbours, and no ties."""
        return Connections(mesh, tuple(pairwise(range(mesh.pp))))

    def with_axes(self, mesh: Mesh, ep: int, sharding: StateSharding) -> "Connections":
        """With the groups of context and expert parallelism."""
        return replace(self, cp=mesh.cp, expert_mesh=sharding.divide_experts(mesh, ep) if ep > 1 else None)

    @property
    def state_meshes(self) -> list[Mesh]:
        return [self.mesh, self.expert_mesh] if self.expert_mesh else [self.mesh]

    def peers(self, device: int) -> list[int]:
        """In the order of `pairs`, in which both ends of each can meet."""
        return [one if other == device else other for one, other in self.pairs if device in (one, other)]

    def groups(self, device: int) -> int:
        """How many the device is in. Without copies of the state, a tie of all the devices uses the pipeline's own."""
        ties = sum(
            device in tie for tie in self.ties if self.mesh.degree("dp_replicate") > 1 or len(tie) < self.mesh.pp
        )
        # Axes with the same stride and size have the same groups.
        axes = {(mesh.stride(axis), size) for mesh in self.state_meshes for axis, size in mesh.items()}
        return ties + sum(size > 1 for _, size in axes | {(self.mesh.tp, self.cp)})

    def nccl_bytes(self, device: int, cluster: Cluster) -> int:
        return nccl_bytes(cluster, self.groups(device), len(self.peers(device)))

    def tree(self, root: int) -> list[Pair]:
        """A way from `root` to every other device, as pairs of a parent and a child. Parents are reached first."""
        return _spanning_tree(self.pairs, root)


@lru_cache(maxsize=256)  # each step asks
def _spanning_tree(pairs: tuple[Pair, ...], root: int) -> list[Pair]:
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
