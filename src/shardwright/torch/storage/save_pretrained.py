"""Writes what `from_pretrained` loads. Each rank writes its own files, so no rank ever has the whole model."""

import json
import re
import shutil
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from shardwright.core.files import flush, format_json, write_text, writing
from shardwright.formats.checkpoint_manifest import FOLLOWS_KEY, latest_save
from shardwright.formats.safetensors import CHECKSUMS_KEY
from shardwright.report.progress import announcing
from shardwright.torch.model_state import checksum
from shardwright.torch.runtime.absent_parameters import absent_on_meta
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.runtime.rank_coordination import Ranks
from shardwright.torch.storage.distributed_writer import staging, writing_safetensors
from shardwright.torch.storage.peft_adapters import adapter_names, adapters_of, save_adapters
from shardwright.torch.storage.stored_tensors import saved_names
from shardwright.torch.storage.transformers_weights import in_stored_form, is_diffusers, save_configs, tied_on_loading

FILE_BYTES = 2**28  # a rank copies a file's tensors while it writes them


def save_pretrained(path: Path, model: Any, weights: Weights) -> None:
    ranks, stem = weights.ranks, "diffusion_pytorch_model" if is_diffusers(model) else "model"
    with absent_on_meta(weights.slots):
        names = _own_names(model, weights)
        with announcing(f"Saving {path}"), staging(path, ranks) as (work, token):
            if adapters_of(model):
                _write_adapters(work, model, names, weights)
            else:
                # An earlier model's files keep their names until the new index has taken the old one's place.
                _write_shards(work, model, names, weights, stem, f"-{token[:8]}" if work.parent == path else "")
            with ranks.all_or_none(), writing(path):
                if ranks.rank == 0:
                    _move_up(work, None if adapters_of(model) else stem)


def _own_names(model: Any, weights: Weights) -> dict[str, str]:
    """The names that this rank saves or has a part of, each with the name of its slot.

    transformers ties weights again as it loads, and takes one name. For any other model, all names are saved.
    """
    names: dict[str, str] = {}
    followers, plan = tied_on_loading(model), weights.plan
    gathering = plan.ranks_per_copy
    for name, paths in saved_names(model, weights.slots).items():
        if weights.ranks.rank % plan.mesh.stride("pp") < gathering and weights.is_first_holder(name):
            names |= dict.fromkeys([p for p in paths if p not in followers] or paths[:1], name)
    return names


def _writes(ranks: Ranks) -> bool:
    return ranks.rank == ranks.stage_ranks[0] and ranks.dp_rank == 0


def _write_adapters(work: Path, model: Any, names: dict[str, str], weights: Weights) -> None:
    """Gathers the adapters, which are small, and has rank 0 write them."""
    ranks = weights.ranks
    with ranks.all_or_none():
        wanted = sorted(adapter_names(model).intersection(names))
    with ranks.connected():
        own = {name: weights.full(names[name]).cpu() for name in wanted}
        adapters = {
            name: tensor for part in ranks.share(own if _writes(ranks) else {}) for name, tensor in part.items()
        }
    with ranks.all_or_none(), writing_safetensors(work.parent):
        if ranks.rank == 0:
            with suppress(FileNotFoundError):  # peft adds to the user's card
                shutil.copy(work.parent / "README.md", work)
            save_adapters(model, adapters, work)
            for file in list(work.rglob("*.safetensors")):  # peft writes no metadata but its own
                tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
                _write_file(tensors, file, latest_save(work.parent))


def _write_shards(work: Path, model: Any, names: dict[str, str], weights: Weights, stem: str, tag: str) -> None:
    """The ranks that share a file's tensors gather them, one file at a time, and the first of those ranks writes it."""
    ranks, files = weights.ranks, list(_files({path: weights.slots[name].get() for path, name in names.items()}))
    with ranks.all_or_none(), writing(work):  # first, since transformers may refuse a config
        if ranks.rank == 0:
            save_configs(model, work)
    with ranks.connected():
        counts = ranks.share(len(files) if _writes(ranks) else 0)
    where: dict[str, str] = {}
    size_bytes, follows = 0, latest_save(work.parent)
    for number, paths in enumerate(files + [[]] * (max(counts) - len(files)), 1 + sum(counts[: ranks.rank])):
        with ranks.connected():
            tensors = {path: weights.full(names[path]) for path in paths}
        with ranks.all_or_none(), writing_safetensors(work.parent):
            if tensors and _writes(ranks):
                file = work / f"{stem}{tag}-{number:05}-of-{sum(counts):05}.safetensors"
                stored = in_stored_form(model, tensors)
                _write_file(stored, file, follows)
                where |= dict.fromkeys(stored, file.name)
                size_bytes += sum(tensor.nbytes for tensor in stored.values())
    with ranks.connected():
        parts = ranks.share((where, size_bytes))
    with ranks.all_or_none(), writing(work):
        if ranks.rank == 0:
            weight_map = {name: file for where, _ in parts for name, file in where.items()}
            index = {"metadata": {"total_size": sum(size for _, size in parts)}, "weight_map": weight_map}
            write_text(work / f"{stem}.safetensors.index.json", format_json(index) + "\n")


def _write_file(tensors: dict[str, torch.Tensor], file: Path, follows: str) -> None:
    """`follows` is the training save that the folder holds, which these weights are later than."""
    tensors = _apart(tensors)
    checksums = json.dumps({name: checksum(tensor) for name, tensor in tensors.items()}, separators=(",", ":"))
    save_file(tensors, file, {"format": "pt", FOLLOWS_KEY: follows, CHECKSUMS_KEY: checksums})
    flush(file)


def _apart(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies the tensors that share memory, since safetensors refuses those."""
    sharers = Counter(tensor.untyped_storage().data_ptr() for tensor in tensors.values())
    return {
        name: tensor.to("cpu", copy=sharers[tensor.untyped_storage().data_ptr()] > 1).contiguous()
        for name, tensor in tensors.items()
    }


def _files(tensors: dict[str, torch.Tensor]) -> Iterator[list[str]]:
    names: list[str] = []
    size_bytes = 0
    for name, tensor in tensors.items():
        if names and size_bytes + tensor.nbytes > FILE_BYTES:
            yield names
            names, size_bytes = [], 0
        names.append(name)
        size_bytes += tensor.nbytes
    if names:
        yield names


def _move_up(work: Path, stem: str | None) -> None:
    """Moves the staged files into place, the index last. Other files there, such as a tokenizer's, stay."""
    files = sorted((file for file in work.rglob("*") if file.is_file()), key=lambda f: f.name.endswith(".index.json"))
    for file in files:
        with suppress(OSError):  # some file systems have no modes
            file.chmod(work.stat().st_mode & 0o666)  # safetensors ignores the umask, and shuts out all but the owner
        flush(file)
    for file in files:  # only now, since some file systems report a full disk as late as the flush
        target = work.parent / file.relative_to(work)
        target.parent.mkdir(exist_ok=True)
        file.replace(target)
    flush(work.parent)
    for old in work.parent.iterdir() if stem else ():
        superseded = re.fullmatch(rf"{stem}((-[0-9a-f]{{8}})?-[0-9]+-of-[0-9]+)?\.safetensors", old.name)
        if superseded and work / old.name not in files:
            old.unlink()
        elif old.name == "adapter_config.json":  # from_pretrained would put an earlier model's adapters on this one
            old.replace(old.with_name(f"{old.name}.old"))
    shutil.rmtree(work)
