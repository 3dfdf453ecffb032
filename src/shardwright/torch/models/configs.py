"""Builds the transformers or diffusers model that a config describes. No code that it points to is ever run."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import InputError, MissingExtraError, summary
from shardwright.core.files import read_json
from shardwright.formats import hub

# Tried in turn when the config names no class that still exists.
_TASKS = ("SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")


def read_config(source: str) -> dict[str, Any]:
    """`source` is a config file, a folder with a config.json, or a Hub id."""
    path = Path(source)
    if not path.exists() and not hub.is_hub_id(source):
        raise InputError(f"{source}: no such file or folder.")
    config = read_json(
        path / "config.json" if path.is_dir() else path if path.exists() else hub.download(source, "config.json")
    )
    return require_config(config, source)


def require_config(config: Any, source: str) -> dict[str, Any]:
    if not isinstance(config, dict) or not isinstance(config.get("model_type", config.get("_class_name")), str):
        raise InputError(f"{source} is not a model's config: it has neither 'model_type' nor '_class_name'.")
    return config


def has_weights(source: str) -> bool:
    path = Path(source)
    return not path.exists() or (
        path.is_dir() and any(file.suffix in (".safetensors", ".bin") for file in path.iterdir())
    )


def build(source: str, config: dict[str, Any], pretrained: bool) -> nn.Module:
    """In fp32 and in training mode, on torch's default device."""
    try:
        model = (_transformers if "model_type" in config else _diffusers)(source, _without_code(config), pretrained)
    except (InputError, MissingExtraError):
        raise
    except Exception as error:
        raise InputError(f"Cannot build the model of {source}: {summary(error)}") from error
    return model.float().train()


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    """A config can name kernels to download and run, in place of the library's own."""

    def keeps(key: str, value: Any) -> bool:
        chooses_kernel = "_implementation" in str(key) and value not in ("eager", "sdpa", "grouped_mm", "batched_mm")
        return not chooses_kernel and key not in ("auto_map", "quantization_config")

    return {
        key: _without_code(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if keeps(key, value)
    }


def _transformers(source: str, fields: dict[str, Any], pretrained: bool) -> nn.Module:
    try:
        import transformers
    except ImportError:
        raise MissingExtraError("transformers", "torch") from None
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{source}: transformers {transformers.__version__} has no model type {fields['model_type']!r}. "
            "Build the model in a function of your own, and pass file.py:function."
        )
    named = (getattr(transformers, str(name), None) for name in fields.get("architectures") or ())
    classes: list[Any] = [
        kind for kind in named if isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)
    ]
    config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(fields)
    mappings = [*(getattr(transformers, f"MODEL_FOR_{task}_MAPPING") for task in _TASKS), transformers.MODEL_MAPPING]
    classes = classes or [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    if not classes:
        raise InputError(f"{source}: name the model's class under 'architectures'.")
    kind = classes[0][0] if isinstance(classes[0], tuple) else classes[0]  # a task may have several
    model = kind.from_pretrained(source, config=config, dtype=torch.float32) if pretrained else kind(config)
    if fields.get("tie_word_embeddings") is False and getattr(config, "tie_word_embeddings", False):
        _untie_head(model)
    return model


def _untie_head(model: Any) -> None:
    """Some config classes tie whatever their file says, and leave it to `from_pretrained` to see two stored tensors."""
    head = model.get_output_embeddings()
    if head is not None and head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(head.weight.detach().clone())


def _diffusers(source: str, fields: dict[str, Any], pretrained: bool) -> nn.Module:
    try:
        diffusers = importlib.import_module("diffusers")
    except ImportError:
        raise InputError(f"{source} is a diffusers config. Run: pip install diffusers") from None
    kind: Any = getattr(diffusers, fields["_class_name"], None)
    if not (isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin)):
        raise InputError(f"{source}: diffusers has no model class {fields['_class_name']!r}.")
    return kind.from_pretrained(source) if pretrained else kind.from_config(fields)  # type: ignore[attr-defined]
