"""A partition on its devices: all that the simulator needs which no schedule changes."""

from collections import defaultdict
from functools import cached_property
from typing import NamedTuple

from shardwright.core.schedule import ScheduleName, is_asynchronous
from shardwright.cost import optimizer
from shardwright.cost.time import collective_s, handling_s, replicas_s, step_overhead_s, transfer_s
from shardwright.pipeline.activation_checkpointing import Runs
from shardwright.pipeline.async_schedule import Rounds
from shardwright.pipeline.partition import Partition, held_parameters
from shardwright.pipeline.performance_model import PerformanceModel, StageCost
from shardwright.pipeline.process_groups import Connections

PREDICTING_PASSES = 15  # over memory of a weight's size, to work out Adam's next step


class Resident(NamedTuple):
    """What a device holds whatever it runs, and its optimizer step."""

    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    batch_bytes: int
    nccl_bytes: int
    update_scratch_bytes: int
    update_s: float
    trained_bytes: int  # of the weights that have gradients

    @property
    def size_bytes(self) -> int:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes + self.batch_bytes + self.nccl_bytes


class PartitionCosts:
    def __init__(self, problem: PerformanceModel, split: Partition) -> None:
        self.problem, self.split, self.placement = problem, split, split.placement
        graph, cluster = problem.graph, problem.cluster
        self.stages_on: list[list[int]] = [[] for _ in range(cluster.size)]
        for stage, device in enumerate(self.placement):
            self.stages_on[device].append(stage)
        self._held: dict[ScheduleName, list[Resident]] = {}
        self._costs: dict[tuple[int, Runs], StageCost] = {}
        self._sent = [split.sent(stage) for stage in range(len(self.placement))]

        # From one stage to another: values one way, and their gradients the other.
        self.traffic_bytes: dict[tuple[int, int], int] = {}
        self.traffic_s: dict[tuple[int, int], float] = {}
        self._handling_s = [[0.0, 0.0] for _ in self.placement]  # in each stage's forward and backward pass
        for (source, target), values in split.crossings.items():
            ends = self.placement[source], self.placement[target]
            gradients = [index for index in values if graph.ops[index].differentiable]
            for pair, indices in ((source, target), values), ((target, source), gradients):
                self.traffic_bytes[pair] = size_bytes = sum(graph.ops[index].result_bytes for index in indices)
                self.traffic_s[pair] = transfer_s(size_bytes, len(indices), cluster.link(*ends)) * (ends[0] != ends[1])
                for stage, device in zip((source, target), ends, strict=True) if ends[0] != ends[1] else ():
                    self._handling_s[stage][pair[0] > pair[1]] += handling_s(
                        size_bytes, len(indices), cluster.device(device)
                    )

        self.parameters = held_parameters(graph, split)
        held = [list(dict.fromkeys(n for stage in stages for n in self.parameters[stage])) for stages in self.stages_on]
        holders: dict[str, list[int]] = defaultdict(list)
        for device, names in enumerate(held):
            for name in names:
                holders[name].append(device)
        flows = [(self.placement[source], self.placement[target]) for source, target in split.crossings]
        self.connections = Connections.of(cluster.size, problem.dp, graph.tp, flows, holders.values())
        self.residents = [self._resident(device, names) for device, names in enumerate(held)]
        self.ties = [
            (group, self._tie_s(optimizer.gradient_bytes(graph.parameters[name]), group))
            for name, group in holders.items()
            if len(group) > 1 and graph.parameters[name].trained
        ]

    @cached_property
    def rounds(self) -> Rounds:
        return Rounds(self.placement, self.problem.microbatches)

    def held(self, schedule: ScheduleName) -> list[Resident]:
        if is_asynchronous(schedule) and schedule not in self._held:
            self._held[schedule] = self._held_asynchronously(schedule)
        return self._held.get(schedule, self.residents)

    def _held_asynchronously(self, schedule: ScheduleName) -> list[Resident]:
        """With old or predicted weights, and later batches' gradients."""
        problem, rounds, found = self.problem, self.rounds, []
        for index, (stages, own) in enumerate(zip(self.stages_on, self.residents, strict=True)):
            names = [
                {n for op in block for n in problem.graph.ops[op].parameters}
                for stage in stages
                for block in problem.blocks(self.split.ops[stage])
            ]
            if schedule == "async":  # each batch in flight also has its own casts
                casts = sum(problem.graph.parameters[name].cast_bytes for name in set().union(*names))
                extra_bytes, copies = rounds.staleness * (own.trained_bytes + casts), 2
            else:  # a block's predicted weights, and a temporary, at each pass
                extra_bytes = 2 * max(sum(problem.graph.parameters[name].size_bytes for name in each) for each in names)
                copies = 2 * problem.microbatches * PREDICTING_PASSES
            found.append(
                own._replace(
                    weight_bytes=own.weight_bytes + extra_bytes,
                    gradient_bytes=own.gradient_bytes * (1 + max(map(rounds.early_gradients, stages))),
                    update_s=own.update_s
                    + copies * own.trained_bytes / problem.cluster.device(index).memory_bytes_per_s,
                )
            )
        return found

    def _tie_s(self, size_bytes: int, devices: list[int]) -> float:
        """One sum, over the devices and all their replicas."""
        cluster, replicas = self.problem.cluster, self.problem.replicas
        link = replicas.link if replicas and replicas.link != cluster.within_node else cluster.link(*devices)
        return collective_s("all-reduce", size_bytes, len(devices) * self.problem.dp, link)

    def replicas_s(self, device: int, beside_s: float) -> float:
        """What the step waits for a device's replicas, when their sums can run beside `beside_s` of its last passes."""
        replicas, own = self.problem.replicas, self.residents[device]
        if not replicas:
            return 0.0
        gathers = replicas.sharded * len({name for stage in self.stages_on[device] for name in self.parameters[stage]})
        kind = self.problem.cluster.device(device)
        return replicas_s(
            own.gradient_bytes, own.trained_bytes, gathers, replicas.number, replicas.link, kind, beside_s
        )

    def cost(self, stage: int, runs: Runs) -> StageCost:
        if (stage, runs) not in self._costs:
            device = self.problem.cluster.device(self.placement[stage])
            cost = self.problem.stage_cost(self.split.ops[stage], self._sent[stage], device, runs)
            forward_s, backward_s = self._handling_s[stage]
            self._costs[stage, runs] = cost._replace(
                forward_s=cost.forward_s + forward_s, backward_s=cost.backward_s + backward_s
            )
        return self._costs[stage, runs]

    def _resident(self, device: int, names: list[str]) -> Resident:
        problem = self.problem
        graph, work = problem.graph, problem.workload
        parameters = [graph.parameters[name] for name in names]
        update_s = problem.times(problem.cluster.device(device)).update_s
        return Resident(
            sum(parameter.size_bytes + parameter.cast_bytes for parameter in parameters) + graph.buffer_bytes,
            sum(map(optimizer.gradient_bytes, parameters)),
            sum(optimizer.state_bytes(parameter, work.optimizer) for parameter in parameters) // problem.state_shards,
            work.batch * graph.example_bytes // problem.dp,
            self.connections.nccl_bytes(device, problem.cluster),
            optimizer.update_bytes(parameters, work.optimizer, problem.cluster.platform, problem.state_shards),
            sum(update_s[name] for name in names) + step_overhead_s(problem.cluster.device(device)),
            sum(parameter.size_bytes for parameter in parameters if parameter.trained),
        )
