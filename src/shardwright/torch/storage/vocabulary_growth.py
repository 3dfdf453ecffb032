"""Extends stored tensors to a model whose vocabulary has grown, as `resize_token_embeddings` would.

Stored rows stay as they are. An embedding, a head and an untied head's bias get the mean of their stored entries. A
tied head's bias and a buffer, such as BART's `final_logits_bias`, get zeros. A model that is not transformers' names
what may grow by defining `get_input_embeddings` and `get_output_embeddings`.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.torch.model_state import Slot
from shardwright.torch.storage.base_checkpoint import BaseCheckpoint
from shardwright.torch.storage.peft_adapters import base_of, stored_name
from shardwright.torch.storage.transformers_weights import is_pretrained, vocabulary_dimensions

SPREAD = 1e-9**0.5  # of the new rows, as a share of the old rows' own. It is transformers' choice
SUMMED_ROWS = 1024  # at a time, since the sum is in float64


class VocabularyGrowth:
    """For one model. It looks for the vocabulary only once a shape differs, since that builds the model again."""

    def __init__(self, model: nn.Module, slots: Mapping[str, Slot]) -> None:
        self.model, self.slots = model, slots
        self.shapes = {name: slot.get().shape for name, slot in slots.items()}  # whole, as before any is cut
        self.grown: dict[str, int] = {}  # each with the number of tokens that were stored

    def grow(self, name: str, value: torch.Tensor, source: str) -> torch.Tensor:
        """A stored value of another shape than the model's, with entries for the new tokens. Refuses any other."""
        shape, dim, slot = self.shapes[name], self._dimensions.get(name), self.slots[name]
        mismatch = f"{name} has shape {list(shape)} in the model, but {list(value.shape)} in {source}."
        if dim is None or value.ndim != len(shape) or not value.numel():
            raise InputError(mismatch)
        if any(value.shape[other] != shape[other] for other in range(len(shape)) if other != dim):
            raise InputError(mismatch)
        if (stored := value.shape[dim]) > shape[dim]:
            raise InputError(
                f"{mismatch} A vocabulary may grow, but not shrink: give the model at least {stored:,} tokens."
            )
        whole = torch.zeros(shape, dtype=slot.get().dtype, device="cpu")
        rows = whole.movedim(dim, 0)
        rows[:stored] = value.movedim(dim, 0)
        # transformers pads a buffer with zeros, and the bias of a tied head too.
        if slot.kind == "parameter" and not (len(shape) == 1 and self._has_tied_head):
            _fill_with_mean(rows[stored:], rows[:stored])
        self.grown[name] = stored
        return whole

    def require_grown_alike(self, checkpoint: BaseCheckpoint) -> None:
        """A head that is stored with other tokens than the embedding is of another model, not a smaller vocabulary."""
        if not self.grown:
            return
        names = {alias: name for name in self._dimensions for alias in checkpoint.stored_aliases(name).values()}
        first: dict[int, tuple[str, int]] = {}
        for alias, shape in checkpoint.known_shapes(names):
            name, dim = names[alias], self._dimensions[names[alias]]
            if len(shape) == len(self.shapes[name]):  # the rank that holds any other refuses it
                other, tokens = first.setdefault(self.shapes[name][dim], (alias, shape[dim]))
                if tokens != shape[dim]:
                    raise InputError(
                        f"{other} and {alias} both have {self.shapes[name][dim]:,} tokens in the model, but "
                        f"{tokens:,} and {shape[dim]:,} in {checkpoint.source}."
                    )

    @cached_property
    def _dimensions(self) -> dict[str, int]:
        """The tensors that have an entry for each token, each with that dimension."""
        by_path: dict[str | None, int] = {}
        paths = {module: path for path, module in self.model.named_modules()}
        for prefix, owner in _outermost_owners(base_of(self.model), ""):
            if is_pretrained(owner):
                by_path |= {prefix + path: dim for path, dim in vocabulary_dimensions(owner).items()}
            # These also hold for a class that cannot be built again, and for a head that the user has replaced.
            inputs = [layer for layer in _layers(owner, "get_input_embeddings") if isinstance(layer, nn.Embedding)]
            tokens = {layer.num_embeddings for layer in inputs}
            for layer in inputs + _layers(owner, "get_output_embeddings"):
                for path, _ in layer.named_parameters(paths[layer], recurse=False):
                    shape = self.shapes.get(path, ())
                    dims = [0] if isinstance(layer, nn.Linear | nn.Embedding) else range(len(shape))[::-1]
                    for dim in (dim for dim in dims if shape and shape[dim] in tokens):
                        by_path.setdefault(stored_name(self.model, path), dim)
        by_path.pop(None, None)  # an adapter's own
        aliases = ((name, stored_name(self.model, at.path)) for name, slot in self.slots.items() for at in slot.places)
        return {name: by_path[alias] for name, alias in aliases if alias in by_path}

    @cached_property
    def _has_tied_head(self) -> bool:
        owners = [owner for _, owner in _outermost_owners(base_of(self.model), "")]
        inputs, outputs = (
            {id(each) for owner in owners for layer in _layers(owner, getter) for each in layer.parameters()}
            for getter in ("get_input_embeddings", "get_output_embeddings")
        )
        return not inputs.isdisjoint(outputs)


def _outermost_owners(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
    """The modules that name their embeddings as transformers' do, each with the prefix of its tensors' names."""
    if hasattr(module, "get_input_embeddings"):
        yield prefix, module
    else:
        for name, child in module.named_children():
            yield from _outermost_owners(child, f"{prefix}{name}.")


def _layers(owner: Any, getter: str) -> list[nn.Module]:
    """An embedding or a head, with the modules within it: peft wraps the layer that it adapts."""
    with suppress(AttributeError, NotImplementedError):  # it has none
        return list(getattr(owner, getter)().modules())
    return []


def _fill_with_mean(new: torch.Tensor, old: torch.Tensor) -> None:
    """Each new row is the old rows' mean, moved by `SPREAD` towards one of them.

    That gives them the mean and the covariance that transformers draws from, with no random numbers. NumPy adds in one
    thread, so every rank gets the same bits.
    """
    total = np.sum([rows.double().numpy().sum(0) for rows in old.split(SUMMED_ROWS)], 0)
    mean = torch.as_tensor(total / len(old), device="cpu")
    towards = torch.arange(len(new), device="cpu") * max(len(old) // len(new), 1) % len(old)
    for rows, picked in zip(new.split(SUMMED_ROWS), towards.split(SUMMED_ROWS), strict=True):
        rows.copy_(mean + SPREAD * (old[picked].double() - mean))
