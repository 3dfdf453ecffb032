"""A model as a plan sees it: in the workload's precision, and with its stacks of equal layers cut short if possible."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import TypeVar

import torch
from torch import nn

from shardwright.core.cluster import Cluster
from shardwright.core.errors import CaptureError
from shardwright.core.graph import Graph
from shardwright.core.mesh import LayerAxes
from shardwright.core.workload import Workload
from shardwright.pipeline.layer_expansion import NotRepeatingError
from shardwright.search.pinned_options import Pins
from shardwright.torch.batch import Batch
from shardwright.torch.capture.autocast_overrides import autocast_rules_of
from shardwright.torch.capture.layer_truncation import find_stacks
from shardwright.torch.model_state import mixed_precision
from shardwright.torch.models.bf16_weights import Bf16Weights
from shardwright.torch.planning_graphs import PlanningGraphs
from shardwright.torch.program import LossFunction

T = TypeVar("T")


class PlannedModel:
    """It is captured at its first use. Between uses the model is as it was, so several of these may share one."""

    def __init__(
        self,
        model: nn.Module,
        loss: LossFunction | None,
        example: Batch,
        device: torch.device,
        cluster: Cluster,
        workload: Workload,
        pins: Pins,
        made_up: bool,
        chunks_loss: bool = True,
    ) -> None:
        def graphs(stacks: Mapping[str, int]) -> PlanningGraphs:
            return PlanningGraphs(model, stacks, loss, example, device, cluster, workload, pins, made_up, chunks_loss)

        self._capture = graphs
        self._graphs: PlanningGraphs | None = None
        self._device, self._platform, self._precision = device, cluster.platform, workload.precision
        self._bf16 = Bf16Weights(model) if workload.precision == "bf16-true" else None
        self._stacks = find_stacks(model) if pins.rules is None else {}  # rules may tell layers apart

    @property
    def pins(self) -> Pins:
        """With those that the model itself demands."""
        return self.use(lambda graphs: graphs.pins)

    def graph(self, rows: int, axes: LayerAxes) -> Graph:
        return self.use(lambda graphs: graphs.graph(rows, axes))

    def use(self, work: Callable[[PlanningGraphs], T]) -> T:
        """If the first layers turn out not to stand for the rest, `work` starts again on a capture of them all."""
        with (
            autocast_rules_of(self._platform, self._device),
            mixed_precision(self._precision, self._device),
            self._bf16.pretended() if self._bf16 else nullcontext(),
        ):
            if self._stacks:
                with suppress(CaptureError, NotRepeatingError):
                    return work(self._captured())
                self._stacks, self._graphs = {}, None
            return work(self._captured())

    def _captured(self) -> PlanningGraphs:
        self._graphs = self._graphs or self._capture(self._stacks)
        return self._graphs
