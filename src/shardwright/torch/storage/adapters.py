"""Finds the saved values of a model's peft adapters, and the base model that goes under them.

peft cannot load an adapter onto a base that is on the meta device: it moves the values there, which drops them, and
keeps no note of their folder. So `weights=` names that folder, and each rank reads its part as it does of the base.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardwright.core.errors import InputError
from shardwright.core.files import read_json
from shardwright.core.names import abridge
from shardwright.formats import hub
from shardwright.formats.sources import open_values
from shardwright.formats.training_checkpoint import is_training_checkpoint, pretrained_files, saved_later
from shardwright.torch.model_state import Slot
from shardwright.torch.storage import library
from shardwright.torch.storage.names import saved_names
from shardwright.torch.storage.tensors import read_tensor

CONFIG = "adapter_config.json"
_BOTH = "weights=[base, adapter_folder]"


class Sources(NamedTuple):
    base: str | None
    adapters: dict[str, Path]  # the file of each adapter, by its name in the model


def sort_sources(model: Any, sources: Sequence[str]) -> Sources:
    """Tells the adapters among the entries of `weights=` from the base. One folder may hold both."""
    bases, beside = [], []
    adapters: dict[str, Path] = {}
    for source in sources:
        found = _adapter_files(model, source) if library.adapters_of(model) else {}
        if twice := sorted(found.keys() & adapters.keys()):
            raise InputError(f"weights= has the adapter {twice[0]!r} twice. Name each folder after its adapter.")
        adapters |= found
        if not found:
            bases.append(source)
        elif not is_training_checkpoint(Path(source)):
            beside += [str(file) for file in pretrained_files(Path(source)) if not _is_adapter(file)]
    if bases[1:]:
        raise InputError(f"weights= takes one model and the adapters that it has, but not {abridge(bases)} together.")
    return Sources(next(iter(bases + beside), None), adapters)


def _is_adapter(file: Path) -> bool:
    return file.name.startswith("adapter_model.")


def _adapter_files(model: Any, source: str) -> dict[str, Path]:
    """peft saves the adapter `default` in the folder itself, and any other in a subfolder of its name."""
    path, names = Path(source), list(library.adapters_of(model))
    if not path.exists() and hub.is_hub_id(source) and _is_adapter(path := hub.download_weights(source)):
        hub.download(source, CONFIG)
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


def saved_values(
    model: Any, slots: Mapping[str, Slot], files: Mapping[str, Path]
) -> dict[str, tuple[library.Read, str]]:
    """For each tensor that the adapters' files hold, what reads it and the file's name."""
    values: dict[str, tuple[library.Read, str]] = {}
    for adapter, file in files.items():
        checkpoint = open_values(str(file))
        stored = {tensor.name.removeprefix(library.PEFT_PREFIX): tensor for tensor in checkpoint.tree}
        needed = _slots_by_key(model, slots, adapter, embeddings=False)
        known = _slots_by_key(model, slots, adapter, embeddings=True) | needed
        if missing := [key for key in needed if key not in stored]:
            raise InputError(f"{file} lacks {abridge(missing)}. Build the adapter from the {CONFIG} beside it.")
        if extra := [key for key in stored if key not in known]:
            raise InputError(f"The model lacks {abridge(extra)} of {file}. Build the adapter from its {CONFIG}.")
        values |= {known[key]: (partial(read_tensor, checkpoint, tensor), str(file)) for key, tensor in stored.items()}
    return values


def _slots_by_key(model: Any, slots: Mapping[str, Slot], adapter: str, embeddings: bool) -> dict[str, str]:
    slot_of = {path: name for name, paths in saved_names(model, slots).items() for path in paths}
    return {key: slot_of[path] for key, path in library.adapter_keys(model, adapter, embeddings).items()}


def loaded_by_peft(
    model: Any, slots: Mapping[str, Slot], empty: Collection[str], files: Collection[str]
) -> dict[str, set[str]]:
    """The tensors of each adapter that the user has loaded, other than those in `files`. All must have values."""
    loaded = {}
    for adapter in library.adapters_of(model):
        on_meta = {name: slots[name].get() for name in empty if f".{adapter}." in f"{name}."}
        if adapter in files or not library.was_loaded(model, adapter, on_meta):
            continue
        loaded[adapter] = set(_slots_by_key(model, slots, adapter, embeddings=False).values())
        if on_meta:
            raise InputError(
                f"The adapter {adapter!r} was loaded onto a model on the meta device, where peft drops its values. "
                f"Pass its folder to parallelize: {_BOTH}, or weights=adapter_folder if its {CONFIG} names the base. "
                "To start a new adapter from a saved config, build it from dataclasses.replace(config)."
            )
    return loaded
