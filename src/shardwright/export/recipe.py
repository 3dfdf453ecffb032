"""A recipe is a plan in the few choices that other training tools offer. A tool says which it takes, and writes one."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from shardwright.core.errors import InputError
from shardwright.core.mesh import LayerAxes, Mesh
from shardwright.core.plan import Plan
from shardwright.core.state_sharding import Keeping, StateSharding
from shardwright.core.workload import Workload
from shardwright.export.architecture import Architecture


@dataclass(frozen=True)
class Recipe:
    """A pipeline's schedule is 1F1B, which is interleaved if a device has several stages."""

    workload: Workload
    mesh: Mesh
    ep: int
    sharding: StateSharding
    microbatch: int = 1
    layers: tuple[int, ...] = ()  # of each stage of a pipeline. The stages go round the devices in order
    recomputed: int | Literal["all"] = 0  # the layers of each stage that are recomputed whole
    keeps: Keeping = "nothing"

    @property
    def axes(self) -> LayerAxes:
        return LayerAxes(self.mesh.tp, self.mesh.cp, self.ep)

    @property
    def microbatches(self) -> int:
        return self.workload.microbatches(self.microbatch, self.mesh.dp)

    @property
    def stages_per_device(self) -> int:
        return len(self.layers) // self.mesh.pp or 1

    @property
    def copies(self) -> int:
        """Of the model state, among the replicas."""
        return self.mesh.replicas // self.sharding.degree


class Tool(ABC):
    """One tool, asked to run one plan."""

    name: ClassVar[str]

    def __init__(self, plan: Plan, model: Architecture) -> None:
        self.plan, self.model = plan, model

    @classmethod
    @abstractmethod
    def workload(cls, plan: Plan) -> Workload:
        """The nearest to the plan's that the tool runs. It refuses a plan that has none."""

    @abstractmethod
    def obstacles(self, recipe: Recipe) -> Iterator[str]:
        """Why the tool cannot take the recipe's mesh and state, in whole sentences."""

    @abstractmethod
    def remarks(self, recipe: Recipe) -> Iterator[str]:
        """What the settings leave to the user."""

    @abstractmethod
    def text(self, recipe: Recipe) -> str:
        """The settings, in a language whose comments start with `#`."""

    def recomputable_counts(self, recipe: Recipe) -> Sequence[int]:
        """How many of a stage's layers the tool can be told to recompute, beside none and all. They ascend."""
        return ()

    def priced_as(self, recipe: Recipe) -> Recipe:
        """The recipe whose cost in Shardwright's performance model is the nearest to this one's in the tool."""
        return recipe


class PretrainingTool(Tool):
    """It trains its own implementation of a language model, on rows that are packed full, with a fused AdamW."""

    @classmethod
    def workload(cls, plan: Plan) -> Workload:
        instead = "or export --to accelerate"
        if plan.model.lora or any(".lora_" in name for stage in plan.stages for name in stage.parameters):
            raise InputError(f"{cls.name} has no settings for LoRA adapters. Plan again without --lora, {instead}.")
        if plan.model.frozen:
            raise InputError(
                f"{cls.name} trains one model, but the plan also has {min(plan.model.frozen)}. Plan without it, "
                f"{instead}."
            )
        if plan.workload.seq is None:
            raise InputError(
                f"{cls.name} takes rows of tokens, and the plan's example has none. Plan a language model, {instead}."
            )
        return replace(plan.workload, optimizer="adamw-fused", lengths=None)

    def obstacles(self, recipe: Recipe) -> Iterator[str]:
        if recipe.mesh.pp > 1 and not self.model.is_decoder:
            yield f"Stages can be written for {self.name} only if the model is a decoder-only language model."
        elif recipe.mesh.pp > max(self.model.blocks, 1):
            yield f"{self.name} cannot share {self.model.blocks} layers among pp={recipe.mesh.pp}."
        if self.model.heads % recipe.mesh.tp:
            yield f"{self.name} cannot split {self.model.heads} attention heads over tp={recipe.mesh.tp}."

    def remarks(self, recipe: Recipe) -> Iterator[str]:
        yield f"{self.name} trains its own implementation of the model. Add your data, tokenizer and learning rate."
        if self.plan.model.loss != "model":
            yield f"{self.name} has its own next-token loss, in place of the plan's {self.plan.model.loss} loss."
        if self.plan.cluster.platform == "cpu":
            yield f"{self.name} runs on GPUs, but the plan and the prediction are for CPUs."
