"""Every use of transformers' and peft's own machinery for weights. tests/test_storage.py covers each."""

import re
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright.core.names import natural
from shardwright.torch.internals import in_place_version

PEFT_PREFIX = "base_model.model."  # of the names in an adapter's file, and in a model that peft has wrapped

Read = Callable[[], torch.Tensor]
Values = Callable[[Collection[str]], Iterator[tuple[str, torch.Tensor]]]


def is_pretrained(module: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].PreTrainedModel)


def is_diffusers(module: nn.Module) -> bool:
    return hasattr(module, "save_config")


def _is_peft(module: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel)


def adapters_of(model: Any) -> Mapping[str, Any]:
    """Their configs by name, whether peft has wrapped the model or transformers' `add_adapter` has changed it."""
    return getattr(model, "peft_config", {}) if _is_peft(model) or is_pretrained(model) else {}


def base_of(model: Any) -> Any:
    return model.get_base_model() if _is_peft(model) else model


def stored_name(model: Any, name: str) -> str | None:
    """What the model under the adapters calls this tensor; `None` for an adapter's own."""
    if not adapters_of(model):
        return name
    prefix = next(f"{path}.".lstrip(".") for path, module in model.named_modules() if module is base_of(model))
    adapters = "|".join(map(re.escape, adapters_of(model)))
    plain = re.sub(rf"\.(base_layer|original_module|modules_to_save\.({adapters}))(?=\.)", "", name)
    own = re.search(rf"\.({adapters})(\.|$)", plain) or not name.startswith(prefix)
    return None if own else plain.removeprefix(prefix)


def converted(model: Any, stored: Mapping[str, Read], expected: Collection[str]) -> tuple[set[str], Values]:
    """The expected names that the stored tensors provide, and what gives the wanted ones' values, each when due."""
    if not is_pretrained(model):
        return set(stored) & set(expected), lambda wanted: ((n, read()) for n, read in stored.items() if n in wanted)
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, rename_source_key

    transforms = get_model_conversion_mapping(model)
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    renamings = [each for each in transforms if not isinstance(each, WeightConverter)]
    known = dict.fromkeys(expected, True)
    plain: dict[str, Read] = {}
    groups: dict[str, Any] = {}
    for key in sorted(stored, key=natural):  # experts are stacked in this order
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name not in known:
            name, pattern = rename_source_key(key, [], [], model.base_model_prefix, known)
        if name in known and pattern is None:
            plain[name] = stored[key]
        elif name in known:
            if name not in groups:
                groups[name] = deepcopy(next(each for each in converters if pattern in each.source_patterns))
            groups[name].add_tensor(name, key, pattern, stored[key])
    results = {
        name: {name.replace(group.target_patterns[0], target) for target in group.target_patterns}
        for name, group in groups.items()
    }

    def values(wanted: Collection[str]) -> Iterator[tuple[str, torch.Tensor]]:
        yield from ((name, read()) for name, read in plain.items() if name in wanted)
        for first, group in groups.items():
            if not results[first].isdisjoint(wanted):
                for name, value in group.convert(first, model=model, config=model.config).items():
                    if name in wanted:
                        yield name, value[0] if isinstance(value, list) else value

    return set(plain).union(*results.values()), values


def in_stored_form(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """As transformers would save them. If that joins tensors, which other ranks may have, they keep their names."""
    if not is_pretrained(model):
        return tensors
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, revert_weight_conversion

    transforms = get_model_conversion_mapping(model, add_legacy=False)
    joins = any(isinstance(each, WeightConverter) and len(each.target_patterns) > 1 for each in transforms)
    return tensors if joins else revert_weight_conversion(model, tensors)


def _home_of(source: str) -> str | None:
    """The folder or Hub id whose configs go with these weights. A file of another name has none."""
    path = Path(source)
    if not path.is_file():
        return source
    return str(path.parent) if path.name.startswith(("model.safetensors", "pytorch_model.bin")) else None


def _stored_config(source: str) -> dict[str, Any]:
    from transformers import PreTrainedConfig

    with suppress(OSError):  # it has none
        if home := _home_of(source):
            return PreTrainedConfig.get_config_dict(home)[0]
    return {}


def outside_the_body(model: Any, names: Iterable[str], source: str) -> set[str]:
    """Those of the names that belong to a new head. If the stored model had this one's task, none do."""
    if not is_pretrained(model) or model.base_model is model:
        return set()
    outside = {name for name in names if not name.startswith(f"{model.base_model_prefix}.")}
    same_task = outside and type(model).__name__ in (_stored_config(source).get("architectures") or ())
    return set() if same_task else outside


def adopt_generation_config(model: Any, source: str) -> None:
    """As `from_pretrained` does, unless the user has changed the model's own. It holds the stop tokens."""
    if not (is_pretrained(model) and model.can_generate() and (home := _home_of(source))):
        return
    kind = type(model.generation_config)
    if model.generation_config == kind.from_model_config(model.config):
        try:
            model.generation_config = kind.from_pretrained(home)
        except OSError:  # older models keep these settings in their config
            if stored := _stored_config(source):
                model.generation_config = kind.from_model_config(stored)


def tied_on_loading(model: Any) -> Collection[str]:
    """The names that `from_pretrained` will tie to another."""
    return getattr(model, "all_tied_weights_keys", ()) if is_pretrained(model) else ()


def save_configs(model: Any, folder: Path) -> None:
    if is_diffusers(model):
        model.save_config(folder)
    elif is_pretrained(model):
        from transformers.dynamic_module_utils import custom_object_save

        config = deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        if _has_own_head(model) and _overrides_untying(config):
            config.tie_word_embeddings = False  # as it was stored. A reader that trusts the flag would drop the head.
        if model._auto_class is not None:  # its code is not transformers', and travels with it
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)


