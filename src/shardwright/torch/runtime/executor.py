"""Executes one rank's actions: its passes, transfers and collectives."""

import hashlib
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.autograd.graph import get_gradient_edge

from shardwright.core.errors import ShardwrightError
from shardwright.core.plan import Stage
from shardwright.core.schedule import Action, Collective, Compute, Transfer
from shardwright.torch.kernels.weight_gradients import Context
from shardwright.torch.runtime.block_gathering import BlockGatherer
from shardwright.torch.runtime.failure_diagnosis import LostPeerError, cause, is_lost_touch
from shardwright.torch.runtime.local_stages import Crossing
from shardwright.torch.runtime.microbatches import Microbatch
from shardwright.torch.runtime.parameter_collectives import ParameterCollectives
from shardwright.torch.runtime.rank_coordination import Ranks
from shardwright.torch.runtime.stage_passes import StagePasses, Tensors
from shardwright.torch.runtime.timeline_recorder import Spanning

Arrivals = list[tuple[Crossing, torch.Tensor]]


class _Posted(NamedTuple):
    transfer: Transfer
    values: Sequence[Crossing]
    tensors: Sequence[torch.Tensor]
    requests: Sequence[Any]


class Executor:
    """Runs one rank's actions for one batch. Transfers are posted in order, and waited for as late as possible."""

    def __init__(
        self,
        microbatches: Sequence[Microbatch],
        stages: Sequence[Stage],
        ranks: Ranks,
        new_gradient: Callable[[torch.Tensor], torch.Tensor],
        device: torch.device,
        seed: int | None,
        backward: bool,
        gatherer: BlockGatherer | None = None,
    ) -> None:
        self.microbatches, self.stages, self.ranks = microbatches, stages, ranks
        self.device, self.seed, self.backward, self.gatherer = device, seed, backward, gatherer
        cards = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        # Autocast's cache would take received tensors for weights, and keep them.
        casting = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
        self.context = Context(
            operator.call,
            torch.empty(0, device=device, dtype=torch.float32, requires_grad=backward),
            new_gradient,
            () if seed is None else (torch.default_generator, *cards),
            partial(torch.autocast, device.type, *casting, cache_enabled=False),
            {},
        )
        self.produced: Tensors = {}  # by the latest pass; its transfers follow it at once
        self.arriving: dict[Compute, list[_Posted]] = defaultdict(list)
        self.sending: list[_Posted] = []
        self.in_flight: dict[tuple[int, int], StagePasses] = {}  # by stage and microbatch
        self.overlapping: dict[Compute, list[Collective]] = defaultdict(list)  # by the pass that they start in
        self.by_block: dict[Compute, list[Collective]] = defaultdict(list)  # and likewise FSDP's
        self.last_passes: dict[int, Compute] = {}  # of each stage
        self.losses: list[torch.Tensor] = []
        self.outputs: dict[tuple[int, int], torch.Tensor] = {}  # by microbatch and op

    def run(self, actions: Sequence[Action], span: Spanning, collectives: ParameterCollectives) -> None:
        """All of the batch's actions, or those that are due. Transfers may still be on their way afterwards."""
        self.collectives = collectives
        for action in actions:
            if isinstance(action, Compute):
                latest = self.last_passes[action.stage] = action
            elif isinstance(action, Collective) and action.overlaps:
                (self.overlapping if action.block is None else self.by_block)[latest].append(action)
        with torch.autocast(self.device.type, enabled=False), self._keeping_generators():
            for action in actions:
                if isinstance(action, Collective):
                    self._collective(action, span)
                elif isinstance(action, Compute):
                    self._pass(action, span)
                elif self._runs(action):
                    with self._blaming(action):
                        self._transfer(action)

    def settle(self) -> None:
        """Waits for every transfer that has been posted."""
        self._finish_sends()
        for action in list(self.arriving):
            self._arrivals(action)

    def loss(self) -> torch.Tensor:
        """Zero unless this rank computes it."""
        return torch.stack(self.losses).sum() if self.losses else torch.zeros((), device=self.device)

    def _collective(self, action: Collective, span: Spanning) -> None:
        if action.overlaps:
            self.collectives.run(action)
            return
        self.settle()  # over NCCL, it must not overtake a transfer
        with span("ties"):
            self.collectives.run(action)

    def _pass(self, action: Compute, span: Spanning) -> None:
        self.produced = {}
        arrivals = self._arrivals(action)
        self.collectives.require_weights()
        self.collectives.expect(self.overlapping.get(action, ()))
        blocks = self._blocks(action)
        if not self._runs(action):
            deque(blocks, maxlen=0)  # the other replicas need this rank's shards, and their sums
            return
        run = {"forward": self._forward, "backward": self._backward, "weight": self._weight}[action.phase]
        with span(*action), self._noticing_autograd(action):
            self.produced = run(action, arrivals, blocks)
        arrivals.clear()
        self._finish_sends()

    def _blocks(self, action: Compute) -> Iterable[int]:
        if not (self.gatherer and self.stages[action.stage].blocks):
            return [0]
        is_last = action == self.last_passes[action.stage]
        return self.gatherer.blocks(action, is_last, self.by_block[action], self.collectives, self.context)

    def _runs(self, action: Compute | Transfer) -> bool:
        """Under FSDP, a replica's actions are those for as many microbatches as any replica has."""
        exists = action.microbatch < len(self.microbatches)
        return exists and (action.phase == "forward" or self._trains(action.microbatch))

    def _watched(self, action: Compute) -> list[torch.Tensor]:
        """The weights whose reductions may start early, and which are finished once this microbatch adds to them."""
        own = [bucket for last, buckets in self.overlapping.items() if last[1:] == action[1:] for bucket in buckets]
        microbatch = self.microbatches[action.microbatch]
        names = (name for bucket in own for name in bucket.parameters)
        return [microbatch.tensor_of(name) for name in names if name in microbatch.pipeline.used_once]

    @contextmanager
    def _noticing_autograd(self, action: Compute) -> Iterator[None]:
        """Our own kernels report when they add to a gradient. Autograd's accumulators need a hook."""
        weights = self._watched(action) if action.phase != "forward" else []
        nodes = [get_gradient_edge(weight).node for weight in weights]  # they last only while they are held
        with ExitStack() as hooks:
            for weight, node in zip(weights, nodes, strict=True):
                hooks.enter_context(node.register_hook(partial(self._finish_gradient, weight)))
            yield

    def _finish_gradient(self, weight: torch.Tensor, *_: object) -> None:
        self.collectives.finish_gradient(weight)

    def _trains(self, microbatch: int) -> bool:
        """A microbatch without labels has a loss of 0/0, which must not reach the gradients."""
        own = self.microbatches[microbatch]
        return self.backward and (own.weight != 0 or own.is_filler)

    def _forward(self, action: Compute, arrivals: Arrivals, blocks: Iterable[int]) -> Tensors:
        microbatch, trains = self.microbatches[action.microbatch], self._trains(action.microbatch)
        program, context = microbatch.pipeline.program, self.context._replace(loss_weight=microbatch.weight)
        if watched := {id(weight) for weight in self._watched(action)}:
            finish = self.collectives.finish_gradient
            context = context._replace(added=lambda weight: finish(weight) if id(weight) in watched else None)
        passes = StagePasses(microbatch, action.stage, context, trains and self.stages[action.stage].pace.deferred > 0)
        inputs = {value.op: tensor.requires_grad_(trains and value.differentiable) for value, tensor in arrivals}
        self._reseed(action)
        with torch.set_grad_enabled(trains), context.autocast():
            results = passes.forward(inputs, blocks)
        for op in results.keys() & program.outputs.values():
            self.outputs[action.microbatch, op] = results[op]
        if program.graph.loss in results and microbatch.weight:
            self.losses.append(results[program.graph.loss].double() * microbatch.weight)
        if trains:
            self.in_flight[action[1:]] = passes
        return results

    def _backward(self, action: Compute, arrivals: Arrivals, blocks: Iterable[int]) -> Tensors:
        microbatch, passes = self.microbatches[action.microbatch], self.in_flight[action[1:]]
        if not passes.defers:
            del self.in_flight[action[1:]]
        program, gradients = microbatch.pipeline.program, Tensors()
        for value, gradient in arrivals:  # several stages may have used one value
            gradients[value.op] = gradients[value.op] + gradient if value.op in gradients else gradient
        if (loss := program.graph.loss) in passes.stage.results:
            weight = torch.full((), microbatch.weight, dtype=program.loss_dtype, device=self.device)
            gradients[loss] = gradients[loss] + weight if loss in gradients else weight
        return passes.backward(gradients, blocks)

    def _weight(self, action: Compute, arrivals: Arrivals, blocks: Iterable[int]) -> Tensors:
        self.in_flight.pop(action[1:]).add_weight_gradients(blocks)
        return {}

    def _transfer(self, action: Transfer) -> None:
        microbatch, ranks = self.microbatches[action.microbatch], self.ranks
        sender, receiver = (ranks.pp_ranks[self.stages[stage].device] for stage in action[1:3])
        values = microbatch.pipeline.crossings.get(action[:3], [])
        shapes = [microbatch.packed_sizes.shape(value.spec.shape) for value in values]
        requests = []
        if sender == ranks.rank:
            tensors = [self._made(action.source, *each) for each in zip(values, shapes, strict=True)]
        else:
            buffers = [
                torch.empty([shape[dim] for dim in value.memory_order], dtype=value.spec.dtype, device=ranks.wire)
                for value, shape in zip(values, shapes, strict=True)
            ]
            requests = ranks.post(dist.irecv, buffers, sender)
            tensors = [b.movedim(tuple(range(b.ndim)), v.memory_order) for v, b in zip(values, buffers, strict=True)]
        if receiver == ranks.rank:
            user = Compute(action.phase, action.target, action.microbatch)
            self.arriving[user].append(_Posted(action, values, tensors, requests))
        else:
            buffers = [ranks.sendable(t.permute(v.memory_order)) for v, t in zip(values, tensors, strict=True)]
            self.sending.append(_Posted(action, values, buffers, ranks.post(dist.isend, buffers, receiver)))

    def _made(self, stage: int, value: Crossing, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = self.produced[value.op]
        if (tensor.shape, tensor.dtype) != (shape, value.spec.dtype):  # the receiver would read garbage
            raise ShardwrightError(
                f"Stage {stage} made a {tensor.dtype} tensor of shape {list(tensor.shape)}, "
                f"where the capture had {value.spec.dtype} and {list(shape)}."
            )
        return tensor

    def _arrivals(self, action: Compute) -> Arrivals:
        arriving = self.arriving.pop(action, [])
        self._wait(arriving)
        pairs = (pair for posted in arriving for pair in zip(posted.values, posted.tensors, strict=True))
        return [(value, tensor.to(value.spec.device).detach()) for value, tensor in pairs]

    def _finish_sends(self) -> None:
        self._wait(self.sending)
        self.sending.clear()

    def _wait(self, transfers: Sequence[_Posted]) -> None:
        """Over NCCL this makes the stream wait, and not the host."""
        for posted in transfers:
            with self._blaming(posted.transfer):
                for request in posted.requests:
                    request.wait()

    @contextmanager
    def _blaming(self, transfer: Transfer) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not is_lost_touch(error):
                raise
            own, other = sorted(transfer[1:3], key=lambda stage: self.stages[stage].device != self.ranks.pp_rank)
            peer = self.ranks.pp_ranks[self.stages[other].device]
            raise LostPeerError(
                f"Rank {self.ranks.rank} (stage {own}) lost touch with rank {peer} (stage {other}) in the "
                f"{transfer.phase} pass of microbatch {transfer.microbatch}: it died or timed out. {cause(error)}"
            ) from error

    def _reseed(self, action: Compute) -> None:
        """Each replica, stage and microbatch has a stream of its own, whatever the schedule and the placement."""
        key = f"{self.seed} {self.ranks.dp_rank} {action.stage} {action.microbatch}".encode()
        for generator in self.context.generators:
            generator.manual_seed(int.from_bytes(hashlib.blake2b(key, digest_size=7).digest()))

    @contextmanager
    def _keeping_generators(self) -> Iterator[None]:
        """The passes seed them, and the user's own draws must go on as if they had not."""
        states = [generator.get_state() for generator in self.context.generators]
        try:
            yield
        finally:
            for generator, state in zip(self.context.generators, states, strict=True):
                generator.set_state(state)
