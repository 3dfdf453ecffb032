"""Loads one rank's part of a model from `weights=`, and initialises whatever is rightly missing there."""

import os
import warnings
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import chain

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from shardwright.core.errors import InputError
from shardwright.core.files import PathLike
from shardwright.core.names import abridge
from shardwright.formats.format_detection import open_values
from shardwright.torch.runtime.absent_parameters import absent_on_meta
from shardwright.torch.runtime.local_weights import Weights
from shardwright.torch.storage import peft_adapters
from shardwright.torch.storage.peft_adapters import stored_name
from shardwright.torch.storage.stored_tensors import read_tensor, saved_names
from shardwright.torch.storage.transformers_weights import Values, adopt_generation_config, converted, outside_the_body
from shardwright.torch.storage.weight_init import initialise_parts, set_tensor


def fill(
    model: nn.Module,
    weights: Weights,
    empty: Collection[str],
    source: PathLike | Sequence[PathLike] | None,
    device: torch.device,
) -> set[str]:
    """Fills this rank's part of its tensors. No rank has values for the `empty` ones. Returns the names read."""
    if source is None and not empty:
        return set()
    sources = [source] if isinstance(source, str | os.PathLike) else source or []
    with absent_on_meta(weights.slots):
        base, adapter_files = peft_adapters.sort_sources(model, list(map(str, sources)))
        tuned = peft_adapters.saved_values(model, weights.slots, adapter_files)
        loader = _Loader(model, weights, [name for name in empty if name not in tuned], device)
        if base is None and adapter_files and loader.lacks_base_parameters():
            base = peft_adapters.base_named_by(next(iter(adapter_files.values())))
        if base is None:
            loader.start_from_scratch(adapter_files)
        read = set() if base is None else loader.read_base(base, adapter_files, tuned)
        for name in filter(tuned.__contains__, weights.own):
            value, file = tuned[name]
            loader.put(name, value(), file)
    return read.union(tuned)


class _Loader:
    """Gives one rank's tensors the base model's values. `empty` names the tensors for which no rank has any."""

    def __init__(self, model: nn.Module, weights: Weights, empty: Collection[str], device: torch.device) -> None:
        self.model, self.weights, self.slots, self.empty, self.device = model, weights, weights.slots, empty, device
        self.empty_parameters = [name for name in empty if self.slots[name].kind == "parameter"]

    def lacks_base_parameters(self) -> bool:
        return any(stored_name(self.model, name) is not None for name in self.empty_parameters)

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
        model, base, checkpoint = self.model, peft_adapters.base_of(self.model), open_values(source)
        # It may be of this very model, adapters and all, as a training checkpoint is.
        has_adapters = any(stored_name(model, name) is None for name in self.slots if name in checkpoint.pieces)
        continued = peft_adapters.adapters_of(model) if has_adapters else adapters
        loaded = peft_adapters.loaded_by_peft(model, self.slots, self.empty, continued)
        # An adapter's own head, biases and embeddings take the place of the base's.
        aliases = self._aliases(loaded.difference(self.empty).union(tuned), has_adapters)
        stored = {tensor.name: partial(read_tensor, checkpoint, tensor) for tensor in checkpoint.tree}
        provided, values = converted(None if has_adapters else base, stored, set(chain.from_iterable(aliases.values())))
        found = {name for name, names in aliases.items() if provided.intersection(names)}
        missing = [name for name, names in aliases.items() if names and name not in found]
        head = outside_the_body(base, (alias for name in missing for alias in aliases[name]), source)
        new = [name for name in missing if head.issuperset(aliases[name]) and not has_adapters]
        if not found or new != missing:
            raise InputError(f"{source} lacks {abridge([name for name in missing if name not in new] or missing)}.")
        if new:
            warnings.warn(f"{source} has no {abridge(new)}: a new head, initialised as the model would.", stacklevel=5)
        self._initialise(others_than=found)
        self._put_all(values, aliases, source)
        adopt_generation_config(base, source)
        return found

    def put(self, name: str, value: torch.Tensor, source: str) -> None:
        """Keeps this rank's shard of a whole stored value."""
        tensor = self.slots[name].get()
        if value.shape != tensor.shape:
            raise InputError(
                f"{name} has shape {list(tensor.shape)} in the model, but {list(value.shape)} in {source}."
            )
        if value.is_floating_point() != tensor.is_floating_point() or value.dtype.itemsize == 1 < tensor.dtype.itemsize:
            raise InputError(f"{name} is {tensor.dtype} in the model, but {value.dtype} in {source}. Is it quantized?")
        if tensor.is_meta or isinstance(tensor, DTensor):
            set_tensor(self.slots[name], self.weights.part_of(name, value).to(self.device, tensor.dtype).contiguous())
        elif self.weights.is_cut(name):
            tensor.data = self.weights.part_of(name, value).to(tensor)
        else:
            tensor.detach().copy_(value)

    def _initialise(self, others_than: Collection[str]) -> None:
        names = [name for name in self.weights.own if name in self.empty and name not in others_than]
        initialise_parts(self.model, self.weights, names, self.device)

    def _aliases(self, settled: Collection[str], has_adapters: bool) -> dict[str, list[str]]:
        """The names that each tensor may have in the checkpoint. The `settled` ones are not read, and have none."""
        saved = saved_names(self.model, self.slots)
        if unsaved := [name for name in self.empty_parameters if not saved[name]]:
            raise InputError(f"{abridge(unsaved)}: on the meta device, and not in the model's state_dict() to be read.")
        if not has_adapters:
            saved = {name: [alias for key in saved[name] if (alias := stored_name(self.model, key))] for name in saved}
        return saved | {name: [] for name in settled}

    def _put_all(self, values: Values, aliases: Mapping[str, list[str]], source: str) -> None:
        """Reads one stored value at a time. The stored values of a tie must be equal."""
        users: dict[str, list[str]] = defaultdict(list)
        for name in self.weights.own:
            for alias in set(aliases[name]):
                users[alias].append(name)
        first: dict[str, str] = {}
        for alias, value in values(users):
            for name in users[alias]:
                if first.setdefault(name, alias) == alias:
                    self.put(name, value.clone() if len(users[alias]) > 1 else value, source)
                elif not torch.equal(tensor := self.slots[name].get(), self.weights.part_of(name, value).to(tensor)):
                    follower = max(first[name], alias, key=aliases[name].index)
                    raise InputError(
                        f"The model ties {first[name]} and {alias}, but {source} has different values for them. Untie "
                        f"them before planning: model.{follower} = torch.nn.Parameter(model.{follower}.clone())"
                    )
            del value  # before the next is read
