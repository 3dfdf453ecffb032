"""Training checkpoints. Everything is keyed by the model's own names, so any plan can load what another saved."""

import json
import random
from collections.abc import Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from shardwright.core.errors import InputError
from shardwright.core.files import MAX_TEXT_BYTES, writing
from shardwright.core.plan import ModelRecord
from shardwright.formats.checkpoint import Checkpoint, reading
from shardwright.formats.checkpoint_manifest import FORMAT, Manifest, commit_save, read_manifest, read_part
from shardwright.report.progress import announcing
from shardwright.torch.runtime.absent_parameters import Absent, absent_on_meta
from shardwright.torch.runtime.dtensor_shards import pieces, placed_like
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.storage.distributed_writer import chunks, staging, write_distributed
from shardwright.torch.storage.json_serialization import pack, unpack
from shardwright.torch.storage.stored_tensors import read_tensor

READ_BYTES = 2**26


def save(
    path: Path, model: nn.Module, record: ModelRecord, weights: Weights, optimizer: Optimizer | None, extra: Any
) -> None:
    ranks = weights.ranks
    state: dict[str, torch.Tensor] = {}
    with ranks.all_or_none():
        with absent_on_meta(weights.slots):
            persistent = set(model.state_dict(keep_vars=True))
        tensors = {name: weights.slots[name].get().detach() for name in weights.own}
        own = {"random": pack(_random_state(), f"random/{ranks.rank}", state)}
        own |= {"extra": pack(extra, "extra", state)} if ranks.rank == 0 else {}
        own |= {"optimizer": _pack_optimizer(optimizer, weights, state)} if optimizer else {}
    with ranks.connected():
        parts = ranks.share(own)
    generators = [part["random"] for part in parts]
    contents = {
        "extra": parts[0]["extra"],
        "replicas": ranks.mesh.dp,
        "parts": len(ranks.stage_ranks),
        "random": generators,
    }
    if optimizer:
        members = {name: member for part in parts for name, member in part["optimizer"]["members"].items()}
        contents["optimizer"] = parts[0]["optimizer"] | {"members": members}
    # Buffers that the model would not save may still change in training.
    state |= {f"buffer/{name}": tensors.pop(name) for name in list(tensors) if name not in persistent}
    with announcing(f"Saving {path}"), staging(path, ranks) as (work, _):
        manifest = Manifest(FORMAT, work.name, record.fingerprint, record.tied, contents)
        if len(json.dumps(asdict(manifest))) > MAX_TEXT_BYTES - 1024:  # with room for the checksums
            raise InputError(f"extra takes more than {MAX_TEXT_BYTES >> 20} MiB as text. Keep long lists in tensors.")
        for part, content in ("model", tensors), ("state", state):
            write_distributed(content, work / part, ranks)
        with ranks.all_or_none(), writing(path):
            if ranks.rank == 0:
                commit_save(manifest, work.parent)


def load(path: Path, model: nn.Module, record: ModelRecord, weights: Weights, optimizer: Optimizer | None) -> Any:
    """Returns the saved `extra`. Nothing is changed unless every rank has found all that it needs, undamaged."""
    ranks = weights.ranks
    with announcing(f"Reading {path}"), ranks.all_or_none(), reading(path, "training checkpoint"):
        manifest = read_manifest(path)
        if manifest.fingerprint != record.fingerprint:
            raise InputError(f"{path} is a checkpoint of another model: the parameters' names or shapes differ.")
        stored, state = (_Stored(read_part(path, manifest, part)) for part in ("model", "state"))
        places = {name: (stored, name) if name in stored.tensors else (state, f"buffer/{name}") for name in weights.own}
        for name, (part, key) in places.items():
            if key not in part.tensors or part.tensors[key].shape != tuple(weights.slots[name].get().shape):
                raise InputError(f"{path} has no {name} of shape {list(weights.slots[name].get().shape)}.")
            part.check(key, weights.slots[name].get())
        saved = manifest.state
        if optimizer and "optimizer" not in saved:
            raise InputError(f"{path} was saved without an optimizer. Load it without one.")
        optimizer_state = optimizer and _unpack_optimizer(saved["optimizer"], optimizer, weights, state)
        # Under another layout, a rank takes the generators of one that had its replica's data.
        parts = saved.get("parts", 1)
        same = (len(saved["random"]), saved["replicas"], parts) == (ranks.size, ranks.mesh.dp, len(ranks.stage_ranks))
        saver = ranks.rank if same else ranks.dp_rank % saved["replicas"] * parts
        generators = unpack(saved["random"][saver], state.read)
        extra = unpack(saved["extra"], state.read)
    with announcing(f"Reading {path}"), ranks.all_or_none():
        for name, (part, key) in places.items():
            part.read_into(key, weights.slots[name].get())
        if optimizer and optimizer_state:
            optimizer.load_state_dict(optimizer_state)
        model.zero_grad()
        _set_random_state(generators)
    return extra


