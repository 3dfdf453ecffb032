"""Loads and saves peft adapters. Every use of peft's own machinery is here.

peft cannot load an adapter onto a base that is on the meta device: it moves the values there, which drops them, and
keeps no note of their folder. So `weights=` names that folder, and each rank reads its part as it does of the base.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright.core.errors import InputError
from shardwright.core.files import read_json
from shardwright.core.names import abridge
from shardwright.formats import hub_download
from shardwright.formats.checkpoint_manifest import is_training_checkpoint, pretrained_files, saved_later
from shardwright.formats.format_detection import open_values
from shardwright.torch.internals import in_place_version
from shardwright.torch.model_state import Slot
from shardwright.torch.storage.stored_tensors import read_tensor, saved_names
from shardwright.torch.storage.transformers_weights import Read, is_pretrained

CONFIG = "adapter_config.json"
_PREFIX = "base_model.model."  # of the names in an adapter's file, and in a model that peft has wrapped
_BOTH = "weights=[base, adapter_folder]"


def _is_peft(module: nn.Module) -> bool:
    return "peft" in sys.modules and isinstance(module, sys.modules["peft"].PeftModel)


def adapters_of(model: Any) -> Mapping[str, Any]:
    """The adapters' configs by name, whether peft wrapped the model or transformers' `add_adapter` changed it."""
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


def _without_shards(model: nn.Module) -> dict[str, torch.Tensor]:
    """The state dict with meta tensors for DTensors, which peft would gather without the rest of their group."""
    return {
        name: torch.empty(tensor.shape, device="meta") if isinstance(tensor, DTensor) else tensor
        for name, tensor in model.state_dict(keep_vars=True).items()
    }


def adapter_names(model: Any) -> set[str]:
    """The names of the tensors that peft would save: adapters, and the biases and embeddings that go with them."""
    from peft import get_peft_model_state_dict

    tensors = _without_shards(model)
    saved = {id(t) for name in adapters_of(model) for t in get_peft_model_state_dict(model, tensors, name).values()}
    return {name for name, tensor in tensors.items() if id(tensor) in saved or stored_name(model, name) is None}


def _was_loaded(model: Any, adapter: str, on_meta: Mapping[str, torch.Tensor]) -> bool:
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


def adapter_initialisers(model: Any) -> Iterator[Callable[[], object]]:
    for name, config in adapters_of(model).items():
        for module in model.modules():
            if hasattr(module, "reset_lora_parameters"):
                yield partial(module.reset_lora_parameters, name, config.init_lora_weights)


def sort_sources(model: Any, sources: Sequence[str]) -> tuple[str | None, dict[str, Path]]:
    """The base among the entries of `weights=`, and each adapter's file by its name. One folder may hold both."""
    bases, beside = [], []
    adapters: dict[str, Path] = {}
    for source in sources:
        found = _adapter_files(model, source) if adapters_of(model) else {}
        if twice := sorted(found.keys() & adapters.keys()):
            raise InputError(f"weights= has the adapter {twice[0]!r} twice. Name each folder after its adapter.")
        adapters |= found
        if not found:
            bases.append(source)
        elif not is_training_checkpoint(Path(source)):
            beside += [str(file) for file in pretrained_files(Path(source)) if not _is_adapter(file)]
    if bases[1:]:
        raise InputError(f"weights= takes one model and the adapters that it has, but not {abridge(bases)} together.")
    return next(iter(bases + beside), None), adapters


def _is_adapter(file: Path) -> bool:
    return file.name.startswith("adapter_model.")


def _adapter_files(model: Any, source: str) -> dict[str, Path]:
    """Each adapter's file. peft saves `default` in the folder itself, and any other in a subfolder of its name."""
    path, names = Path(source), list(adapters_of(model))
    if not path.exists() and hub_download.is_hub_id(source):
        if not _is_adapter(hub_download.download_first_file(source)):
            return {}
        path = hub_download.download_weights(source)
        hub_download.download(source, CONFIG)
    if is_training_checkpoint(path):
        later = saved_later(path)
        return _adapter_files(model, str(later)) if later else {}
    files = [path] if path.is_file() else pretrained_files(path)
    found = {name: file for name in names for file in pretrained_files(path / name)[:1] if _is_adapter(file)}
    if own := next(filter(_is_adapter, files), None):
        name = own.parent.name if own.parent.name in names else "default" if names[1:] else names[0]
        if name not in names:
            raise InputError(f"{source} could be any of the adapters {abridge(names)}. Name the folder after one.")
        found.setdefault(name, own)
    return found


