"""Reshapes an example batch of text, so that its masks and labels are those of a data set's lengths."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.core.workload import Lengths, Workload
from shardwright.torch.internals import has_values
from shardwright.torch.model_state import SCALARS
from shardwright.torch.models.example_batches import (
    IGNORED,
    MASKED_PERCENT,
    MASKED_TASKS,
    POSITIONS,
    position_limit,
    task_of,
)
from shardwright.torch.models.length_sample import sample_lengths


def with_lengths(
    model: nn.Module, example: Mapping[str, Any], workload: Workload, lengths: Lengths
) -> tuple[dict[str, Any], Workload]:
    """The example with a right-padded row for each of a sample of `lengths`, and the workload that records it.

    The workload's `seq` and `target_seq` truncate. In the result they are the widths of the new example.
    """
    inner = next((each for each in model.modules() if hasattr(type(each), "main_input_name")), model)  # under peft
    config, task = getattr(inner, "config", None), task_of(inner)
    with torch.device("cpu"):
        tensors = {
            name: value.cpu() if has_values(value) else torch.ones(value.shape, dtype=value.dtype)
            for name, value in example.items()
            if torch.is_tensor(value) and value.ndim
        }
        _require_text(inner, example, tensors)
        target = _decoder_tokens(tensors, config)
        sample = sample_lengths(lengths, workload.seq, workload.target_seq, target is not None)
        prompts, answers = torch.tensor(sample).T[:, :, None]
        if target is None:
            reshaped = _Side(tensors, "", tensors["input_ids"], prompts + answers).reshape(task, prompts)
        elif not prompts.any():
            raise InputError("An encoder-decoder needs prompt_tokens and answer_tokens, not total lengths.")
        else:
            decoder = {name: each for name, each in tensors.items() if name == "labels" or name.startswith("decoder_")}
            encoder = {name: each for name, each in tensors.items() if name not in decoder}
            reshaped = _Side(encoder, "", tensors["input_ids"], prompts.clamp(min=1)).reshape(task, prompts)
            reshaped |= _Side(decoder, "decoder_", target, answers).reshape("", torch.zeros_like(prompts))
        _pad_tokens(reshaped, config)
    seq, target_seq = reshaped["input_ids"].shape[1], None if target is None else int(answers.max())
    for which, width in ("seq", seq), ("target_seq", target_seq):
        if width and (limit := position_limit(inner, *POSITIONS[which], learned=True)) and width > limit:
            raise InputError(
                f"The longest example has {width} tokens, and this model has {limit} positions. "
                f"To truncate, pass --{which.replace('_', '-')} {limit} ({which}={limit} in Python)."
            )
    return dict(example) | reshaped, replace(workload, seq=seq, target_seq=target_seq, lengths=sample)


def with_widths(model: nn.Module, example: Mapping[str, Any], workload: Workload) -> Workload:
    """The workload with the `seq` and `target_seq` that an example has, if it has text."""
    tensors = {name: value for name, value in example.items() if torch.is_tensor(value) and value.ndim > 1}
    target = _decoder_tokens(tensors, getattr(model, "config", None))
    texts = [
        value
        for name, value in tensors.items()
        if value.ndim == 2 and value.dtype in (torch.int32, torch.int64)
        if target is None or not (name == "labels" or name.startswith("decoder_"))
    ]
    tokens = tensors.get("input_ids", texts[0] if texts else None)
    seq, target_seq = (None if each is None else each.shape[-1] or None for each in (tokens, target))
    return replace(workload, seq=seq, target_seq=target_seq)


class _Side:
    """The tensors that go with the encoder's tokens or with the decoder's. Each new row repeats one of the example."""

    def __init__(self, tensors: dict[str, torch.Tensor], prefix: str, tokens: torch.Tensor, ends: torch.Tensor) -> None:
        self.tensors, self.prefix, self.tokens, self.ends = tensors, prefix, tokens, ends
        self.rows, self.positions = torch.arange(len(ends)) % len(tokens), torch.arange(int(ends.max()))
        self.real = self.positions < ends
        was_real = tensors.get(f"{prefix}attention_mask", torch.ones_like(tokens))[self.rows] != 0
        real_first = (~was_real).argsort(dim=1, stable=True)
        self.columns = real_first.gather(1, self.positions % was_real.sum(1, keepdim=True).clamp(min=1))

    def reshape(self, task: str, prompts: torch.Tensor) -> dict[str, torch.Tensor]:
        reshaped = {}
        for name, old in self.tensors.items():
            per_token = old.shape[:2] == self.tokens.shape and (name, task) != ("labels", "SequenceClassification")
            if name == f"{self.prefix}attention_mask":
                new = self.real.to(old.dtype)
            elif name == f"{self.prefix}position_ids":
                new = self.positions.repeat(len(self.rows), 1).to(old.dtype)
            elif name in ("start_positions", "end_positions"):
                new = old[self.rows].minimum(self.ends.view(-1, *[1] * (old.ndim - 1)) - 1)
            elif not per_token:
                new = old[self.rows]
            elif name == "labels" and old.ndim == 2 and not old.is_floating_point():
                new = self._labels(old, task, prompts)
            else:
                new = old[self.rows[:, None], self.columns]
                new[~self.real] = 0
            reshaped[name] = new
        return reshaped

    def _labels(self, old: torch.Tensor, task: str, prompts: torch.Tensor) -> torch.Tensor:
        if task in MASKED_TASKS:
            labelled = self.real & (self.positions * MASKED_PERCENT % 100 < MASKED_PERCENT)
        else:
            labelled = self.real if task == "TokenClassification" else self.real & (self.positions >= prompts)
        if not labelled.any():
            raise InputError("No example has an answer token, so there is no loss. Check the lengths, and --seq.")
        are_tokens = ((old == self.tokens) | (old == IGNORED)).all() and task != "TokenClassification"
        values = (self.tokens if are_tokens else old)[self.rows[:, None], self.columns]
        return values.where(values != IGNORED, old.max().clamp(min=0)).where(labelled, IGNORED)


def _decoder_tokens(tensors: Mapping[str, torch.Tensor], config: Any) -> torch.Tensor | None:
    """The decoder's inputs or labels, if this is the batch of an encoder-decoder."""
    labels = tensors.get("labels")
    if labels is None or labels.ndim != 2 or labels.is_floating_point():
        return tensors.get("decoder_input_ids")
    has_decoder = getattr(config, "is_encoder_decoder", False)
    return tensors.get("decoder_input_ids", labels if has_decoder else None)


