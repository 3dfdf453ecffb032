"""A plan as a file for `accelerate launch --config_file`."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import yaml

from shardwright.core.plan import Plan
from shardwright.core.workload import Workload
from shardwright.export.recipe import Recipe, Tool


class Accelerate(Tool):
    name = "accelerate"

    @classmethod
    def workload(cls, plan: Plan) -> Workload:
        """Context parallelism takes no padding mask there."""
        return replace(plan.workload, lengths=None) if plan.cp > 1 else plan.workload

    def obstacles(self, recipe: Recipe) -> Iterator[str]:
        mesh, sharding = recipe.mesh, recipe.sharding
        if mesh.pp > 1:
            yield "accelerate does not train pipelines."
        if recipe.ep > 1:
            yield "accelerate's config has no expert parallelism."
        if sharding.state == "sharded":
            yield "accelerate has ZeRO-1 only through DeepSpeed."
        if sharding.is_full and self.plan.cluster.platform == "cpu":
            yield "accelerate has no FSDP on CPUs."
        if sharding.is_full and recipe.workload.optimizer == "adafactor":
            yield "FSDP needs an optimizer that works value by value: not Adafactor."
        if mesh.tp * mesh.cp > 1 and not sharding.is_full:
            yield "accelerate's config takes tp and cp only together with FSDP."
        elif sharding.degree % mesh.cp or (mesh.cp > 1 and sharding.degree == mesh.cp < mesh.replicas):
            yield "accelerate shards the state over all cp ranks, and then over two or more replicas if there are any."
        if mesh.tp > 1 and not self.model.has_tp_plan:
            yield "accelerate leaves tp to transformers, which has no plan to split this model."
        elif self.model.key_value_heads % mesh.tp:
            yield f"transformers cannot split {self.model.key_value_heads} key-value heads over tp={mesh.tp}."
        if mesh.cp > 1 and (recipe.workload.seq or 0) % (2 * mesh.cp):
            yield f"accelerate needs a length that is a multiple of 2 x cp = {2 * mesh.cp}."

    def remarks(self, recipe: Recipe) -> Iterator[str]:
        workload, record, is_full = recipe.workload, self.plan.model, recipe.sharding.is_full
        yield (
            f"The file has no keys for these, so set them in your script: per_device_train_batch_size="
            f"{recipe.microbatch}, gradient_accumulation_steps={recipe.microbatches}, and the optimizer "
            f"{workload.optimizer}."
        )
        if is_full and recipe.microbatches > 1:
            yield (
                "Set sync_each_batch=True in the GradientAccumulationPlugin, or in the gradient_accumulation_kwargs of "
                "the Trainer's accelerator_config. Otherwise FSDP keeps whole gradients, far above the predicted peak."
            )
        if recipe.recomputed and not is_full:
            yield "Without FSDP the file cannot ask for activation checkpointing. Set gradient_checkpointing=True."
        if workload.precision == "bf16-true":
            yield "The file cannot ask for bf16-true. Load the model with dtype=torch.bfloat16."
        if record.lora:
            yield f"The file cannot ask for LoRA. Add adapters of rank {record.lora} to all-linear with peft."
        if record.frozen:
            yield f"The prediction includes {', '.join(record.frozen)}, which your script must prepare too."
        if recipe.mesh.tp > 1:
            yield 'Load the model with tp_plan="auto" and device_mesh=accelerator.torch_device_mesh.'
        if recipe.mesh.cp > 1:
            yield "Outside the Trainer, run each pass within accelerator.maybe_context_parallel."
        if self._machines > 1:
            yield "On each machine, launch with --machine_rank, --main_process_ip and --main_process_port."
        if self.plan.cluster.platform == "cpu" and recipe.mesh.size > 1:
            yield "On CPUs, accelerate starts several processes only through MPI. Launch with --mpirun_hostfile."

    def text(self, recipe: Recipe) -> str:
        mesh, on_cpu = recipe.mesh, self.plan.cluster.platform == "cpu"
        unsharded = "NO" if mesh.size == 1 else "MULTI_CPU" if on_cpu else "MULTI_GPU"
        config: dict[str, Any] = {
            "compute_environment": "LOCAL_MACHINE",
            "distributed_type": "FSDP" if recipe.sharding.is_full else unsharded,
            "use_cpu": on_cpu,
            "mixed_precision": "bf16" if recipe.workload.precision == "bf16" else "no",
            "num_machines": self._machines,
            "num_processes": mesh.size,
        }
        if recipe.sharding.is_full:
            config["fsdp_config"] = self._fsdp_config(recipe)
        if recipe.sharding.is_full and recipe.copies * mesh.tp * mesh.cp > 1:
            shards = recipe.sharding.degree // mesh.cp
            sizes = {"dp_replicate": recipe.copies, "dp_shard": shards, "tp": mesh.tp, "cp": mesh.cp}
            config["parallelism_config"] = {f"parallelism_config_{axis}_size": size for axis, size in sizes.items()}
        if recipe.workload.compile:
            config["dynamo_config"] = {"dynamo_backend": "INDUCTOR", "dynamo_use_regional_compilation": True}
        return str(yaml.safe_dump(config, sort_keys=False))

    def _fsdp_config(self, recipe: Recipe) -> dict[str, Any]:
        classes = ",".join(self.model.block_classes)
        return {
            "fsdp_version": 2,
            "fsdp_auto_wrap_policy": "TRANSFORMER_BASED_WRAP" if classes else "NO_WRAP",
            **({"fsdp_transformer_layer_cls_to_wrap": classes} if classes else {}),
            "fsdp_reshard_after_forward": recipe.keeps == "nothing",
            "fsdp_activation_checkpointing": bool(recipe.recomputed),
            "fsdp_cpu_ram_efficient_loading": bool(self.model.config) and recipe.mesh.tp == 1,
            "fsdp_state_dict_type": "SHARDED_STATE_DICT",
        }

    @property
    def _machines(self) -> int:
        return -(-self.plan.cluster.size // self.plan.cluster.devices_per_node)
