"""Finds the logical axis rules that a MaxText config puts in force, which may stand in other files."""

import os
from pathlib import Path
from typing import Any

from shardwright.core.errors import InputError
from shardwright.core.files import is_yaml
from shardwright.core.yaml_files import read_yaml

RULES = "logical_axis_rules"
MAX_BASE_CONFIGS = 16
_OWN_KEYS = ("base_config", "mesh_axes", "model_name", "base_emb_dim", "decoder_block", "per_device_batch_size")


def is_maxtext_config(document: Any) -> bool:
    return isinstance(document, dict) and any(key in document for key in (RULES, *_OWN_KEYS))


def with_rules_in_force(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """As in MaxText, a config's rules replace those of its `base_config`, and a model's file replaces them by name.

    A `custom_mesh_and_rule` replaces them all.
    """
    config = _inherited(config, path)
    if custom := config.get("custom_mesh_and_rule"):
        file = _require(f"custom_mesh_and_rule/{custom}.yml", path, "custom_mesh_and_rule")
        return config | _mapping(file)
    file_of_model = _find(f"models/{config['model_name']}.yml", path) if "model_name" in config else None
    model = _mapping(file_of_model) if file_of_model else {}
    rules, newer = config[RULES], model.get(RULES)
    if not (newer and isinstance(newer, list) and isinstance(rules, list)):
        return config
    names = [rule[:1] for rule in newer if isinstance(rule, list)]
    kept = [rule for rule in rules if not (isinstance(rule, list) and rule[:1] in names)]
    return config | {RULES: newer if model.get("override_logical_axis_rules") is True else kept + newer}


def _inherited(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Follows `base_config` only as far as the first file with rules."""
    files = [path]
    while RULES not in config:
        if not (base := config.pop("base_config", None)):
            raise InputError(
                f"{files[-1]} has neither {RULES} nor a base_config to take them from. "
                "Give the config that has them, such as MaxText's base.yml."
            )
        files.append(_require(str(base), files[-1], "base_config"))
        if any(map(files[-1].samefile, files[:-1])):
            raise InputError(f"{path}: base_config leads in a circle: {' -> '.join(file.name for file in files)}.")
        if len(files) > MAX_BASE_CONFIGS + 1:
            raise InputError(f"{path}: base_config leads through more than the limit of {MAX_BASE_CONFIGS} files.")
        config = _mapping(files[-1]) | config
    return config


def _find(name: str, config: Path) -> Path | None:
    """A YAML file beside the config, or in the `configs` folder above it, where MaxText keeps its own."""
    folders = [config.parent, *(folder for folder in config.resolve().parents if folder.name == "configs")]
    files = (folder / name for folder in folders if is_yaml(name))
    return next(filter(os.path.isfile, files), None)


def _require(name: str, config: Path, key: str) -> Path:
    if file := _find(name, config):
        return file
    raise InputError(
        f"{config} takes its {RULES} from its {key}, {name!r:.200}, but there is no such YAML file beside it. "
        "Copy that file there, or give it as the rules."
    )


def _mapping(file: Path) -> dict[str, Any]:
    if not isinstance(document := read_yaml(file), dict):
        raise InputError(f"{file} is not a config: it should have keys and values.")
    return document
