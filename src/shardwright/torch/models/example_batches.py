"""Makes an example batch from what kind of model it is."""

import copy
import inspect
import re
from typing import Any

import torch
from torch import nn

from shardwright.core.errors import InputError
from shardwright.torch.models.example_media import Media, find_media

DEFAULT_LENGTH = 128
IGNORED = -100
MASKED_TASKS = ("MaskedLM", "PreTraining")
MASKED_PERCENT = 15
POSITIONS = {"seq": ("max_position_embeddings",), "target_seq": ("max_target_positions", "max_position_embeddings")}


def task_of(model: nn.Module) -> str:
    """What follows "For" in the name of a transformers class."""
    found = re.search("For([A-Z].*)", type(model).__name__)  # not the start of "Former" or "Formula"
    return found[1] if found else ""


def position_limit(model: Any, *names: str, learned: bool = False) -> int | None:
    """The first of these limits that the config has. With `learned`, only if a table of positions enforces it."""
    config: Any = getattr(model, "config", None)
    text = config.get_text_config() if hasattr(config, "get_text_config") else config
    limits = (getattr(text, name, None) for name in names)
    limit = next((found for found in limits if isinstance(found, int) and found > 0), None)
    tables = (module.num_embeddings for module in model.modules() if isinstance(module, nn.Embedding))
    return limit if limit and (not learned or any(limit <= size <= limit + 2 for size in tables)) else None


