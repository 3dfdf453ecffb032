"""Finds the base model's checkpoint in `weights=`, and gives its tensors under the names that the model has.

If `weights=` names only an adapter, the base is a whole model in the adapter's folder, else the model's own values,
else the `base_model_name_or_path` of the adapter's config. What the adapter saved takes the place of the base's.
"""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.core.files import PathLike
from shardwright.core.names import abridge
from shardwright.core.param_tree import ParamTree
from shardwright.formats.checkpoint_files import CheckpointFiles
from shardwright.formats.quantization import with_quantization
from shardwright.torch.model_state import Slot
from shardwright.torch.storage import peft_adapters
from shardwright.torch.storage.peft_adapters import stored_name
from shardwright.torch.storage.stored_tensors import read_tensor, saved_names
from shardwright.torch.storage.transformers_weights import Read, converted

Sources = PathLike | Sequence[PathLike]


def find_sources(
    model: nn.Module, slots: Mapping[str, Slot], empty: Collection[str], source: Sources | None
) -> tuple[str | None, dict[str, Path], dict[str, tuple[Read, str]]]:
    """Returns the base, the adapters' files, and the tensors in those. `empty` names the tensors without values."""
    sources = [source] if isinstance(source, str | os.PathLike) else source or []
    base, adapter_files = peft_adapters.sort_sources(model, list(map(str, sources)))
    tuned = peft_adapters.saved_values(model, slots, adapter_files)
    lacking = (name for name in empty if name not in tuned and slots[name].kind == "parameter")
    if base is None and adapter_files and any(stored_name(model, name) is not None for name in lacking):
        base = peft_adapters.base_named_by(next(iter(adapter_files.values())))
    return base, adapter_files, tuned


class BaseCheckpoint:
    """An alias is a name that one of the model's tensors may have here, after transformers' renaming.

    `aliases` has them for each tensor of the state dict, by its keys there. `provided` are those that are stored.
    """

    def __init__(self, model: nn.Module, slots: Mapping[str, Slot], source: str) -> None:
        self.source, self._files = source, CheckpointFiles(source)
        stored = {name: partial(self._read, name) for name in self._files.names}
        # It may be of this very model, adapters and all, as a training checkpoint is.
        self.has_adapters = any(stored_name(model, name) is None for name in slots if name in stored)
        self._converting = None if self.has_adapters else peft_adapters.base_of(model)
        self.aliases = {
            name: {key: alias for key in keys if (alias := key if self.has_adapters else stored_name(model, key))}
            for name, keys in saved_names(model, slots).items()
            if keys
        }
        self._expected = {alias for aliases in self.aliases.values() for alias in aliases.values()}
        self.provided, self.values = converted(self._converting, stored, self._expected)
        self._follow_ties()

    def require_unquantized(self, looks_further: bool) -> None:
        """By the files that are at hand. With `looks_further`, that includes a shard with an unexpected tensor."""
        unexpected = (name for name in self._files.names if name not in self._expected)
        if looks_further and (name := next(unexpected, None)):
            self._files.find(name)
        if quantization := with_quantization(ParamTree(tuple(self._files.opened))).quantization:
            raise InputError(
                f"{self.source} is quantized ({abridge(list(quantization.tensors))}), so weights= cannot read it. For "
                "QLoRA, load it with from_pretrained and bitsandbytes' 4-bit layers. Or use the original weights."
            )

    def stored_aliases(self, name: str) -> dict[str, str]:
        return {key: alias for key, alias in self.aliases.get(name, {}).items() if alias in self.provided}

    def known_shapes(self, aliases: Collection[str]) -> Iterator[tuple[str, torch.Size]]:
        """The stored shapes of those of the aliases that are known without another download."""
        on_meta = {each.name: partial(torch.empty, each.shape, device="meta") for each in self._files.opened}
        values = converted(self._converting, on_meta, self._expected)[1]
        return ((alias, value.shape) for alias, value in values(aliases))

    def _read(self, name: str) -> torch.Tensor:
        return read_tensor(*self._files.find(name))

    def _follow_ties(self) -> None:
        """peft's copy of a tied module is tied to nothing, but its values may be stored under the tie's other name."""
        ties = {alias: its for its in self.aliases.values() if len(its) > 1 for alias in its.values()}
        for name, aliases in self.aliases.items():
            if self.provided.isdisjoint(aliases.values()):
                tied = (its for alias in aliases.values() for its in ties.get(alias, {}).items())
                self.aliases[name] = aliases | dict(tied)
