"""Builds the transformers or diffusers model that a config describes. No code that it points to is ever run."""

import importlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import InputError, MissingExtraError, suggestion, summary

# Tried in turn when the config names no class, or one by a name that has been retired.
_TASKS = ("SPEECH_SEQ_2_SEQ", "SEQ_TO_SEQ_CAUSAL_LM", "MASKED_LM", "CAUSAL_LM", "IMAGE_CLASSIFICATION")
_RETIRED = "WithLMHeadModel"
_WRAPPER = re.compile(r"^(FSDP|TF|Flax)")  # on the name of a class that FSDP2 or another framework has saved


def has_weights(source: str) -> bool:
    path = Path(source)
    return not path.exists() or any(file.suffix in (".safetensors", ".bin") for file in path.glob("*"))


def build(source: str, config: dict[str, Any], pretrained: bool) -> nn.Module:
    """Builds the model in fp32 and in training mode, on torch's default device."""
    try:
        model = (_transformers if "model_type" in config else _diffusers)(source, config, pretrained)
    except (InputError, MissingExtraError):
        raise
    except Exception as error:
        raise InputError(f"Cannot build the model of {source}: {summary(error)}") from error
    return model.float().train()


def _without_code(config: dict[str, Any]) -> dict[str, Any]:
    """Drops the keys that name code or kernels to download and run in place of the library's own."""

    def keeps(key: str, value: Any) -> bool:
        chooses_kernel = "_implementation" in str(key) and value not in ("eager", "sdpa", "grouped_mm", "batched_mm")
        return not chooses_kernel and key not in ("auto_map", "quantization_config")

    kept = {key: value for key, value in config.items() if keeps(key, value)}
    return {key: _without_code(value) if isinstance(value, dict) else value for key, value in kept.items()}


def _transformers(source: str, written: dict[str, Any], pretrained: bool) -> nn.Module:
    fields = _without_code(written)
    try:
        import transformers
    except ImportError:
        raise MissingExtraError("transformers", "torch") from None
    if fields["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"{source}: transformers {transformers.__version__} has no model type {fields['model_type']!r:.100}."
            f"{suggestion(fields['model_type'][:100].lower(), transformers.CONFIG_MAPPING.keys())} "
            "If the model is newer than that, upgrade transformers. Or build the model "
            "in a function of your own, and pass file.py:function."
        )
    if own := _own_class(transformers, written):
        raise InputError(
            f"{source} names a class of its own, {own:.100}, which transformers {transformers.__version__} does not "
            f"have. Its layers may differ from the built-in model's, and we run no code from a config. "
            "Build the model in a function of your own, and pass file.py:function. If it is the built-in model, name "
            "that class under 'architectures' and remove 'auto_map'."
        )
    classes = [kind for name in fields.get("architectures") or () if (kind := _built_in(transformers, str(name)))]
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


def _built_in(transformers: Any, name: str) -> Any:
    """The model class of that name, if there is one. Early configs have LLaMAForCausalLM, so case does not count."""
    wanted = {name.lower(), _WRAPPER.sub("", name).lower()}
    names = [name] if hasattr(transformers, name) else [each for each in dir(transformers) if each.lower() in wanted]
    kinds = (getattr(transformers, each) for each in names)
    return next((k for k in kinds if isinstance(k, type) and issubclass(k, transformers.PreTrainedModel)), None)


def _own_class(transformers: Any, config: dict[str, Any]) -> str | None:
    """A model class that the config asks for and transformers lacks."""
    declared = [str(name) for name in config.get("architectures") or ()]
    if declared and not any(_built_in(transformers, name) or name.endswith(_RETIRED) for name in declared):
        return declared[0]
    return next(_mapped_own_classes(transformers, config), None)


def _mapped_own_classes(transformers: Any, config: dict[str, Any]) -> Iterator[str]:
    """The classes in `auto_map` that transformers lacks, unless it has since taken in the declared one."""
    auto_map = config.get("auto_map")
    entries = auto_map.items() if isinstance(auto_map, dict) else ()
    mapped = [str(target).rpartition(".")[2] for auto, target in entries if str(auto).startswith("AutoModel")]
    own = [name for name in mapped if not _built_in(transformers, name)]
    if set(mapped).difference(own).isdisjoint(map(str, config.get("architectures") or ())):
        yield from own
    for part in config.values():
        if isinstance(part, dict):
            yield from _mapped_own_classes(transformers, part)


def _untie_head(model: Any) -> None:
    """Unties the head. Some config classes tie whatever their file says, and leave this to `from_pretrained`."""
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
    return kind.from_pretrained(source) if pretrained else kind.from_config(_without_code(fields))  # type: ignore[attr-defined]
