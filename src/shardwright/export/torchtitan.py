"""A plan as a TOML job file of torchtitan 0.2."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from shardwright.export.recipe import PretrainingTool, Recipe


class Family(NamedTuple):
    """One of torchtitan's own models."""

    name: str
    pipelines: bool
    flavors: dict[tuple[int, int, int], str]  # by the layers, the hidden size and the vocabulary


FAMILIES = {  # by transformers' `model_type`
    "llama": Family(
        "llama3", True, {(32, 4096, 128256): "8B", (80, 8192, 128256): "70B", (126, 16384, 128256): "405B"}
    ),
    "qwen3": Family(
        "qwen3",
        False,
        {
            (28, 1024, 151936): "0.6B",
            (28, 2048, 151936): "1.7B",
            (36, 2560, 151936): "4B",
            (36, 4096, 151936): "8B",
            (40, 5120, 151936): "14B",
            (64, 5120, 151936): "32B",
        },
    ),
    "qwen3_moe": Family("qwen3", False, {(48, 2048, 151936): "30B-A3B", (94, 4096, 151936): "235B-A22B"}),
}
UNKNOWN = "REPLACE_ME"  # without a name, torchtitan would train its debug model


class Torchtitan(PretrainingTool):
    name = "torchtitan"

    def obstacles(self, recipe: Recipe) -> Iterator[str]:
        yield from super().obstacles(recipe)
        mesh, sharding, model = recipe.mesh, recipe.sharding, self.model
        if sharding.state == "sharded":
            yield "torchtitan has no ZeRO-1."
        elif not sharding.is_full and mesh.replicas > 1 and (mesh.size > mesh.dp or recipe.ep > 1):
            yield "torchtitan replicates the state only if dp is the sole axis."
        elif not sharding.is_full and mesh.size > mesh.dp and recipe.workload.precision == "bf16":
            yield "With tp or pp, torchtitan has mixed precision only through FSDP."
        elif sharding.degree % mesh.cp or sharding.degree * mesh.tp % recipe.ep:
            yield "In torchtitan, the ranks of cp and ep must lie within one copy of the sharded state."
        if mesh.pp > 1 and not self._family.pipelines:
            yield f"torchtitan has no pipeline for {self._family.name}."
        if mesh.pp > 1 and model.ties_head:
            yield "torchtitan's pipeline cannot tie the head to the embedding."
        if model.key_value_heads % mesh.tp and not model.heads % mesh.tp:
            yield f"torchtitan cannot split {model.key_value_heads} key-value heads over tp={mesh.tp}."
        if (recipe.workload.seq or 0) % (2 * mesh.cp * mesh.tp):
            yield f"torchtitan needs a length that is a multiple of 2 x cp x tp = {2 * mesh.cp * mesh.tp}."

    def recomputable_counts(self, recipe: Recipe) -> Sequence[int]:
        return () if recipe.layers else sorted(self._periods)

    def priced_as(self, recipe: Recipe) -> Recipe:
        """torch's pipeline schedules reduce the gradients once a step, and hold them whole until then."""
        return replace(recipe, keeps="gradients") if recipe.layers and recipe.sharding.is_full else recipe

    def remarks(self, recipe: Recipe) -> Iterator[str]:
        yield "This is a job file for torchtitan 0.2: pass it as --job.config_file. Version 0.5 takes only Python."
        if self._flavor == UNKNOWN:
            yield f"None of torchtitan's flavors is known to be this model. Put your own in place of {UNKNOWN}."
        yield from super().remarks(recipe)

    def text(self, recipe: Recipe) -> str:
        mesh, workload = recipe.mesh, recipe.workload
        tables: dict[str, dict[str, Any]] = {
            "model": {"name": self._family.name, "flavor": self._flavor},
            "optimizer": {"name": "AdamW", "implementation": "fused"},
            "training": {
                "local_batch_size": workload.rows(mesh.dp) if recipe.layers else recipe.microbatch,
                "global_batch_size": workload.batch,
                "seq_len": workload.seq,
                "dtype": "bfloat16" if workload.precision == "bf16-true" else "float32",
                "mixed_precision_param": "float32" if workload.precision == "fp32" else "bfloat16",
            },
            "parallelism": {
                "data_parallel_replicate_degree": recipe.copies,
                "data_parallel_shard_degree": recipe.sharding.degree // mesh.cp,
                "fsdp_reshard_after_forward": "default" if self.priced_as(recipe).keeps == "nothing" else "never",
                "tensor_parallel_degree": mesh.tp,
                "context_parallel_degree": mesh.cp,
                "expert_parallel_degree": recipe.ep,
                "pipeline_parallel_degree": mesh.pp,
                **(_pipeline(recipe) if recipe.layers else {}),
            },
            "activation_checkpoint": self._checkpointing(recipe),
            "compile": {"enable": workload.compile},
        }
        return "\n".join(  # these values are spelled alike in JSON and in TOML
            f"[{name}]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in table.items())
            for name, table in tables.items()
        )

    def _checkpointing(self, recipe: Recipe) -> dict[str, str]:
        if recipe.recomputed in self._periods:
            return {"mode": "selective", "selective_ac_option": str(self._periods[int(recipe.recomputed)])}
        return {"mode": "full" if recipe.recomputed else "none"}

    @property
    def _periods(self) -> dict[int, int]:
        """torchtitan can recompute every n-th layer. For each count of layers that this gives, an n."""
        return {self.model.blocks // period: period for period in range(2, self.model.blocks + 1)}

    @property
    def _family(self) -> Family:
        return FAMILIES.get(self.model.config.get("model_type", ""), Family(UNKNOWN, True, {}))

    @property
    def _flavor(self) -> str:
        sizes = self.model.blocks, self.model.size("hidden_size"), self.model.size("vocab_size")
        return self._family.flavors.get(sizes, UNKNOWN)


def _pipeline(recipe: Recipe) -> dict[str, Any]:
    bounds = pairwise(accumulate(recipe.layers, initial=0))
    modules = [[f"layers.{layer}" for layer in range(*own)] for own in bounds]
    modules[0].insert(0, "tok_embeddings")
    modules[-1] += ["norm", "output"]
    return {
        "pipeline_parallel_schedule": "Interleaved1F1B" if recipe.stages_per_device > 1 else "1F1B",
        "pipeline_parallel_microbatch_size": recipe.microbatch,
        "module_fqns_per_model_part": modules,
    }
