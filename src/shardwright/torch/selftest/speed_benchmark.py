"""Times whole training steps of one Llama, through Shardwright and as the plain model."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from shardwright.core.selftest import OURS, PLAIN, Timing
from shardwright.torch.api import parallelize, plan
from shardwright.torch.internals import tree_leaves
from shardwright.torch.model_state import mixed_precision
from shardwright.torch.selftest.small_models import from_config
from shardwright.torch.verify.measure import median_step_s, peak_bytes

VARIANTS = (OURS, PLAIN, f"{PLAIN}, compiled", f"{OURS}, compiled")
ROWS, HEAD_SIZE = 2, 64


class Size(NamedTuple):
    layers: int
    width: int
    vocabulary: int
    length: int

    def __str__(self) -> str:
        weights = self.width * (self.vocabulary + 14.5 * self.layers * self.width)
        return (
            f"a Llama of {weights / 1e6:,.0f}M parameters ({self.layers} layers of {self.width:,}, "
            f"vocabulary {self.vocabulary:,}) on {ROWS} rows of {self.length:,}"
        )


# By the least memory of a card that holds the plain model's step, in GiB. The first has Llama 3.2 1B's shape.
_SIZES = {
    70: Size(16, 2048, 128_256, 4096),
    38: Size(12, 2048, 32_000, 4096),
    20: Size(4, 2048, 32_000, 4096),
    10: Size(4, 1024, 32_000, 4096),
    1: Size(2, 1024, 32_000, 1024),
    0: Size(2, 256, 2048, 64),  # no card
}


def size_for(card_bytes: int) -> Size:
    return next(size for least_gib, size in _SIZES.items() if card_bytes >= least_gib * 2**30)


def llama(size: Size) -> nn.Module:
    heads = size.width // HEAD_SIZE
    config = {
        "model_type": "llama",
        "num_hidden_layers": size.layers,
        "hidden_size": size.width,
        "intermediate_size": 4 * size.width,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // 4,
        "vocab_size": size.vocabulary,
        "max_position_embeddings": size.length,
        "tie_word_embeddings": True,
    }
    return from_config(config)


def time_variant(variant: str, size: Size, device: torch.device) -> Timing:
    """Times a step. Every variant has the same weights and batch, in one microbatch, and recomputes nothing."""
    with device:  # drawing a billion weights takes the host many seconds
        model = llama(size)
    tokens = torch.randint(size.vocabulary, (ROWS, size.length), generator=torch.Generator().manual_seed(0))
    compiled = variant.endswith("compiled")
    if variant.startswith(PLAIN):
        backward = partial(_plain_backward, torch.compile(model) if compiled else model, tokens, device)
        return _time(backward, model, device, compiled)
    batch = {"input_ids": tokens, "labels": tokens}
    with torch.device("meta"):
        shapes = llama(size)
    made = plan(shapes, batch, devices=1, precision="bf16", microbatch=ROWS, recompute="none", compile=compiled)
    split = parallelize(model, made, device=device)
    timing = _time(partial(split.forward_backward, **batch), model, device, compiled)
    return replace(timing, predicted_step_s=made.estimate.step_s, predicted_peak_bytes=made.estimate.peak_bytes[0])


def _plain_backward(model: Any, tokens: torch.Tensor, device: torch.device) -> torch.Tensor:
    tokens = tokens.to(device)
    with mixed_precision("bf16", device):
        loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    return loss.detach()


def _time(backward: Callable[[], torch.Tensor], model: nn.Module, device: torch.device, compiled: bool) -> Timing:
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.0)

    def step() -> None:
        backward()
        optimizer.step()
        optimizer.zero_grad()

    loss = backward().item()
    norm = nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).item()
    optimizer.zero_grad()
    step_s = median_step_s(step, device)
    if compiled and device.type == "cpu":  # there we count what each kernel returns, which compiled code hides
        return Timing(step_s, None, loss, norm)
    resident = [*model.parameters(), *model.buffers(), *tree_leaves(list(optimizer.state.values()))]
    return Timing(step_s, peak_bytes(step, device, resident), loss, norm)
