"""Gives values to one rank's part of a model: stored ones, or those that building the model would draw."""

import hashlib
import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import chain

import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.core.files import PathLike
from shardwright.core.names import abridge
from shardwright.formats.checkpoint import Checkpoint
from shardwright.formats.sources import open_values
from shardwright.torch.model_state import Slot
from shardwright.torch.runtime.absent_parameters import absent_on_meta
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.storage import adapters, library
from shardwright.torch.storage.names import saved_names
from shardwright.torch.storage.tensors import read_tensor


def fill(
    model: nn.Module,
    weights: Weights,
    empty: Collection[str],
    source: PathLike | Sequence[PathLike] | None,
    device: torch.device,
) -> set[str]:
    """Fills this rank's part of its tensors. No rank has values for the `empty` ones. Returns the names read."""
    slots, sources = weights.slots, [source] if isinstance(source, str | os.PathLike) else source or []
    if source is None and not empty:
        return set()
    with absent_on_meta(slots):
        base, files = adapters.sort_sources(model, [str(each) for each in sources])
        tuned = adapters.saved_values(model, slots, files)
        empty = [name for name in empty if name not in tuned]
        if base is None and files and any(_is_base_parameter(model, name, slots[name]) for name in empty):
            base = adapters.base_named_by(next(iter(files.values())))
        checkpoint = None if base is None else open_values(base)
        has_adapters = checkpoint is not None and _has_adapters(model, slots, checkpoint)
        continued = set(library.adapters_of(model) if has_adapters else files)
        loaded = adapters.loaded_by_peft(model, slots, empty, continued)
        _require_plain_adapters(model, continued.union(loaded))
        read = set(tuned)
        if checkpoint is None:
            _start_from_scratch(model, weights, empty, device)
        else:
            # An adapter's own head, biases and embeddings take the place of the base's.
            settled = read.union(*(names.difference(empty) for names in loaded.values()))
            aliases = _aliases(model, slots, empty, settled, has_adapters)
            read |= _read_model(model, weights, empty, aliases, checkpoint, str(base), has_adapters, device)
        for name in filter(tuned.__contains__, weights.own):
            value, file = tuned[name]
            _put(name, weights, value(), file, device)
    return read


def _is_base_parameter(model: nn.Module, name: str, slot: Slot) -> bool:
    return slot.kind == "parameter" and library.stored_name(model, name) is not None


def _has_adapters(model: nn.Module, slots: Mapping[str, Slot], checkpoint: Checkpoint) -> bool:
    """Whether it was saved from this very model, adapters and all, as a training checkpoint is."""
    return any(library.stored_name(model, name) is None for name in slots if name in checkpoint.pieces)


def _start_from_scratch(model: nn.Module, weights: Weights, empty: Collection[str], device: torch.device) -> None:
    parameters = [name for name, slot in weights.slots.items() if slot.kind == "parameter"]
    if set(empty).intersection(parameters) and not set(empty).issuperset(parameters):
        raise InputError(f"{abridge(list(empty))}: on the meta device, so there are no values. Pass weights=.")
    if set(empty).issuperset(parameters):
        warnings.warn(
            "The model is on the meta device and no weights= were given: starting from scratch, with its modules' "
            "own initialisers. Whatever its constructor does to the weights by hand is not repeated.",
            stacklevel=5,
        )
    _initialise_parts(model, weights, [name for name in weights.own if name in empty], device)


def _aliases(
    model: nn.Module, slots: Mapping[str, Slot], empty: Collection[str], settled: Collection[str], has_adapters: bool
) -> dict[str, list[str]]:
    """The names that each tensor may have in the checkpoint. One that is not to be read from it has none."""
    saved = saved_names(model, slots)
    if unsaved := [name for name in empty if slots[name].kind == "parameter" and not saved[name]]:
        raise InputError(f"{abridge(unsaved)}: on the meta device, and not in the model's state_dict() to be read.")
    if not has_adapters:
        saved = {name: [alias for key in saved[name] if (alias := library.stored_name(model, key))] for name in slots}
    return saved | {name: [] for name in settled}


def _read_model(
    model: nn.Module,
    weights: Weights,
    empty: Collection[str],
    aliases: Mapping[str, list[str]],
    checkpoint: Checkpoint,
    source: str,
    has_adapters: bool,
    device: torch.device,
) -> set[str]:
    slots, own, base = weights.slots, weights.own, library.base_of(model)
    stored = {tensor.name: partial(read_tensor, checkpoint, tensor) for tensor in checkpoint.tree}
    expected = set(chain.from_iterable(aliases.values()))
    provided, values = library.converted(None if has_adapters else base, stored, expected)
    chosen = {name for name, names in aliases.items() if provided.intersection(names)}
    missing = [name for name, names in aliases.items() if names and name not in chosen]
    head = library.outside_the_body(base, (alias for name in missing for alias in aliases[name]), source)
    new = [name for name in missing if head.issuperset(aliases[name]) and not has_adapters]
    if not chosen or new != missing:
        raise InputError(f"{source} lacks {abridge([name for name in missing if name not in new] or missing)}.")
    if new:
        warnings.warn(f"{source} has no {abridge(new)}: a new head, initialised as the model would.", stacklevel=5)
    _initialise_parts(model, weights, [name for name in own if name in empty and name not in chosen], device)
    users: dict[str, list[str]] = defaultdict(list)
    for name in own:
        for alias in provided.intersection(aliases[name]):
            users[alias].append(name)
    first: dict[str, str] = {}
    for alias, value in values(users):
        for name in users[alias]:
            if first.setdefault(name, alias) == alias:
                _put(name, weights, value.clone() if len(users[alias]) > 1 else value, source, device)
            elif not torch.equal(tensor := slots[name].get(), weights.part_of(name, value).to(tensor)):
                follower = max(first[name], alias, key=aliases[name].index)
                raise InputError(
                    f"The model ties {first[name]} and {alias}, but {source} has different values for them. Untie them "
                    f"before planning: model.{follower} = torch.nn.Parameter(model.{follower}.clone())"
                )
        del value  # before the next is read
    library.adopt_generation_config(base, source)
    return chosen


