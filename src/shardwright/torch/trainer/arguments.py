"""What a `Trainer`'s arguments and optimizer mean for a plan, and which of them cannot be honoured."""

import inspect
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from shardwright.core.errors import InputError
from shardwright.core.plan import Plan
from shardwright.torch.api import plan

_PLANNED = "Leave it out: the plan chooses the split. To pin one, pass such as plan={'state': 'fully-sharded'}."
_REFUSED = {
    "deepspeed": _PLANNED,
    "fsdp": _PLANNED,
    "parallelism_config": _PLANNED,
    "fp16": "Use bf16, which needs no loss scaling.",
    "fp16_full_eval": "It would cast a split model. Use bf16.",
    "bf16_full_eval": "It would cast a split model. Use bf16.",
    "auto_find_batch_size": "Leave it out: the plan cuts each batch into microbatches that fit.",
    "predict_with_generate": "No rank may have the whole model. Generate from a saved one.",
    "optim_target_modules": "Such optimizers step inside the backward pass, or need whole layers. Use another optim.",
    "torch_compile_mode": "Leave it out: torch_compile=True compiles the pieces between matrix products.",
    "torch_empty_cache_steps": "Leave it out, or empty the cache in a callback.",
    "save_on_each_node": "Every rank writes its own part, so use a folder that the nodes share.",
    "activation_offloading": "Leave it out: the plan recomputes activations where they would not fit.",
    "precompute_ref_log_probs": "Leave it out: the reference is split like the model, and runs in each step.",
    "sync_ref_model": "No rank may have the whole model to copy from.",
}
_ELEMENTWISE = (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.RMSprop)


def require_supported(args: Any) -> None:
    for name, advice in _REFUSED.items():
        if getattr(args, name, None):
            raise InputError(f"Shardwright's Trainer cannot honour {name}. {advice}")
    for name in "FSDP", "DEEPSPEED":
        if os.environ.get(f"ACCELERATE_USE_{name}", "").lower() == "true":
            raise InputError(f"Shardwright's Trainer cannot honour {name} in accelerate's config. {_PLANNED}")
    if "lomo" in args.optim:
        raise InputError("Shardwright's Trainer cannot honour a LOMO optim, which steps inside the backward pass.")
    if args.n_gpu > 1:
        raise InputError(f"This process sees {args.n_gpu} GPUs. Launch one for each: torchrun --nproc-per-node=gpu.")
    if int(os.environ.get("WORLD_SIZE", args.world_size)) != args.world_size:
        raise InputError("transformers has not joined the launched processes. Without GPUs, pass use_cpu=True.")


def require_no_bypassed_step(bases: Sequence[type]) -> None:
    """`bases` follow the mixin, whose `training_step` does not call theirs. TRL's only offload activations."""
    for base in bases:
        is_known = base.__module__ == "transformers.trainer" or base.__name__ in ("SFTTrainer", "DPOTrainer")
        if "training_step" in vars(base) and not is_known:
            raise InputError(
                f"{base.__name__}.training_step would never run: a step's batches go through the split together. "
                "Move its loss to compute_loss, and the rest to a callback."
            )


def require_plan_or_pins(given: Any) -> None:
    if not isinstance(given, Plan | Mapping | None):
        raise InputError(f"plan= takes a Plan or a dict of swt.plan's keywords, not a {type(given).__name__}.")
    known = [name for name in inspect.signature(plan).parameters if name not in ("model", "example", "loss")]
    if unknown := [name for name in given if name not in known] if isinstance(given, Mapping) else []:
        raise InputError(f"plan= has no keyword {unknown[0]!r}. It takes {', '.join(known)}.")


def precision_of(mixed_precision: str, given: Plan | Mapping[str, Any]) -> str:
    """`mixed_precision` is the accelerator's, which follows the arguments or accelerate's config."""
    planned = given.workload.precision if isinstance(given, Plan) else given.get("precision")
    if mixed_precision not in ("no", "bf16"):
        raise InputError(f"Shardwright's Trainer cannot honour {mixed_precision} in accelerate's config. Use bf16.")
    if mixed_precision == "bf16" and planned == "fp32":
        raise InputError("The arguments ask for bf16, but the plan is for fp32. Plan with precision='bf16'.")
    return planned or ("bf16" if mixed_precision == "bf16" else "fp32")


def plan_keywords(args: Any, optimizer: Optimizer | None, pins: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `swt.plan`, but for the batch."""
    keywords = {
        "devices": f"{args.world_size}xcpu" if args.device.type == "cpu" else args.world_size,
        "compile": bool(args.torch_compile),
        "optimizer": _optimizer_kind(optimizer),
    }
    return keywords | ({} if takes_shards(optimizer) else {"state": "replicated", "tp": 1}) | dict(pins)


def takes_shards(optimizer: Optimizer | None) -> bool:
    """Whether updating each shard of a parameter by itself is known to be the same as updating the whole."""
    return optimizer is None or type(optimizer) in _ELEMENTWISE


def _optimizer_kind(optimizer: Optimizer | None) -> str:
    """Only its memory and time matter, so any other counts as AdamW."""
    if optimizer is None or isinstance(optimizer, torch.optim.SGD):
        return "sgd"
    if type(optimizer).__name__ == "Adafactor":
        return "adafactor"
    return "adamw-fused" if optimizer.defaults.get("fused") else "adamw"
