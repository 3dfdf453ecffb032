"""A plan as the arguments of Megatron-LM's `pretrain_gpt.py`, in a file for bash to source."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace

from shardwright.core.plan import Plan
from shardwright.core.state_sharding import StateSharding
from shardwright.core.workload import Workload
from shardwright.export.megatron_model import Arguments, model_arguments, model_differences
from shardwright.export.recipe import PretrainingTool, Recipe


class Megatron(PretrainingTool):
    name = "Megatron-LM"

    @classmethod
    def workload(cls, plan: Plan) -> Workload:
        workload = replace(super().workload(plan), compile=False)
        workload = replace(workload, optimizer="sgd") if plan.workload.optimizer == "sgd" else workload
        return replace(workload, precision="bf16") if workload.precision == "bf16-true" else workload

    def obstacles(self, recipe: Recipe) -> Iterator[str]:
        yield from super().obstacles(recipe)
        mesh, groups = recipe.mesh, self.model.key_value_heads
        if groups % mesh.tp and mesh.tp % groups:
            yield f"Megatron-LM cannot share {groups} key-value heads among tp={mesh.tp}."
        if recipe.sharding.is_full and mesh.pp > 1:
            yield "Megatron-LM's FSDP is exported only without a pipeline."
        if recipe.sharding.degree > 1 and mesh.stride("pp") // self._expert_ranks(recipe) % recipe.copies:
            yield f"Megatron-LM cannot keep {recipe.copies} copies of the experts' sharded state with ep={recipe.ep}."
        if recipe.sharding.degree > 1 and recipe.workload.optimizer == "sgd":
            yield "Megatron-LM shards the state of Adam only."
        multiple = mesh.tp * (2 * mesh.cp if mesh.cp > 1 else 1)
        if (recipe.workload.seq or 0) % multiple:
            yield f"With tp={mesh.tp} and cp={mesh.cp}, Megatron-LM needs a length that is a multiple of {multiple}."

    def recomputable_counts(self, recipe: Recipe) -> Sequence[int]:
        return range(1, min(recipe.layers or [self.model.blocks]))

    def priced_as(self, recipe: Recipe) -> Recipe:
        """The distributed optimizer shards the fp32 main weights too, as FSDP does when it keeps all else whole."""
        if recipe.sharding.state != "sharded" or recipe.workload.precision != "bf16":
            return recipe
        return replace(recipe, sharding=StateSharding("fully-sharded", recipe.sharding.degree), keeps="gradients")

    def remarks(self, recipe: Recipe) -> Iterator[str]:
        yield f'Source this in bash, and run pretrain_gpt.py "${{MEGATRON_ARGS[@]}}" on {recipe.mesh.size} ranks.'
        yield from model_differences(self.model)
        yield from super().remarks(recipe)

    def text(self, recipe: Recipe) -> str:
        mesh, workload = recipe.mesh, recipe.workload
        arguments: Arguments = {
            "tensor-model-parallel-size": mesh.tp,
            "sequence-parallel": mesh.tp > 1,
            "context-parallel-size": mesh.cp,
            "pipeline-model-parallel-size": mesh.pp,
            **_stage_arguments(recipe),
            **self._expert_arguments(recipe),
            "micro-batch-size": recipe.microbatch,
            "global-batch-size": workload.batch,
            "seq-length": workload.seq,
            "bf16": workload.precision == "bf16",
            **_state_arguments(recipe),
        }
        if workload.optimizer == "sgd":
            arguments |= {"optimizer": "sgd", "sgd-momentum": 0}
        if recipe.recomputed:
            method, layers = ("uniform", 1) if recipe.recomputed == "all" else ("block", recipe.recomputed)
            arguments |= {"recompute-granularity": "full", "recompute-method": method, "recompute-num-layers": layers}
        arguments |= model_arguments(self.model, workload.seq or 0)
        lines = "".join(
            f"    --{name}\n" if value is True else f"    --{name} {shlex.quote(str(value))}\n"
            for name, value in arguments.items()
            if value is not False and value is not None
        )
        return f"{_environment(recipe)}MEGATRON_ARGS=(\n{lines})\n"

    def _expert_ranks(self, recipe: Recipe) -> int:
        """The ranks that hold one set of experts. Under `ep` each expert stays whole."""
        return recipe.ep if recipe.ep > 1 else recipe.mesh.tp

    def _expert_arguments(self, recipe: Recipe) -> Arguments:
        if not self.model.experts and recipe.ep == 1:
            return {}
        return {
            "expert-model-parallel-size": recipe.ep,
            "expert-tensor-parallel-size": self._expert_ranks(recipe) // recipe.ep,
            "moe-token-dispatcher-type": "alltoall",
            "moe-grouped-gemm": recipe.workload.precision == "bf16",
        }


def _environment(recipe: Recipe) -> str:
    """Megatron-LM asserts both of these."""
    if recipe.sharding.is_full:
        return "unset CUDA_DEVICE_MAX_CONNECTIONS\n"
    return "export CUDA_DEVICE_MAX_CONNECTIONS=1\n" if recipe.mesh.tp * recipe.mesh.cp > 1 else ""


def _stage_arguments(recipe: Recipe) -> Arguments:
    if len(set(recipe.layers)) > 1:  # E is the embedding, t a layer and L the loss
        return {"pipeline-model-parallel-layout": f"E{'|'.join(f't*{count}' for count in recipe.layers)}L"}
    return {"num-layers-per-virtual-pipeline-stage": recipe.layers[0]} if recipe.stages_per_device > 1 else {}


def _state_arguments(recipe: Recipe) -> Arguments:
    is_sharded = recipe.sharding.degree > 1
    arguments: Arguments = {
        "overlap-grad-reduce": recipe.mesh.replicas > 1,
        "use-distributed-optimizer": is_sharded,
        "overlap-param-gather": is_sharded,
        "num-distributed-optimizer-instances": recipe.copies if is_sharded and recipe.copies > 1 else None,
    }
    if not recipe.sharding.is_full:
        return arguments
    return arguments | {
        "use-megatron-fsdp": True,
        "data-parallel-sharding-strategy": "optim_grads_params" if recipe.keeps == "nothing" else "optim_grads",
        "no-gradient-accumulation-fusion": True,
        "ckpt-format": "fsdp_dtensor",
    }