def _require_plain_adapters(model: nn.Module, continued: Collection[str]) -> None:
    if not library.plain_adapters(model, continued):
        raise InputError(
            "These adapters may start from the weights under them, as DoRA's and PiSSA's do. Add them to a model that "
            "has its weights, and leave weights= out."
        )


def _put(name: str, weights: Weights, value: torch.Tensor, source: str, device: torch.device) -> None:
    slot = weights.slots[name]
    tensor = slot.get()
    if value.shape != tensor.shape:
        raise InputError(f"{name} has shape {list(tensor.shape)} in the model, but {list(value.shape)} in {source}.")
    if value.is_floating_point() != tensor.is_floating_point() or value.dtype.itemsize == 1 < tensor.dtype.itemsize:
        raise InputError(f"{name} is {tensor.dtype} in the model, but {value.dtype} in {source}. Is it quantized?")
    if tensor.is_meta:
        _set(slot, weights.part_of(name, value).to(device, tensor.dtype).contiguous())
    elif name in weights.shards:
        tensor.data = weights.part_of(name, value).to(tensor)
    else:
        tensor.detach().copy_(value)


def _set(slot: Slot, value: torch.Tensor) -> None:
    slot.set(nn.Parameter(value, slot.get().requires_grad) if slot.kind == "parameter" else value)


def _initialise_parts(model: nn.Module, weights: Weights, names: Sequence[str], device: torch.device) -> None:
    """Initialisers need whole tensors. So a rank of a team makes a few at a time, and keeps its part of each."""
    ranks, rounds = weights.ranks, 2 * weights.ranks.mesh.tp - 1
    for number in range(rounds):
        some = names[len(names) * number // rounds : len(names) * (number + 1) // rounds]
        _initialise(model, weights, some, ranks.pp_rank * rounds + number, device)
        for name in weights.shards.keys() & some:
            _set(weights.slots[name], weights.part_of(name, weights.slots[name].get()))


def _initialise(model: nn.Module, weights: Weights, names: Collection[str], stream: int, device: torch.device) -> None:
    """Runs the model's own initialisers while only these tensors are real. On the others they do nothing."""
    if not names:
        return
    slots, shapes = weights.slots, weights.shapes
    others = {name: slot.get() for name, slot in slots.items() if name not in names}
    for name, slot in slots.items():
        blank = torch.empty(
            shapes.get(name, slot.get().shape), dtype=slot.get().dtype, device="meta" if name in others else device
        )
        _set(slot, _mark_unset(blank))
    # Devices draw different numbers, or they would all start with the same layers. The user's generator stays as it is.
    key = hashlib.blake2b(torch.get_rng_state().numpy().tobytes() + str(stream).encode(), digest_size=7)
    of_adapters = {slots[name].places[0].module for name in names if library.stored_name(model, name) is None}
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad(), torch.device("cpu"):
            torch.default_generator.manual_seed(seed := int.from_bytes(key.digest()))
            if device.type == "cuda":  # only this card's generator is put back
                torch.cuda.default_generators[device.index].manual_seed(seed)
            for module, initialise in library.initialisers(model):
                if module not in of_adapters or getattr(initialise, "__self__", None) is module:
                    initialise()
            for initialise in library.adapter_initialisers(model):
                initialise()
    finally:
        for name, tensor in others.items():
            slots[name].set(tensor)
    untouched = [name for name in names if _is_unset(slots[name].get())]
    if untouched:
        raise InputError(
            f"{abridge(untouched)}: on the meta device, and no module's reset_parameters() gives it values. "
            "Write one that does, or build that tensor on the CPU."
        )


def _mark_unset(tensor: torch.Tensor) -> torch.Tensor:
    """With bits that no initialiser leaves behind: NaN, a huge integer, or a truth value that is neither 0 nor 1."""
    tensor.view(-1).view(torch.uint8).fill_(0xFF if tensor.is_floating_point() else 0x7F)
    return tensor


def _is_unset(tensor: torch.Tensor) -> bool:
    if tensor.is_meta or tensor.is_floating_point():
        return tensor.is_meta or bool(tensor.isnan().any())
    return bool((tensor.detach().reshape(-1, 1).view(torch.uint8) == 0x7F).all(1).any())
