"""Every use of transformers' and peft's own machinery for weights. tests/test_storage.py covers each."""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from typing import Any

import torch
from torch import nn

from shardwright.core.names import natural

Read = Callable[[], torch.Tensor]


def is_pretrained(module: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].PreTrainedModel)


def is_peft(module: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel)


def base_of(model: Any) -> Any:
    return model.get_base_model() if is_peft(model) else model


def stored_name(model: Any, name: str) -> str | None:
    """What the model under the adapters calls this tensor; `None` for an adapter's own."""
    if not is_peft(model):
        return name
    prefix = next(path for path, module in model.named_modules() if module is base_of(model)) + "."
    adapters = "|".join(map(re.escape, model.peft_config))
    plain = re.sub(rf"\.(base_layer|original_module|modules_to_save\.({adapters}))(?=\.)", "", name)
    own = re.search(rf"\.({adapters})(\.|$)", plain) or not name.startswith(prefix)
    return None if own else plain.removeprefix(prefix)


def converted(
    model: Any, stored: Mapping[str, Read], expected: Collection[str], wanted: Collection[str]
) -> tuple[set[str], Iterator[tuple[str, torch.Tensor]]]:
    """The expected names that the stored tensors provide, and the wanted ones' values, each read when it is due."""
    if not is_pretrained(model):
        return set(stored) & set(expected), ((name, read()) for name, read in stored.items() if name in wanted)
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

    def values() -> Iterator[tuple[str, torch.Tensor]]:
        yield from ((name, read()) for name, read in plain.items() if name in wanted)
        for first, group in groups.items():
            if not results[first].isdisjoint(wanted):
                for name, value in group.convert(first, model=model, config=model.config).items():
                    yield from [(name, value[0] if isinstance(value, list) else value)] * (name in wanted)

    return set(plain).union(*results.values()), values()


def in_stored_form(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """As transformers would save them. If that joins tensors, which other ranks may have, they keep their names."""
    if not is_pretrained(model):
        return tensors
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, revert_weight_conversion

    transforms = get_model_conversion_mapping(model, add_legacy=False)
    joins = any(isinstance(each, WeightConverter) and len(each.target_patterns) > 1 for each in transforms)
    return tensors if joins else revert_weight_conversion(model, tensors)


def adopt_generation_config(model: Any, source: str) -> None:
    """As `from_pretrained` does, unless the user has changed the model's own. It holds the stop tokens."""
    if is_pretrained(model) and model.can_generate():
        kind = type(model.generation_config)
        if model.generation_config == kind.from_model_config(model.config):
            with suppress(OSError):  # it has none
                model.generation_config = kind.from_pretrained(source)


def adapter_names(model: Any) -> set[str]:
    """Of the tensors that peft would save: adapters, and whatever biases and embeddings go with them."""
    from peft import get_peft_model_state_dict

    tensors = model.state_dict(keep_vars=True)
    saved = {id(t) for name in model.peft_config for t in get_peft_model_state_dict(model, tensors, name).values()}
    return {name for name, tensor in tensors.items() if id(tensor) in saved or stored_name(model, name) is None}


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


def adapter_initialisers(model: Any) -> Iterator[tuple[nn.Module, Callable[[], object]]]:
    for name, config in model.peft_config.items() if is_peft(model) else ():
        for module in model.modules():
            if hasattr(module, "reset_lora_parameters"):
                yield module, lambda m=module, n=name, c=config: m.reset_lora_parameters(n, c.init_lora_weights)  # type: ignore[misc]


def plain_adapters(model: Any) -> bool:
    """Whether the adapters can be made without looking at the weights under them."""
    configs = model.peft_config.values() if is_peft(model) else ()
    return all(
        getattr(config, "init_lora_weights", None) in (True, False, "gaussian") and not config.use_dora
        for config in configs
    )
