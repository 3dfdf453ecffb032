"""Finds the image or audio clip that a language model takes beside its text, and how many tokens stand for it.

Configs do not say how a processor lays out its tensors. So the usual layouts are tried on a copy without weights.
"""

import inspect
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from shardwright.torch.internals import tree_leaves
from shardwright.torch.models.weightless_copy import blank, shapes_only, weightless_copy

Inputs = dict[str, torch.Tensor]
IMAGE_SIDE = 448  # in pixels, for a tower that takes any size
MOST_PATCHES = 32  # along a side of such an image
CLIP_FRAMES, FRAME_SAMPLES = 3000, 160  # 30 s at 16 kHz, for a tower that takes any length
_IMAGE_NAMES = ("pixel_values", "pixel_values_images", "image_pixel_values", "image_patches", "flattened_patches")
_TOKEN_MARKS = ("token_type_ids", "mm_token_type_ids", "image_embeds_position_mask")


@dataclass(frozen=True)
class Media:
    """One row's image or clip. It follows the row's first token."""

    kind: str  # "image" or "audio"
    inputs: Inputs  # a floating-point one gives only a shape
    token_id: int | None
    tokens: int = 0  # none if the text attends to the tower, or the model joins the two itself

    @property
    def end(self) -> int:
        """The position where the text goes on."""
        return 1 + self.tokens

    @property
    def is_flat(self) -> bool:
        """Whether a batch has all its rows' patches along one dimension, so that rows cannot be picked from it."""
        return any(len(one) != 1 for one in self.inputs.values())

    def batch(self, model: Any, text: torch.Tensor, draw: Callable[[torch.Tensor], torch.Tensor]) -> Inputs:
        """`input_ids` and all that goes with the media, for rows of text. `draw` fills in a blank tensor."""
        rows, accepts = len(text), inspect.signature(model.forward).parameters
        positions = torch.arange(text.shape[1]).expand_as(text)
        is_media = (positions >= 1) & (positions < self.end)
        special = _special_tokens(model.config)
        ordinary = next(token for token in range(3, 4 + len(special)) if token not in special)
        tokens = text.masked_fill(torch.isin(text, torch.tensor(special, dtype=text.dtype)), ordinary)
        if (start := getattr(model.config, "vision_start_token_id", None)) and self.kind == "image":
            tokens[:, 0] = start
        batch = {"input_ids": tokens if self.token_id is None else tokens.masked_fill(is_media, self.token_id)}
        for name, one in self.inputs.items():
            if one.is_floating_point():
                batch[name] = draw(one[:1].expand(rows * len(one), *one.shape[1:]))
            else:
                batch[name] = torch.cat([one] * rows)
        marks = dict.fromkeys(_TOKEN_MARKS if self.kind == "image" else (), is_media.long())
        marks["image_attention_mask"] = torch.ones(*text.shape, 1, dtype=torch.long)
        marks["qformer_input_ids"] = text % getattr(getattr(model.config, "qformer_config", None), "vocab_size", 1)
        return {name: value for name, value in marks.items() if name in accepts} | batch


def find_media(model: Any) -> Media | None:
    """An image if the model takes one, or else a clip. `None` if it takes neither, or none that we can make."""
    config, accepts = model.config, inspect.signature(model.forward).parameters
    if "input_ids" not in accepts or "return_loss" in accepts:  # a contrastive model's images are no part of its text
        return None
    candidates = [
        Media(kind, inputs, _placeholder(config, kind))
        for kind, layouts in (("image", _images), ("audio", _clips))
        for inputs in layouts(config, accepts)
    ]
    if not candidates:
        return None
    with warnings.catch_warnings(action="ignore"):
        copy = weightless_copy(model)
        for media in candidates:
            with suppress(Exception), shapes_only():  # a model may raise anything at a layout that is not its own
                counted = replace(media, tokens=_count_tokens(copy, media))
                _run(copy, counted)
                return counted
    return None


def _count_tokens(model: Any, media: Media) -> int:
    if media.token_id is None and "image_embeds_position_mask" not in inspect.signature(model.forward).parameters:
        return 0
    width, method = model.get_input_embeddings().weight.shape[1], f"get_{media.kind}_features"
    owner = next((module for module in model.modules() if hasattr(module, method)), None)
    (_, main), *others = media.inputs.items()
    with suppress(TypeError, AttributeError):  # it has no such method, or one that needs the text too
        output = getattr(owner, method)(main, **dict(others))
        return sum(each.numel() for each in tree_leaves(getattr(output, "pooler_output", output))) // width
    return _count_in_forward(model, media, width)


def _count_in_forward(model: Any, media: Media, width: int) -> int:
    """Given too few placeholders, a model raises just after its tower's features have got the text's width."""
    counts = []

    def note(module: Any, inputs: Any, output: Any) -> None:
        if torch.is_tensor(output) and output.shape[-1:] == (width,) and module is not model.get_input_embeddings():
            counts.append(output.numel() // width)

    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(note))
        try:
            _run(model, replace(media, tokens=2))
        except (ValueError, RuntimeError):
            return counts[-1]
    return 2