def _pad_tokens(batch: dict[str, torch.Tensor], config: Any) -> None:
    """Some models find a row's end by its padding token, and not by the mask."""
    pad = getattr(config, "pad_token_id", None)
    if "attention_mask" in batch and isinstance(pad, int) and 0 <= pad < getattr(config, "vocab_size", 0):
        batch["input_ids"][batch["attention_mask"] == 0] = pad


def _require_text(model: nn.Module, example: Mapping[str, Any], tensors: Mapping[str, torch.Tensor]) -> None:
    def refusal(cause: str) -> InputError:
        return InputError(
            f"Cannot give the example batch these lengths: {cause}. Leave out the lengths, and pass an example batch "
            "of real rows instead (on the command line, from file.py:function)."
        )

    if getattr(model, "main_input_name", "input_ids") != "input_ids" and "input_ids" not in example:
        raise InputError(f"Lengths count the tokens of a text, and {type(model).__name__} takes none. Leave them out.")
    tokens, config = tensors.get("input_ids"), getattr(model, "config", None)
    if tokens is None or tokens.ndim != 2 or not tokens.numel():
        raise refusal("it has no input_ids of the shape (examples, tokens)")
    if "pixel_values" in example and getattr(config, "image_token_id", None) is not None:
        raise refusal("some of its tokens stand for images")
    target = _decoder_tokens(tensors, config)
    for name, value in example.items():
        if name not in tensors:
            if not isinstance(value, (torch.Tensor, *SCALARS)):
                raise refusal(f"{name} is a {type(value).__name__}, not a tensor")
            continue
        like = target if target is not None and (name == "labels" or name.startswith("decoder_")) else tokens
        is_token_labels = name == "labels" and value.ndim == 2 and not value.is_floating_point()
        if name.endswith("position_ids"):
            fits = value.ndim == 2
        elif name.endswith("attention_mask") or (is_token_labels and value.shape[1] > 1):
            fits = value.shape == like.shape
        else:
            fits = len(value) == len(tokens)
        if not fits:
            raise refusal(f"{name} has the shape {list(value.shape)}, and the tokens {list(like.shape)}")
