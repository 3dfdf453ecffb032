"""Loads one rank's part of a model from `weights=`, and initialises whatever is rightly missing there."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.torch.frozen_models import frozen_owner
from shardwright.torch.runtime.absent_parameters import absent_on_meta
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.storage import peft_adapters
from shardwright.torch.storage.base_checkpoint import BaseCheckpoint, Sources, find_sources
from shardwright.torch.storage.stored_buffers import reading_devices
from shardwright.torch.storage.transformers_weights import adopt_generation_config, outside_the_body
from shardwright.torch.storage.untied_plan import calls_owner
from shardwright.torch.storage.vocabulary_growth import VocabularyGrowth
from shardwright.torch.storage.weight_init import initialise_parts, set_tensor


def fill(
    model: nn.Module, weights: Weights, empty: Collection[str], source: Sources | None, device: torch.device
) -> set[str]:
    """Fills this rank's part of its tensors. No rank has values for the `empty` ones. Returns the names read.

    Of the buffers that are read, it fills only those that `spread_buffers` sends from this rank.
    """
    if source is None and not empty:
        return set()
    if frozen := next(filter(None, map(frozen_owner, empty)), None):
        raise InputError(f"{frozen} is on the meta device, and weights= is not for it. Load it on at least one rank.")
    weights = weights.without_frozen_models()
    with absent_on_meta(weights.slots):
        base, adapter_files, tuned = find_sources(model, weights.slots, empty, source)
        loader = _Loader(model, weights, [name for name in empty if name not in tuned], device)
        if base is None:
            loader.start_from_scratch(adapter_files)
        read = set() if base is None else loader.read_base(base, adapter_files, tuned)
        for name in filter(tuned.__contains__, weights.own):
            value, file = tuned[name]
            loader.put(name, value(), file)
    if grown := loader.vocabulary.grown:
        warnings.warn(
            f"The vocabulary has grown, so {abridge(list(grown))} got new entries, as from resize_token_embeddings.",
            stacklevel=4,
        )
    return read.union(tuned)


class _Loader:
    """Gives one rank's tensors the base model's values. `empty` names the tensors for which no rank has any."""

    def __init__(self, model: nn.Module, weights: Weights, empty: Collection[str], device: torch.device) -> None:
        self.model, self.weights, self.slots, self.empty, self.device = model, weights, weights.slots, empty, device
        self.empty_parameters = [name for name in empty if self.slots[name].kind == "parameter"]
        self.vocabulary = VocabularyGrowth(model, self.slots)

    def start_from_scratch(self, adapters: Collection[str]) -> None:
        peft_adapters.loaded_by_peft(self.model, self.slots, self.empty, adapters)
        if len(self.empty_parameters) == sum(slot.kind == "parameter" for slot in self.slots.values()):
            warnings.warn(
                "The model is on the meta device and no weights= were given: starting from scratch, with its modules' "
                "own initialisers. Whatever its constructor does to the weights by hand is not repeated.",
                stacklevel=5,
            )
        elif self.empty_parameters:
            raise InputError(f"{abridge(list(self.empty))}: on the meta device, so there are no values. Pass weights=.")
        self._initialise(others_than=())

    def read_base(self, source: str, adapters: Collection[str], tuned: Collection[str]) -> set[str]:
        """Returns the names read. The files of the `adapters` hold the `tuned` tensors, which are not read here."""
        model, base = self.model, peft_adapters.base_of(self.model)
        checkpoint = BaseCheckpoint(model, self.slots, source)
        has_adapters, provided = checkpoint.has_adapters, checkpoint.provided
        continued = peft_adapters.adapters_of(model) if has_adapters else adapters
        loaded = peft_adapters.loaded_by_peft(model, self.slots, self.empty, continued)
        if unsaved := [name for name in self.empty_parameters if name not in checkpoint.aliases]:
            raise InputError(f"{abridge(unsaved)}: on the meta device, and not in the model's state_dict() to be read.")
        # An adapter's own head, biases and embeddings take the place of the base's.
        settled = loaded.difference(self.empty).union(tuned)
        aliases = {name: list(names.values()) for name, names in checkpoint.aliases.items() if name not in settled}
        found = {name for name, names in aliases.items() if provided.intersection(names)}
        missing = [name for name, names in aliases.items() if names and name not in found]
        head = outside_the_body(base, (alias for name in missing for alias in aliases[name]), source)
        new = [name for name in missing if head.issuperset(aliases[name]) and not has_adapters]
        if all(slot.get().is_floating_point() for slot in self.slots.values() if slot.kind == "parameter"):
            checkpoint.require_unquantized(looks_further=new != missing)
        if not found or new != missing:
            raise InputError(f"{source} lacks {abridge([name for name in missing if name not in new] or missing)}.")
        if new:
            warnings.warn(f"{source} has no {abridge(new)}: a new head, initialised as the model would.", stacklevel=5)
        self._initialise(others_than=found)
        self._put_all(checkpoint, found)
        self.vocabulary.require_grown_alike(checkpoint)
        adopt_generation_config(base, source)
        return found

    def put(self, name: str, value: torch.Tensor, source: str) -> None:
        """Keeps this rank's shard of a whole stored value."""
        tensor = self.slots[name].get()
        if value.is_floating_point() != tensor.is_floating_point() or value.dtype.itemsize == 1 < tensor.dtype.itemsize:
            raise InputError(f"{name} is {tensor.dtype} in the model, but {value.dtype} in {source}. Is it quantized?")
        if value.shape != tensor.shape:
            value = self.vocabulary.grow(name, value, source)
        if tensor.is_meta or isinstance(tensor, DTensor):
            set_tensor(self.slots[name], self.weights.part_of(name, value).to(self.device, tensor.dtype).contiguous())
        elif self.weights.is_cut(name):
            tensor.data = self.weights.part_of(name, value).to(tensor)
        else:
            tensor.detach().copy_(value)

    def _initialise(self, others_than: Collection[str]) -> None:
        names = [name for name in self.weights.own if name in self.empty and name not in others_than]
        initialise_parts(self.model, self.weights, names, self.device)

    def _put_all(self, checkpoint: BaseCheckpoint, found: Collection[str]) -> None:
        """Reads one stored value at a time."""
        buffer_readers = reading_devices(self.weights)
        users: dict[str, list[str]] = defaultdict(list)
        for name in filter(found.__contains__, self.weights.own):
            if buffer_readers.get(name, self.weights.ranks.pp_rank) == self.weights.ranks.pp_rank:
                users[self._nearest(checkpoint.stored_aliases(name))].append(name)
            elif (buffer := self.slots[name].get()).is_meta:
                self.slots[name].set(torch.empty_like(buffer, device=self.device))
        for alias, value in checkpoint.values(users):
            for name in users[alias]:
                self.put(name, value.clone() if len(users[alias]) > 1 else value, checkpoint.source)
            del value  # before the next is read

    def _nearest(self, aliases: Mapping[str, str]) -> str:
        """The stored values of what is still tied are equal. That of a module which runs here is in a file it needs."""
        if len(aliases) == 1:
            return next(iter(aliases.values()))
        stages = [stage for stage in self.weights.plan.stages if stage.device == self.weights.ranks.pp_rank]
        return aliases[max(aliases, key=lambda key: any(calls_owner(stage, key) for stage in stages))]
