"""Unties what the model ties and a checkpoint stores with different values, as `from_pretrained` does.

Some config classes tie the head whatever their file says, so only the stored values show that it has its own.
"""

import hashlib
import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.core.graph import fingerprint
from shardwright.core.names import abridge, size_text
from shardwright.core.plan import Plan
from shardwright.torch.model_state import Place, Slot, find_slots
from shardwright.torch.runtime.absent_parameters import Absent, absent_on_meta
from shardwright.torch.runtime.rank_coordination import Ranks
from shardwright.torch.runtime.stale_parameters import ReplacedParameters
from shardwright.torch.storage.base_checkpoint import BaseCheckpoint, Sources, find_sources
from shardwright.torch.storage.peft_adapters import base_of, stored_name
from shardwright.torch.storage.stored_tensors import saved_names
from shardwright.torch.storage.transformers_weights import forget_tie, tied_on_loading
from shardwright.torch.storage.untied_plan import calls_owner, untied_plan


class TieDigests(NamedTuple):
    """What one rank has read of the ties that are stored under several names."""

    source: str
    by_tie: dict[str, dict[str, bytes]]  # a digest of the stored value, for some of the tie's keys in the state dict


def digest_ties(model: nn.Module, plan: Plan, source: Sources, ranks: Ranks) -> TieDigests | None:
    """Each stored name is read by one rank, whose stage needs that value anyway. `None` if there is nothing to do."""
    slots = find_slots(model)
    empty = [name for name, slot in slots.items() if slot.get().is_meta and not isinstance(slot.get(), Absent)]
    with absent_on_meta(slots):
        ties = [name for name, keys in saved_names(model, slots).items() if keys[1:]]
        if not ties or (base := find_sources(model, slots, empty, source)[0]) is None:
            return None
        checkpoint = BaseCheckpoint(model, slots, base)
        by_tie: dict[str, dict[str, bytes]] = {}
        for name in ties:
            aliases, dtype = checkpoint.stored_aliases(name), slots[name].get().dtype
            if len(set(aliases.values())) > 1:
                own = {key: alias for key, alias in aliases.items() if _reader(plan, name, key) == ranks.rank}
                digests = {alias: _digest(value.to(dtype)) for alias, value in checkpoint.values(set(own.values()))}
                by_tie[name] = {key: digests[alias] for key, alias in own.items()}
    return TieDigests(base, by_tie)


def untie_as_stored(model: nn.Module, plan: Plan, notes: Sequence[TieDigests | None]) -> Plan:
    """Takes every rank's digests. Returns the plan for the model as it then is."""
    read = [note for note in notes if note is not None]
    if len(read) < len(notes):
        return plan
    slots, untied = find_slots(model), {}
    for name in read[0].by_tie:
        digests = {key: digest for note in read for key, digest in note.by_tie[name].items()}
        if len(set(digests.values())) > 1:
            untied[name] = _parts_as_stored(model, slots[name], digests, read[0].source)
    if not untied:
        return plan
    for name, parts in untied.items():
        _untie(model, slots[name], parts)
    paths = {name: [[place.path for place in part] for part in parts] for name, parts in untied.items()}
    changed = untied_plan(plan, model, paths)
    if plan.estimate.fits and not changed.estimate.fits and not plan.edits:
        heads = [part[0] for parts in paths.values() for part in parts[1:]]
        warnings.warn(
            f"{read[0].source} has values of its own for {abridge(heads)}, which the plan took for tied. Untied, a "
            f"device is predicted to need {size_text(changed.estimate.peak_bytes[changed.fullest])}, and to run out "
            f"of memory. For a plan that counts it, untie it first: {_by_hand(heads[0])}",
            stacklevel=4,
        )
    return changed


def untie_as_planned(model: nn.Module, plan: Plan) -> None:
    """Unties the model if that makes it the plan's, as when the command line planned it from its config."""
    if not isinstance(model, nn.Module) or not tied_on_loading(base_of(model)):
        return
    planned = {name for stage in plan.stages for name in stage.parameters}
    slots = {name: slot for name, slot in find_slots(model).items() if slot.kind == "parameter"}
    parts = {}
    for name, slot in slots.items():
        own = planned.intersection(place.path for place in slot.places)
        parts[name] = _parts(slot, _followers(model, own) if len(own) > 1 else ())
    shapes = ((part[0].path, slots[name].get().shape) for name in slots for part in parts[name])
    if any(its[1:] for its in parts.values()) and fingerprint(shapes) == plan.model.fingerprint:
        for name in filter(lambda name: parts[name][1:], slots):
            _untie(model, slots[name], parts[name])


def _reader(plan: Plan, tie: str, key: str) -> int:
    holders = [stage for stage in plan.stages if tie in stage.parameters] or plan.stages  # all hold a buffer
    stage = next((stage for stage in holders if calls_owner(stage, key)), holders[0])
    return plan.mesh.moved(0, pp=stage.device)


def _digest(value: torch.Tensor) -> bytes:
    digest = hashlib.sha256(str(list(value.shape)).encode())
    digest.update(value.reshape(-1).view(torch.uint8).numpy().data)
    return digest.digest()


def _followers(model: nn.Module, paths: Collection[str]) -> set[str]:
    """Those of the paths that transformers ties to another tensor, unless a checkpoint has other values for them."""
    return {path for path in paths if stored_name(model, path) in tied_on_loading(base_of(model))}


def _parts_as_stored(model: nn.Module, slot: Slot, digests: Mapping[str, bytes], source: str) -> list[list[Place]]:
    """A follower leaves the tie if its value is not the leader's. What is not stored stays with the leader."""
    followers = _followers(model, digests) if slot.kind == "parameter" else set()
    order = {place.path: at for at, place in enumerate(slot.places)}
    leader = min(digests, key=lambda key: (key in followers, order.get(key, len(order))))
    parts = _parts(slot, [key for key in followers if digests[key] != digests[leader]])
    part_of = {place.path: at for at, part in enumerate(parts) for place in part}
    first: dict[int, str] = {}
    for key in sorted(digests, key=lambda key: key != leader):
        other = first.setdefault(part_of.get(key, part_of.get(leader, 0)), key)
        if digests[key] != digests[other]:
            raise InputError(
                f"The model ties {other} and {key}, but {source} has different values for them. Untie "
                f"them before planning: {_by_hand(key)}"
            )
    return parts


def _by_hand(path: str) -> str:
    return f"model.{path} = torch.nn.Parameter(model.{path}.clone())"


def _parts(slot: Slot, leaving: Collection[str]) -> list[list[Place]]:
    """The tie's places, by the tensor that they will have. A module with several names has one tensor under all."""
    alone = {(id(place.module), place.attribute) for place in slot.places if place.path in leaving}
    parts: dict[tuple[int, str] | None, list[Place]] = {}
    for place in slot.places:
        where = id(place.module), place.attribute
        parts.setdefault(where if where in alone else None, []).append(place)
    return list(parts.values())


def _untie(model: nn.Module, slot: Slot, parts: Sequence[list[Place]]) -> None:
    """Every part is a new parameter without values, so that an optimizer which has only the old one fails."""
    name, tied = slot.places[0].path, slot.get()
    replaced = ReplacedParameters({name: slot}, [name])
    for part in parts:
        empty = torch.empty(tied.shape, dtype=tied.dtype, device="meta")
        Slot("parameter", part).set(nn.Parameter(empty, tied.requires_grad))
        if len(_followers(model, [place.path for place in part])) == len(part):
            forget_tie(base_of(model), str(stored_name(model, part[0].path)))
    replaced.retire_replaced()
