"""Every use of transformers' and diffusers' own machinery for weights. tests/test_storage.py covers each."""

import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from shardwright.core.names import natural

Read = Callable[[], torch.Tensor]
Values = Callable[[Collection[str]], Iterator[tuple[str, torch.Tensor]]]


def is_pretrained(module: nn.Module) -> bool:
    return "transformers" in sys.modules and isinstance(module, sys.modules["transformers"].PreTrainedModel)


def is_diffusers(module: nn.Module) -> bool:
    return hasattr(module, "save_config")


def converted(model: Any, stored: Mapping[str, Read], expected: Collection[str]) -> tuple[set[str], Values]:
    """Returns the expected names that the stored tensors provide, and a function that reads wanted ones lazily."""
    if not is_pretrained(model):
        return set(stored) & set(expected), lambda wanted: ((n, read()) for n, read in stored.items() if n in wanted)
    plain, groups = _renamed(model, stored, expected)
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


def _renamed(model: Any, stored: Mapping[str, Read], expected: Collection[str]) -> tuple[dict[str, Read], dict]:
    """Returns the tensors that only need a new name, and a converter for each group that must be joined or split."""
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
    return plain, groups


def in_stored_form(model: Any, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Converts tensors as transformers would save them, unless that joins some, which other ranks may hold."""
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
    """Takes the stored generation config, with its stop tokens, unless the user has changed the model's own."""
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


def forget_tie(model: Any, name: str) -> None:
    """As `from_pretrained` does when it leaves a tensor untied."""
    model.all_tied_weights_keys.pop(name, None)


def vocabulary_dimensions(model: Any) -> dict[str, int]:
    """The tensors of a transformers model that have an entry for each token, each with that dimension.

    Copies on the meta device show what grows with the config's `vocab_size`, or in `resize_token_embeddings`.
    """
    found: dict[str, int] = {}

    def shapes(twin: nn.Module) -> dict[str, torch.Size]:
        return {name: tensor.shape for name, tensor in twin.state_dict().items()}

    def note_growth(larger: nn.Module) -> None:
        for name, shape in shapes(larger).items():
            pairs = list(zip(before.get(name, ()), shape, strict=False))
            changed = [dim for dim, (old, new) in enumerate(pairs) if old != new]
            if len(changed) == 1 and pairs[changed[0]] in {(size, size + 1) for size in sizes}:
                found[name] = changed[0]

    # A class may need more than its config to be built, or have no way to resize.
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"), torch.device("meta"), suppress(Exception):
        twin, config = type(model)(deepcopy(model.config)), deepcopy(model.config)
        before, parts = shapes(twin), list(_configs_with_a_vocabulary(config))
        sizes = {part.vocab_size for part in parts}
        with suppress(Exception):
            twin.resize_token_embeddings(twin.get_input_embeddings().num_embeddings + 1, mean_resizing=False)
            note_growth(twin)
        for part in parts:
            part.vocab_size += 1
        note_growth(type(model)(config))
    return found


def _configs_with_a_vocabulary(config: Any) -> Iterator[Any]:
    if isinstance(vars(config).get("vocab_size"), int):
        yield config
    for part in filter(None, (getattr(config, name) for name in config.sub_configs)):
        yield from _configs_with_a_vocabulary(part)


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
    """Whether the config says tied whatever was stored, as T5's does. In others the flag may change the model."""
    untied = type(config).from_dict(config.to_dict() | {"tie_word_embeddings": False})
    return bool(untied.tie_word_embeddings)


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