def _has_own_head(model: Any) -> bool:
    head = getattr(model.get_output_embeddings(), "weight", None)
    return sum(parameter is head for _, parameter in model.named_parameters(remove_duplicate=False)) == 1


def _overrides_untying(config: Any) -> bool:
    """T5's config says tied whatever was stored. In other configs the flag may change what the model computes."""
    untied = type(config).from_dict(config.to_dict() | {"tie_word_embeddings": False})
    return bool(untied.tie_word_embeddings)


def _without_shards(model: nn.Module) -> dict[str, torch.Tensor]:
    """The state dict, with blanks for DTensors. peft would gather those, on a rank whose team is not with it."""
    return {
        name: torch.empty(tensor.shape, device="meta") if isinstance(tensor, DTensor) else tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
    }


def adapter_names(model: Any) -> set[str]:
    """Of the tensors that peft would save: adapters, and whatever biases and embeddings go with them."""
    from peft import get_peft_model_state_dict

    tensors = _without_shards(model)
    saved = {id(t) for name in adapters_of(model) for t in get_peft_model_state_dict(model, tensors, name).values()}
    return {name for name, tensor in tensors.items() if id(tensor) in saved or stored_name(model, name) is None}


def adapter_keys(model: Any, adapter: str, embeddings: bool) -> dict[str, str]:
    """From the names in an adapter's file, less their prefix, to the state dict's. A file may have the embeddings."""
    from peft import get_peft_model_state_dict

    tensors = _without_shards(model)
    path_of = {id(tensor): path for path, tensor in tensors.items()}
    embeddings = embeddings and hasattr(model, "get_input_embeddings")
    saved = get_peft_model_state_dict(model, tensors, adapter, save_embedding_layers=embeddings)
    return {key.removeprefix(PEFT_PREFIX): path_of[id(each)] for key, each in saved.items() if id(each) in path_of}


def was_loaded(model: Any, adapter: str, on_meta: Mapping[str, torch.Tensor]) -> bool:
    """Whether saved values were loaded into an adapter. `on_meta` are those of its tensors that are on the meta device.

    Nothing records it, so this goes by the traces that each way of loading leaves.
    """
    config = adapters_of(model)[adapter]
    matrices = [tensor for name, tensor in on_meta.items() if name.endswith(f"lora_B.{adapter}.weight")]
    # A new matrix is initialised twice, by its layer and by peft, or else arrives here unwritten.
    writes = {in_place_version(matrix) for matrix in matrices if config.init_lora_weights}
    by_transformers = any(getattr(matrix, "_is_hf_initialized", False) for matrix in matrices)
    config_was_read = "_peft_version_missing" in vars(config)
    return by_transformers or bool(writes - {0, 2}) or (config_was_read and writes != {2})


def save_adapters(model: Any, adapters: dict[str, torch.Tensor], folder: Path) -> None:
    model.save_pretrained(folder, state_dict=_without_shards(model) | adapters)


def initialisers(model: nn.Module, owner: Any = None) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    """What building the model would do to its modules, inner ones first."""
    owner = model if is_pretrained(model) else owner
    for child in model.children():
        yield from initialisers(child, owner)
    for name in "reset_parameters", "_reset_parameters":
        if hasattr(model, name):
            yield model, getattr(model, name)
    if owner is not None:
        yield model, lambda: owner._init_weights(model)


def adapter_initialisers(model: Any) -> Iterator[Callable[[], object]]:
    for name, config in adapters_of(model).items():
        for module in model.modules():
            if hasattr(module, "reset_lora_parameters"):
                yield partial(module.reset_lora_parameters, name, config.init_lora_weights)


def plain_adapters(model: Any, continued: Collection[str]) -> bool:
    """Whether the adapters can be had without looking at the weights under them. The `continued` ones have values."""
    return all(
        getattr(config, "init_lora_weights", None) in (True, False, "gaussian")
        and (name in continued or not config.use_dora)
        for name, config in adapters_of(model).items()
    )