class _Stored:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.tensors = {tensor.name: tensor for tensor in checkpoint.tree}

    def read(self, key: str, beside: torch.Tensor | None = None) -> torch.Tensor:
        """State that goes `beside` a sharded parameter is sharded like it if it has its shape."""
        tensor = self.tensors[key]
        if not isinstance(beside, DTensor) or key.endswith("/step"):
            return read_tensor(self.checkpoint, tensor)
        if tensor.shape != tuple(beside.shape):
            return DTensor.from_local(read_tensor(self.checkpoint, tensor), beside.device_mesh)
        return placed_like(beside, partial(read_tensor, self.checkpoint, tensor), getattr(torch, str(tensor.dtype)))

    def check(self, key: str, tensor: torch.Tensor) -> None:
        """Checks the checksums of the parts that `read_into` will read."""
        for window, _ in pieces(tensor):
            self.checkpoint.check(self.tensors[key], window)

    def read_into(self, key: str, tensor: torch.Tensor) -> None:
        """Copies a stored tensor in a few rows at a time, so that loading takes little memory."""
        for window, rows in chunks(tensor, READ_BYTES):
            value = read_tensor(self.checkpoint, self.tensors[key], window).to(rows)
            if not torch.equal(rows, value):  # an expanded buffer cannot be written
                rows.copy_(value)


def _names(optimizer: Optimizer, weights: Weights) -> list[list[str | None]]:
    """The names of each group's parameters; `None` for other ranks', and for the dummy of a rank without any."""
    names = {id(weights.slots[name].get()): name for name in weights.local}
    for parameter in (parameter for group in optimizer.param_groups for parameter in group["params"]):
        if id(parameter) not in names and parameter.numel() and not isinstance(parameter, Absent):
            raise InputError("The optimizer has a parameter that is not the model's. Make it from split.parameters().")
    return [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]


def _pack_optimizer(optimizer: Optimizer, weights: Weights, tensors: dict[str, torch.Tensor]) -> dict[str, Any]:
    groups: list[Any] = []
    members = {}
    for group, names in zip(optimizer.param_groups, _names(optimizer, weights), strict=True):
        options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
        groups.append(pack(options, f"group/{weights.ranks.rank}/{len(groups)}", tensors))
        for name, parameter in zip(names, group["params"], strict=True):
            if name is not None:
                state = dict(optimizer.state.get(parameter, {}))
                for key, value in state.items():
                    if isinstance(value, DTensor) and value.placements != parameter.placements:
                        state[key] = value.full_tensor()
                members[name] = {"options": groups[-1], "state": pack(state, f"optimizer/{name}", tensors)}
    return {"kind": type(optimizer).__name__, "groups": groups, "members": members}


def _unpack_optimizer(saved: Any, optimizer: Optimizer, weights: Weights, stored: _Stored) -> dict[str, Any]:
    if saved["kind"] != type(optimizer).__name__:
        raise InputError(f"The checkpoint has the state of {saved['kind']}, not of {type(optimizer).__name__}.")
    result: dict[str, Any] = optimizer.state_dict() | {"state": {}}
    members = saved["members"]
    for index, (group, names) in enumerate(zip(result["param_groups"], _names(optimizer, weights), strict=True)):
        known = {number: name for number, name in zip(group["params"], names, strict=True) if name in members}
        options = [members[name]["options"] for name in known.values()] + saved["groups"][index : index + 1]
        group.update(unpack(options[0], stored.read) if options else {})
        for number, name in known.items():
            parameter = weights.slots[str(name)].get()
            if state := unpack(members[name]["state"], lambda key, beside=parameter: stored.read(key, beside)):  # type: ignore[misc]
                result["state"][number] = state
    return result


def _random_state() -> dict[str, Any]:
    version, numbers, gauss = random.getstate()
    python = version, np.array(numbers), gauss
    state = {"torch": torch.get_rng_state(), "numpy": np.random.get_state(), "python": python}
    return state | ({"cuda": torch.cuda.get_rng_state()} if torch.cuda.is_initialized() else {})


def _set_random_state(state: Mapping[str, Any]) -> None:
    version, numbers, gauss = state["python"]
    random.setstate((version, tuple(numbers.tolist()), gauss))
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_initialized():
        torch.cuda.set_rng_state(state["cuda"])