def base_named_by(file: Path) -> str:
    """The model that an adapter was trained on."""
    config = read_json(file.with_name(CONFIG))
    if not isinstance(config, dict) or not config.get("base_model_name_or_path") or config.get("revision"):
        raise InputError(
            f"{file.parent} holds only an adapter, and its {CONFIG} names no base model, or only a revision of one. "
            f"Pass {_BOTH}."
        )
    return str(config["base_model_name_or_path"])


def saved_values(model: Any, slots: Mapping[str, Slot], files: Mapping[str, Path]) -> dict[str, tuple[Read, str]]:
    """Maps each tensor in the adapters' files to a function that reads it, and to the file's name."""
    values: dict[str, tuple[Read, str]] = {}
    for adapter, file in files.items():
        checkpoint = open_values(str(file))
        stored = {tensor.name.removeprefix(_PREFIX): tensor for tensor in checkpoint.tree}
        needed = _slots_by_key(model, slots, adapter, embeddings=False)
        known = _slots_by_key(model, slots, adapter, embeddings=True) | needed
        if missing := [key for key in needed if key not in stored]:
            raise InputError(f"{file} lacks {abridge(missing)}. Build the adapter from the {CONFIG} beside it.")
        if extra := [key for key in stored if key not in known]:
            raise InputError(f"The model lacks {abridge(extra)} of {file}. Build the adapter from its {CONFIG}.")
        values |= {known[key]: (partial(read_tensor, checkpoint, tensor), str(file)) for key, tensor in stored.items()}
    return values


def _slots_by_key(model: Any, slots: Mapping[str, Slot], adapter: str, embeddings: bool) -> dict[str, str]:
    """Maps the keys of an adapter's file, less their prefix, to the model's tensors. It may hold the `embeddings`."""
    from peft import get_peft_model_state_dict

    tensors = _without_shards(model)
    slot_of = {id(tensors[key]): name for name, keys in saved_names(model, slots).items() for key in keys}
    embeddings = embeddings and hasattr(model, "get_input_embeddings")
    saved = get_peft_model_state_dict(model, tensors, adapter, save_embedding_layers=embeddings)
    return {key.removeprefix(_PREFIX): slot_of[id(each)] for key, each in saved.items() if id(each) in slot_of}


def loaded_by_peft(model: Any, slots: Mapping[str, Slot], empty: Collection[str], stored: Collection[str]) -> set[str]:
    """Returns the tensors of the adapters that the user has loaded. Those in `stored` are for us to read.

    It refuses any adapter that can get no right values: one that lost them, or that starts from the base's weights.
    """
    loaded: set[str] = set()
    for adapter, config in adapters_of(model).items():
        on_meta = {name: slots[name].get() for name in empty if f".{adapter}." in f"{name}."}
        was_loaded = adapter not in stored and _was_loaded(model, adapter, on_meta)
        if was_loaded and on_meta:
            raise InputError(
                f"The adapter {adapter!r} was loaded onto a model on the meta device, where peft drops its values. "
                f"Pass its folder to parallelize: {_BOTH}, or weights=adapter_folder if its {CONFIG} names the base. "
                "To start a new adapter from a saved config, build it from dataclasses.replace(config)."
            )
        is_new = not was_loaded and adapter not in stored
        if getattr(config, "init_lora_weights", None) not in (True, False, "gaussian") or (is_new and config.use_dora):
            raise InputError(
                "These adapters may start from the weights under them, as DoRA's and PiSSA's do. Add them to a model "
                "that has its weights, and leave weights= out."
            )
        if was_loaded:
            loaded.update(_slots_by_key(model, slots, adapter, embeddings=False).values())
    return loaded
