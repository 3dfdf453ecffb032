"""Reads a model's config without importing a framework, and says what was given in place of one."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from shardwright.core.errors import InputError
from shardwright.core.files import is_yaml, read_json
from shardwright.formats import hub_download
from shardwright.formats.checkpoint import reading
from shardwright.formats.inference_exports import refuse_export, refuse_exports_among

_WEIGHTS = (".safetensors", ".pt", ".pth", ".bin", ".ckpt", ".npz", ".msgpack", ".h5", ".index", ".distcp")
_OTHER_CONFIGS = ("adapter_config.json", "model_index.json", "params.json")
_FUNCTION = "build the model in a function of your own, and pass file.py:function"
_GIVE = f"Give the model's config.json, its folder or its Hub id, or {_FUNCTION}."


def read_config(source: str) -> dict[str, Any]:
    """Reads a config file, the config.json of a folder, or that of a Hub id."""
    with reading(source, "config"):
        path = Path(source)
        if path.exists() and not path.is_dir():
            return _read_file(path)
        if not path.exists() and not hub_download.is_hub_id(source):
            raise InputError(f"{source}: no such file or folder.")
        file = _file_in(source, "config.json")
        config = read_json(file) if file else None
        # A repository of GGUF files may have a config with only the type, which would build a model of default sizes.
        if file is None or (isinstance(config, dict) and len(config) <= 1):
            names = _names_in(source)
            refuse_exports_among(names, source)
            if file is None:
                refuse_other_configs(names, source)
                raise InputError(f"{source} has no config.json, which says what model to build. {_GIVE}")
        return require_config(config, source)


def require_config(config: Any, source: str) -> dict[str, Any]:
    refuse_unbuildable(config, source)
    if not is_config(config):
        raise InputError(
            f"{source} is not a model's config: it has neither 'model_type' nor diffusers' '_class_name'. {_GIVE}"
        )
    return config


def is_config(document: Any) -> bool:
    return isinstance(document, dict) and isinstance(document.get("model_type", document.get("_class_name")), str)


def refuse_unbuildable(config: Any, source: str) -> None:
    """Explains the documents that describe a model, but from which none can be built."""
    if not isinstance(config, dict):
        return
    parts = [name for name, part in config.items() if isinstance(part, list) and part[:1] == ["diffusers"]]
    if parts and "_class_name" in config:
        part = next((name for name in parts if name in ("unet", "transformer")), parts[0])
        raise InputError(
            f"{source} is a diffusers pipeline of several models. Give the one to train, as in {part}/config.json."
        )
    if is_config(config):
        return
    if isinstance(config.get("peft_type"), str):
        base, rank = config.get("base_model_name_or_path"), config.get("r")
        raise InputError(
            f"{source} describes a PEFT adapter, and not the model under it. Give that model"
            + (f", {base!s:.200}" if base else "")
            + (f". To plan for its adapters, add --lora {rank}." if isinstance(rank, int) else ".")
        )
    if all(isinstance(config.get(key), int) for key in ("dim", "n_layers")) and "architectures" not in config:
        raise InputError(
            f"{source} has sizes in the form of Meta's and Mistral's params.json, with no 'model_type' to say what to "
            f"build. Give the config.json or the Hub id of the model's transformers version, or {_FUNCTION}."
        )
    sizes = ("hidden_size", "d_model", "n_embd", "vocab_size")
    if "architectures" in config or any(isinstance(config.get(key), int) for key in sizes):
        raise InputError(
            f"{source} has no 'model_type', the name by which transformers knows what to build. Add it, as in "
            f'"model_type": "llama". If transformers lacks the model, {_FUNCTION}.'
        )


def _read_file(path: Path) -> dict[str, Any]:
    refuse_export(path)
    beside = path.with_name("config.json")
    advice = f"Give {beside}, or its folder." if beside.is_file() else _GIVE
    if path.suffix.lower() in _WEIGHTS or path.name.endswith(".index.json"):
        raise InputError(f"{path} is a checkpoint, which does not say what the model computes. {advice}")
    if is_yaml(path):
        raise InputError(f"{path} is YAML, but a model's config is the JSON that transformers writes. {advice}")
    return require_config(read_json(path), str(path))


def refuse_other_configs(names: Collection[str], source: str) -> None:
    """For a folder or a repository that has these files, and no config.json."""
    for name in _OTHER_CONFIGS:
        if name in names and (file := _file_in(source, name)):
            refuse_unbuildable(read_json(file), source)


def _file_in(source: str, name: str) -> Path | None:
    if not Path(source).exists():
        return hub_download.download_if_there(source, name)
    return Path(source, name) if Path(source, name).exists() else None


def _names_in(source: str) -> list[str]:
    folder = Path(source)
    return sorted(file.name for file in folder.iterdir()) if folder.exists() else hub_download.file_names(source)