def _run(model: Any, media: Media) -> None:
    text = torch.zeros(1, media.end + 2, dtype=torch.long)
    target = {"decoder_input_ids": text[:, :2]} if getattr(model.config, "is_encoder_decoder", False) else {}
    model(**media.batch(model, text, blank), **target, attention_mask=torch.ones_like(text))


def _images(config: Any, accepts: Mapping[str, Any]) -> Iterator[Inputs]:
    """The layouts that processors give one image, the likeliest first."""
    name = next((name for name in _IMAGE_NAMES if name in accepts), None)
    if name is None:
        return
    vision = (
        _first(config, "vision_config", "vit_config") or _first(_first(config, "encoder"), "vision_config") or config
    )
    channels = _first(vision, "num_channels", "in_channels", "in_chans") or 3
    patch = _sides(_first(vision, "patch_size") or 16)[0]
    merge = _sides(_first(vision, "spatial_merge_size", "merge_size", "merge_kernel_size", "pooling_kernel_size") or 1)[
        0
    ]
    any_side = min(IMAGE_SIDE // patch, MOST_PATCHES) // merge * merge * patch
    height, width = _sides(_first(vision, "image_size") or any_side)
    grid = [max(min(side, any_side) // patch // merge, 1) * merge for side in (height, width)]
    patches, values = math.prod(grid), channels * patch * patch

    def layout(*shape: int, **others: Any) -> Inputs:
        taken = {key: torch.as_tensor(value)[None] for key, value in others.items() if key in accepts}
        return {name: _floats(*shape)} | taken

    if "image_grid_thw" in accepts:  # the patches of all images, one after another
        frames = _first(vision, "temporal_patch_size", "patch_temporal") or 1
        for shape in (frames * values,), (values,), (channels, patch, patch), (frames, patch, patch, channels):
            yield layout(patches, *shape, image_grid_thw=[1, *grid], image_merge_sizes=merge)
        return
    if pinpoints := _first(config, "image_grid_pinpoints"):  # the whole image, and then its tiles
        size = min(pinpoints, key=math.prod)
        yield layout(1, 1 + math.prod(size) // (height * width), channels, height, width, image_sizes=size)
    if "aspect_ratio_ids" in accepts:
        tiles = _first(vision, "max_num_tiles") or 1
        used = [[int(tile == 0) for tile in range(tiles)]]
        yield layout(1, 1, tiles, channels, height, width, aspect_ratio_ids=[1], aspect_ratio_mask=used)
    if "target_sizes" in accepts:  # the patches of all images side by side, which `Media.batch` cannot join
        return
    yield layout(1, channels, height, width)
    yield layout(1, channels, height, width, image_sizes=[height, width])
    yield layout(1, 1, channels, height, width)
    yield layout(1, 1, channels, height, width, pixel_attention_mask=[True])
    for joined in dict.fromkeys((1, merge)):  # a row of patches for each image, which may come merged
        sides = [side // joined for side in grid]
        places = torch.cartesian_prod(*map(torch.arange, sides)).flip(1)
        about = {"spatial_shapes": sides, "pixel_attention_mask": [1] * len(places), "image_position_ids": places}
        yield layout(1, len(places), values * joined**2, **about)


def _clips(config: Any, accepts: Mapping[str, Any]) -> Iterator[Inputs]:
    """The layouts that processors give one clip, the likeliest first."""
    audio = _first(config, "audio_config", "encoder_config", "acoustic_tokenizer_encoder_config") or config

    def layout(name: str, length: int, *shape: int) -> Inputs:
        masks = ("input_features_mask", "feature_attention_mask") if name == "input_features" else ("padding_mask",)
        mask = {key: torch.ones(1, length, dtype=torch.long) for key in masks if key in accepts}
        return {name: _floats(1, *shape)} | mask

    bins = _first(audio, "num_mel_bins", "input_dim", "input_feat_size", "feature_size")
    frames = 2 * (_first(audio, "max_source_positions") or CLIP_FRAMES // 2)
    if "input_features" in accepts and bins:
        yield layout("input_features", frames, bins, frames)
        yield layout("input_features", frames, frames, bins)
        yield {"input_features": _floats(1, frames, bins)}  # its mask, which it can do without, may be over the tokens
    if "input_values" in accepts:
        samples = frames * FRAME_SAMPLES
        yield layout("input_values", samples, samples)
        yield layout("input_values", samples, 1, samples)


def _floats(*shape: int) -> torch.Tensor:
    return torch.zeros(()).expand(shape)


def _first(config: Any, *names: str) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def _sides(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[-2], size[-1])


def _placeholder(config: Any, kind: str) -> int | None:
    holders = (config, _first(config, "vision_config" if kind == "image" else "audio_config"))
    found = (_first(holder, f"{kind}_token_id", f"{kind}_token_index") for holder in holders)
    return next((token for token in found if token is not None), None)


def _special_tokens(config: Any) -> list[int]:
    fields = config.to_dict().items()
    return [value for name, value in fields if type(value) is int and name.endswith(("_token_id", "_token_index"))]
