"""`--lora`: puts peft's LoRA adapters on a model's linear layers, and freezes the rest."""

import warnings
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import InputError, summary
from shardwright.core.workload import require_counts

TRAINED_STD = 0.01  # of the second matrices, where they stand for trained ones


def with_lora(model: Any, rank: int, name: str) -> nn.Module:
    """`get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear"))`, which changes `model`.

    The second matrices do not start at zero, which would leave the first ones no gradient for `verify` to compare.
    """
    require_counts(lora=rank)
    try:
        from peft import LoraConfig, get_peft_model
        from peft.tuners.tuners_utils import BaseTunerLayer
        from transformers.pytorch_utils import Conv1D
    except ImportError:
        raise InputError("--lora needs peft, which is not installed. Run: pip install peft") from None
    if any(isinstance(module, BaseTunerLayer) for module in model.modules()):
        raise InputError(f"{name} already has adapters, and is planned with them. Leave out --lora.")
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    if not any(isinstance(module, nn.Linear | Conv1D) and module is not head for module in model.modules()):
        raise InputError(f"--lora puts adapters on linear layers other than the head, and {name} has none.")
    try:
        with warnings.catch_warnings(action="ignore"):  # they advise on a LoraConfig, which is not the user's
            adapted = get_peft_model(model, LoraConfig(r=rank, target_modules="all-linear"))
    except Exception as error:
        raise InputError(
            f"peft cannot put adapters on {name}: {summary(error)} Add them yourself, and pass file.py:function."
        ) from error
    with torch.no_grad():
        for path, parameter in adapted.named_parameters():
            if ".lora_B." in path and not parameter.is_meta:
                parameter.normal_(std=TRAINED_STD)
    return adapted
