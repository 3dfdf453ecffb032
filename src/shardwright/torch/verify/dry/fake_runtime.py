"""The runtime, with stand-ins for the other ranks and for the weights' values."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from shardwright.core.files import PathLike
from shardwright.core.mesh import Group, Mesh
from shardwright.core.schedule import Action, Collective
from shardwright.torch.batch import Batch
from shardwright.torch.capture import capture
from shardwright.torch.capture.opaque.call_sites import OpaqueSites
from shardwright.torch.internals import FakeTensor, FakeTensorMode
from shardwright.torch.model_state import mixed_precision
from shardwright.torch.parallel_model import Split
from shardwright.torch.program import Lengths, LossFunction, Program
from shardwright.torch.runtime.executor import Executor
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.runtime.parameter_collectives import ParameterCollectives
from shardwright.torch.runtime.rank_coordination import Ranks
from shardwright.torch.runtime.timeline_recorder import Spanning
from shardwright.torch.runtime.training_step import Step, Stepper
from shardwright.torch.verify.dry.kernels import GpuKernels, without_values
from shardwright.torch.verify.dry.peak_microbatches import peak_microbatches

T = TypeVar("T")
REAL_BUFFER_BYTES = 2**20  # what the loss divides by may come from small buffers, such as weights of classes


class FakeRanks(Ranks):
    """One rank of a fake job. All the others say what it says."""

    def __init__(self, device: torch.device, mesh: Mesh | None, timeout_s: float) -> None:
        super().__init__(device, mesh, timeout_s)
        self.faking = FakeTensorMode(allow_non_fake_inputs=True)  # the batch stays real

    def group(self, members: Group) -> Any:
        return self.groups.table["fake", members]

    def _make_group(self, members: Group) -> Any:
        return self.groups.make("fake", members) if self.rank in members else None

    def share(self, item: T, recurring: bool = False) -> list[T]:
        return [item] * self.size

    @contextmanager
    def connected(self) -> Iterator[None]:
        """There is nobody to hang up on."""
        yield


class DryStepper(Stepper):
    ranks: FakeRanks
    stepped: Collection[int] = ()  # the microbatches of the latest step

    def _execute(
        self, executor: Executor, actions: Sequence[Action], span: Spanning, collectives: ParameterCollectives
    ) -> None:
        passes = [action for action in actions if not isinstance(action, Collective)]
        # The first step is only there to give the optimizer its state.
        self.stepped = peak_microbatches(passes, self.plan.placement, self.ranks.pp_rank) if self.stepped else {0}
        actions = [action for action in actions if isinstance(action, Collective) or action.microbatch in self.stepped]
        kernels = GpuKernels() if self.plan.cluster.platform == "cuda" else nullcontext()
        with self.ranks.faking, without_values(), kernels:
            super()._execute(executor, actions, span, collectives)

    def conclude(self, step: Step, collectives: ParameterCollectives) -> torch.Tensor:
        with without_values():
            return super().conclude(step, collectives)


def fill_with_fakes(
    model: nn.Module,
    weights: Weights,
    empty: Collection[str],
    source: PathLike | Sequence[PathLike] | None,
    device: torch.device,
) -> set[str]:
    assert isinstance(weights.ranks, FakeRanks)
    for name in weights.own:
        slot = weights.slots[name]
        tensor = slot.get()
        if slot.kind == "parameter" or tensor.nbytes > REAL_BUFFER_BYTES:
            shape = weights.part_of(name, tensor.to("meta")).shape
            with weights.ranks.faking:
                fake = torch.empty(shape, dtype=tensor.dtype, device=device)
            slot.set(nn.Parameter(fake, tensor.requires_grad) if slot.kind == "parameter" else fake)
        elif name in empty:
            slot.set(torch.full_like(tensor, tensor.is_floating_point(), device=device))
    return set(weights.slots)


class DrySplit(Split):
    _ranks_class, _stepper_class, _fill = FakeRanks, DryStepper, staticmethod(fill_with_fakes)
    _ranks: FakeRanks
    _stepper: DryStepper

    @staticmethod
    def _capture(
        device: torch.device, sites: OpaqueSites, model: nn.Module, loss: LossFunction, batch: Batch, lengths: Lengths
    ) -> Program:
        """Without a word, since the command line shows the progress."""
        return capture(model, loss, batch, lengths, device, sites=sites)

    @property
    def stepped_microbatches(self) -> int:
        return len(self._stepper.stepped)

    def fake_counterparts(self, batch: dict[str, Any]) -> list[torch.Tensor]:
        """What the passes see in place of the real tensors. A view of one of these takes no further memory."""
        tensors = (*Batch.of(batch).tensors, *self._losses.model.buffers())
        return [self._ranks.faking.from_tensor(tensor) for tensor in tensors if not isinstance(tensor, FakeTensor)]

    def share_like(self, example: dict[str, Any]) -> dict[str, Any]:
        """As many rows as the plan gives a replica. Only a capture can tell which tensors have rows."""
        batch, rows = Batch.of(example).to(self.device), -(-self.plan.workload.batch // self.plan.dp)
        self._expect_shares()
        if batch.rows != rows:
            batch = batch.resized(2, batch.may_be_batched) if batch.rows == 1 else batch
            with mixed_precision(self.plan.workload.precision, self.device):
                batch = batch.resized(rows, self._losses.as_whole(batch).pipeline.program.signature.batched)
        return batch.keywords([tensor.clone() for tensor in batch.tensors])  # a view would count with all of its base