class Example:
    """`batch` is the example. `lengths` holds the `seq` and `target_seq` that it was made with, if it has them.

    If it is `padded`, half of its rows are, unevenly. All but its masks and labels are the same either way.
    Each row of a language model that takes an image or an audio clip has one, unless it is `text_only` or `seq` leaves
    no room. `media` then describes it.
    """

    def __init__(
        self,
        model: Any,
        rows: int,
        seq: int | None,
        target_seq: int | None,
        padded: bool = False,
        text_only: bool = False,
    ) -> None:
        self.model, self.config = model, model.config
        self.asked = {"seq": seq, "target_seq": target_seq}
        self.accepts = inspect.signature(model.forward).parameters
        self.media = None if text_only else self._media_that_fits()
        self._make(rows, padded)

    def remade(self, rows: int, padded: bool = False) -> "Example":
        """Another example of the same lengths, which saves looking for the media again."""
        other = copy.copy(self)
        other._make(rows, padded)
        return other

    def _make(self, rows: int, padded: bool) -> None:
        self.rows, self.padded = rows, padded
        self.lengths: dict[str, int] = {}
        self.random = torch.Generator().manual_seed(0)
        if hasattr(self.model, "main_input_name"):
            self.batch = self._inputs_with(self.media) if self.media else self._inputs()
            self.batch |= self._labels()
        else:
            self.batch = self._denoising()

    def _media_that_fits(self) -> Media | None:
        media, room = find_media(self.model), self.asked["seq"] or position_limit(self.model, *POSITIONS["seq"])
        return media if media and (room is None or media.end < room) else None

    def _length(self, which: str, *limit_names: str, default: int = DEFAULT_LENGTH) -> int:
        length = self.asked[which] or min(default, position_limit(self.model, *limit_names) or default)
        if (limit := position_limit(self.model, *limit_names, learned=True)) and length > limit:
            raise InputError(f"{which}={length} is more than the {limit} positions that this model has.")
        self.lengths[which] = length
        return length

    def _floats(self, *shape: int) -> torch.Tensor:
        return torch.randn(self.rows, *shape, generator=self.random)

    def _integers(self, limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, (self.rows, *shape), generator=self.random)

    def _tokens(self, length: int) -> torch.Tensor:
        return self._integers(self.config.get_text_config().vocab_size, length)

    def _unpadded(self, length: int, kept: int = 0) -> torch.Tensor:
        padding = self._integers((length - kept) // 2 + 1, 1)
        padding[: self.rows // 2 if self.padded else None] = 0
        return torch.arange(length) < length - padding

    def _inputs_with(self, media: Media) -> dict[str, Any]:
        length = self._length("seq", *POSITIONS["seq"], default=media.tokens + DEFAULT_LENGTH)
        mask, text = self._unpadded(length, kept=media.end), self._tokens(length)
        batch = media.batch(self.model, text, lambda like: torch.randn(like.shape, generator=self.random))
        return batch | {"attention_mask": mask.long()}

    def _inputs(self) -> dict[str, Any]:
        config, main = self.config, self.model.main_input_name
        batch: dict[str, Any] = {}
        if "return_loss" in self.accepts:  # pairs of a text and an image, with a contrastive loss
            batch["return_loss"] = True
        if main == "input_ids":
            length = self._length("seq", *POSITIONS["seq"])
            mask, tokens = self._unpadded(length), self._tokens(length)
            batch["input_ids"] = tokens
            if "attention_mask" in self.accepts:
                batch["attention_mask"] = mask.long()
        if main == "pixel_values" or ("return_loss" in batch and "pixel_values" in self.accepts):
            vision = getattr(config, "vision_config", getattr(config, "encoder", config))
            size = getattr(vision, "image_size", None) or 224
            frames = [vision.num_frames] if hasattr(vision, "num_frames") else []
            sides = (size, size) if isinstance(size, int) else size
            batch["pixel_values"] = self._floats(*frames, getattr(vision, "num_channels", 3), *sides)
        elif main == "input_features" and hasattr(config, "num_mel_bins"):
            batch[main] = self._floats(config.num_mel_bins, 2 * config.max_source_positions)
        elif main == "input_features" and hasattr(config, "input_feat_per_channel"):
            batch[main] = self._floats(self._length("seq"), config.input_feat_per_channel)
        elif main == "input_features" and hasattr(config, "feature_projection_input_dim"):
            batch[main] = self._floats(self._length("seq"), config.feature_projection_input_dim)
        elif main == "input_values" and hasattr(config, "num_mel_bins"):
            batch[main] = self._floats(config.max_length, config.num_mel_bins)
        elif main == "input_values":  # a waveform, as long as `seq` frames
            batch[main] = self._floats(self._length("seq") * getattr(config, "inputs_to_logits_ratio", 320))
        elif main != "input_ids":
            raise self._unknown()
        return batch

    def _labels(self) -> dict[str, Any]:
        config, batch = self.config, self.batch
        task = task_of(self.model) or ("CausalLM" if self.model.can_generate() else "")
        has_decoder = getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in self.accepts
        if has_decoder and "Classification" not in task:
            length = self._length("target_seq", *POSITIONS["target_seq"])
            if "labels" not in self.accepts or not self.model.can_generate():
                return {"decoder_input_ids": self._tokens(length)}
            return {"labels": self._tokens(length).where(self._unpadded(length), IGNORED)}
        tokens = batch.get("input_ids")
        if tokens is not None:
            length = tokens.shape[1]
            real = batch.get("attention_mask", torch.ones_like(tokens)).bool()
            if self.media:
                real = real & (torch.arange(length) >= self.media.end)
            if "start_positions" in self.accepts:
                return {name: self._integers((length + 1) // 2) for name in ("start_positions", "end_positions")}
            if task == "MultipleChoice":
                choices = {name: torch.stack([value, value.roll(1, 0)], 1) for name, value in batch.items()}
                return choices | {"labels": self._integers(2)}
            if task == "TokenClassification":
                return {"labels": self._integers(config.num_labels, length).where(real, IGNORED)}
            if task in MASKED_TASKS and self.model.get_output_embeddings() is not None:
                chosen = (self._integers(100, length) < MASKED_PERCENT) | (real.cumsum(1) == 1)
                sentences = {"next_sentence_label": self._integers(2)} if "next_sentence_label" in self.accepts else {}
                return {"labels": self._tokens(length).where(real & chosen, IGNORED)} | sentences
            if task.endswith(("CausalLM", "ConditionalGeneration", "Text2Text")) and "labels" in self.accepts:
                return {"labels": tokens.where(real, IGNORED)}
        if task in ("SequenceClassification", "ImageClassification", "AudioClassification", "VideoClassification"):
            if config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification"):
                return {"labels": self._floats(config.num_labels).sigmoid()}
            return {"labels": self._integers(config.num_labels)}
        return {}

    def _denoising(self) -> dict[str, Any]:
        config = self.config
        if not {"sample", "timestep"} <= self.accepts.keys():
            raise self._unknown()
        size = config.sample_size or 64
        sides = (size, size) if isinstance(size, int) else size
        batch: dict[str, Any] = {"sample": self._floats(config.in_channels, *sides), "timestep": self._integers(1000)}
        if "encoder_hidden_states" in self.accepts:
            width = config.get("encoder_hid_dim") or config.cross_attention_dim
            batch["encoder_hidden_states"] = self._floats(self._length("seq", default=77), width)
        if config.get("addition_embed_type") == "text_time":
            times = 6  # the image's original size, its crop and its target size
            width = config.projection_class_embeddings_input_dim - times * config.addition_time_embed_dim
            batch["added_cond_kwargs"] = {"text_embeds": self._floats(width), "time_ids": self._floats(times)}
        return batch

    def _unknown(self) -> InputError:
        return InputError(
            f"We cannot make an example batch for {type(self.model).__name__}. "
            "Write a function that returns the model and a batch, and pass file.py:function."
        )
