"""The performance model's terms for parameters, gradients and optimizer state: memory, updates and collectives."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, NamedTuple, Self

from shardwright.core.cluster import Cluster, Device, Link
from shardwright.core.graph import Graph, Parameter
from shardwright.core.mesh import Mesh
from shardwright.core.placement import REPLICATE, Shard
from shardwright.core.schedule import Collective
from shardwright.core.state_sharding import REPLICATED, StateSharding
from shardwright.core.workload import Workload
from shardwright.cost import optimizer
from shardwright.cost.time import bucket_s, overlap_slowdown, step_overhead_s
from shardwright.pipeline.collective_buckets import MESSAGE_BYTES, Buckets, ParameterLayout, by_mesh
from shardwright.pipeline.process_groups import Connections
from shardwright.pipeline.recompute_segments import Segment
from shardwright.pipeline.sharded_state import (
    GatheredSizes,
    as_shard,
    gathered_sizes,
    sent_bytes,
    shared_or_changed,
    whole_bytes,
    without_saved_casts,
)


class Resident(NamedTuple):
    """What a device holds whatever it runs, and its optimizer step."""

    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    batch_bytes: int
    nccl_bytes: int
    update_scratch_bytes: int  # for the optimizer's temporaries, or for a collective's copies before them
    update_s: float
    trained_bytes: int  # of the weights that have gradients
    gathered_bytes: tuple[int, int] = (0, 0)  # under FSDP, the weights and the gradients that are whole in all passes

    @property
    def size_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes + self.batch_bytes + self.nccl_bytes


class DataParallel(NamedTuple):
    """The replicas of the whole pipeline."""

    size: int
    links: dict[tuple[Mesh, str], Link]  # the slowest along `dp_replicate` and `dp_shard` of each state mesh
    sharding: StateSharding = REPLICATED


@dataclass(frozen=True, eq=False)
class ModelStateCosts:
    """`graph` describes one microbatch, and `cluster` one replica's devices."""

    graph: Graph
    cluster: Cluster
    workload: Workload
    microbatch: int
    data_parallel: DataParallel | None = None
    _known: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def on_mesh(
        cls, graph: Graph, cluster: Cluster, workload: Workload, microbatch: int, mesh: Mesh, sharding: StateSharding
    ) -> Self:
        """From the whole cluster."""
        links = {
            (axes, axis): cluster.link_among(axes[axis], axes.stride(axis))
            for axes in (sharding.divide(mesh), sharding.divide_experts(mesh, graph.ep))
            for axis in ("dp_replicate", "dp_shard")
        }
        replicas = DataParallel(mesh.dp, links, sharding) if mesh.replicas * graph.ep > 1 else None
        graph = without_saved_casts(graph) if sharding.is_full else graph
        return cls(graph, cluster.along_pipeline(mesh.stride("pp")), workload, microbatch, replicas)

    @cached_property
    def mesh(self) -> Mesh:
        dp = self.data_parallel.size if self.data_parallel else 1
        return Mesh(pp=self.cluster.size, dp=dp, cp=self.graph.cp, tp=self.graph.tp)

    @property
    def microbatches(self) -> int:
        return self.workload.microbatches(self.microbatch, self.mesh.dp)

    @property
    def accumulates(self) -> bool:
        """Whether a step may have several microbatches. If rows have real lengths, long ones can take one more."""
        unpadding = self.graph.unpadding
        varies = unpadding and unpadding.enabled and 0 < unpadding.mean.tokens < unpadding.mean.positions - 1
        return self.microbatches > 1 or bool(varies)

    @property
    def sharding(self) -> StateSharding:
        return self.data_parallel.sharding if self.data_parallel else REPLICATED

    @cached_property
    def state_mesh(self) -> Mesh:
        return self.sharding.divide(self.mesh)

    def state_shards(self, name: str) -> int:
        """The parts into which the optimizer's state and work are split."""
        return self.layouts[name].mesh["dp_shard"]

    def with_axes(self, connections: Connections) -> Connections:
        return connections.with_axes(self.mesh, self.graph.ep, self.sharding)

    @property
    def hides_collectives(self) -> bool:
        """A GPU computes while they run. A CPU does their work itself."""
        return self.cluster.platform != "cpu"

    @cached_property
    def slowdown(self) -> float:
        """Of the passes, while the replicas' collectives run beside them."""
        if self.data_parallel is None:
            return 0.0
        axis = "dp_shard" if self.state_mesh["dp_shard"] > 1 else "dp_replicate"
        link = next(link for (_, along), link in self.data_parallel.links.items() if along == axis)
        return overlap_slowdown(link, self.cluster.device(0))

    @cached_property
    def trained(self) -> set[str]:
        return {name for name, parameter in self.graph.parameters.items() if parameter.trained}

    @cached_property
    def layouts(self) -> dict[str, ParameterLayout]:
        """A frozen parameter has no update for ZeRO-1 to shard."""
        graph, expert_mesh = self.graph, self.sharding.divide_experts(self.mesh, self.graph.ep)

        def layout(name: str, each: Parameter) -> ParameterLayout:
            shard, mesh = graph.shards.get(name), self.state_mesh
            if each.experts and graph.ep > 1:
                shard, mesh = Shard(0, (each.experts,)), expert_mesh
            sharded = self.sharding.is_full or each.trained
            return ParameterLayout.of(name, each.shape, each.size_bytes, shard, sharded, mesh, self.cluster.platform)

        return {name: layout(name, each) for name, each in graph.parameters.items()}

    @cached_property
    def shards(self) -> dict[str, Parameter]:
        """What a device keeps of each parameter under FSDP."""
        kinds, parameters = cache(as_shard), self.graph.parameters.items()
        return {name: kinds(each, self.layouts[name].dp, self.state_shards(name)) for name, each in parameters}

    def whole_parameters(self, blocks: Iterable[Iterable[int]]) -> frozenset[str]:
        """Those that FSDP does not gather block by block, on a device that runs these blocks."""
        if not self.sharding.is_full:
            return frozenset()
        unsharded = (name for name, layout in self.layouts.items() if layout.dp == REPLICATE)
        return frozenset(shared_or_changed(self.graph, blocks).union(unsharded))

    def gathered_sizes(self, segment: Segment, whole: frozenset[str]) -> GatheredSizes:
        key = segment.ops, segment.recomputed, whole
        if key not in self._known:
            self._known[key] = gathered_sizes(self.graph, segment, whole, self.layouts, self.shards)
        return self._known[key]

    def updates_s(self, device: Device) -> dict[str, float]:
        """Of each parameter."""
        if ("updates", device) not in self._known:
            is_split = self.graph.tp * self.graph.ep > 1
            update_s = cache(
                lambda each, parts: optimizer.update_s(each, self.workload.optimizer, device, parts, is_split)
            )
            parameters = self.graph.parameters.items()
            self._known["updates", device] = {
                name: update_s(each, self.state_shards(name)) for name, each in parameters
            }
        return self._known["updates", device]

    def resident_bytes(self, name: str) -> int:
        if self.sharding.is_full:
            return optimizer.resident_bytes(self.shards[name], self.workload.optimizer)
        return optimizer.resident_bytes(self.graph.parameters[name], self.workload.optimizer, self.state_shards(name))

    def resident(self, names: Sequence[str], device: Device, nccl_bytes: int, whole: Collection[str] = ()) -> Resident:
        """Of a device that holds these parameters. Under FSDP, those in `whole` stay gathered during the passes."""
        graph, work, updates_s, is_full = self.graph, self.workload, self.updates_s(device), self.sharding.is_full
        held = self.shards if is_full else graph.parameters
        parameters, by_parts = [held[name] for name in names], defaultdict[int, list[Parameter]](list)
        for name in names:
            by_parts[1 if is_full else self.state_shards(name)].append(held[name])
        trained_bytes = sum(parameter.size_bytes for parameter in parameters if parameter.trained)
        gradient_bytes = sum(map(optimizer.gradient_bytes, parameters))
        scratch_bytes = sum(
            optimizer.update_bytes(own, work.optimizer, device.platform, parts) for parts, own in by_parts.items()
        )
        if is_full and not self.accumulates:  # a shard of a 16-bit gradient is final as soon as it exists
            gradient_bytes, scratch_bytes = (
                trained_bytes,
                optimizer.scratch_bytes(parameters, work.optimizer, device.platform),
            )
        reduced_last = [name for name in names if name in whole or not is_full] if self.data_parallel else []
        gathered = whole_bytes(graph, [name for name in reduced_last if is_full], held)
        # A ZeRO-1 shard of columns has memory of its own.
        columns = (name for name in names if isinstance(dp := self.layouts[name].dp, Shard) and dp.dim and not is_full)
        other_bytes = graph.buffer_bytes + sum(held[name].size_bytes // self.state_shards(name) for name in columns)
        return Resident(
            sum(parameter.size_bytes + parameter.cast_bytes for parameter in parameters) + other_bytes,
            gradient_bytes,
            sum(
                sum(optimizer.state_bytes(each, work.optimizer) for each in own) // parts
                for parts, own in by_parts.items()
            ),
            work.batch * graph.example_bytes // self.mesh.dp,
            nccl_bytes,
            max(scratch_bytes, sum(gathered) + self._staging_bytes(reduced_last)),
            sum(updates_s[name] for name in names) + step_overhead_s(device),
            trained_bytes,
            gathered,
        )

    def _staging_bytes(self, names: Sequence[str]) -> int:
        """The most that one message's copies of its gradients take."""
        pairs = [(self.layouts[name], optimizer.gradient_bytes(self.graph.parameters[name])) for name in names]
        small = [(layout, size_bytes) for layout, size_bytes in pairs if layout.block is None]
        shared_bytes = min(sum(size_bytes for _, size_bytes in small), MESSAGE_BYTES)
        copies = 1 + max((layout.staging_copies for layout, _ in small), default=0)
        return int(max([copies * shared_bytes, *(size_bytes * layout.staging_copies for layout, size_bytes in pairs)]))

    def buckets(
        self, parameters: Sequence[Sequence[str]], placement: Sequence[int], overlap: bool, whole: Collection[str]
    ) -> Buckets:
        """For stages with these parameters. Under FSDP, only those in `whole` are not left to the blocks."""
        by_block = self.graph.parameters.keys() - whole if self.sharding.is_full else ()
        overlap = overlap and self.hides_collectives and not self.sharding.is_full
        return Buckets(self.layouts, self.trained, parameters, placement, overlap, by_block)

    def bucket_bytes(self, bucket: Collective) -> int:
        parameters = [self.graph.parameters[name] for name in bucket.parameters]
        if bucket.kind == "all-gather":
            return sum(sent_bytes(each) if self.sharding.is_full else each.size_bytes for each in parameters)
        total_bytes = sum(map(optimizer.gradient_bytes, parameters))
        return total_bytes if bucket.axis == "dp_shard" else total_bytes // self.state_shards(bucket.parameters[0])

    def collective_s(self, bucket: Collective) -> float:
        if bucket not in self._known:
            self._known[bucket] = sum(self._collective_s(*each) for each in by_mesh(bucket, self.layouts).items())
        return self._known[bucket]

    def _collective_s(self, mesh: Mesh, bucket: Collective) -> float:
        cluster, link = self.cluster, self.cluster.link(*bucket.devices)
        if self.data_parallel and self.data_parallel.links.get((mesh, bucket.axis), link) != cluster.within_node:
            link = self.data_parallel.links.get((mesh, bucket.axis), link)
        messages = len({self.layouts[name].block and name for name in bucket.parameters})  # small ones share one
        ranks, device = mesh[bucket.axis] * len(bucket.devices), cluster.device(bucket.devices[0])
        return bucket_s(bucket.kind, self.bucket_bytes(bucket), messages, ranks, link, device)
