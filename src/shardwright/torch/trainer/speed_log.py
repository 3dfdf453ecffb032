"""Adds the measured speed, beside the predicted one, to a `Trainer`'s log."""

import time
from collections.abc import Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from shardwright.core.plan import Plan


class SpeedLog(TrainerCallback):
    """It times each step from its first batch to its update, so loading data, evaluating and saving are left out."""

    def __init__(self) -> None:
        self._started_s = self._busy_s = 0.0
        self._steps = 0
        self._tokens: Any = 0

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._started_s = time.perf_counter()

    def count(self, batch: Mapping[str, Any]) -> None:
        """Tokens are real unless the attention mask hides them."""
        tokens, mask = batch.get("input_ids"), batch.get("attention_mask")
        if torch.is_tensor(tokens):
            self._tokens += mask.ne(0).sum() if torch.is_tensor(mask) and mask.shape == tokens.shape else tokens.numel()

    def on_step_end(self, args: Any, *_: Any, **__: Any) -> None:
        if args.device.type == "cuda":
            torch.cuda.synchronize()
        self._busy_s += time.perf_counter() - self._started_s
        self._steps += 1

    def take(self, plan: Plan, accelerator: Any) -> dict[str, float]:
        """The figures of the steps since the last call. Every process must ask."""
        if not self._steps:
            return {}
        own_tokens = torch.as_tensor(self._tokens, device=accelerator.device)
        tokens_per_s = accelerator.reduce(own_tokens, "sum").item() / self._busy_s
        step_s, predicted = self._busy_s / self._steps, plan.estimate
        self._busy_s, self._steps, self._tokens = 0.0, 0, 0
        figures = {"step_time_s": step_s, "predicted_step_time_s": predicted.step_s}
        if not (tokens_per_s and predicted.tokens_per_s):
            return figures | {"mfu": predicted.utilisation * predicted.step_s / step_s}
        mfu = predicted.utilisation * tokens_per_s / predicted.tokens_per_s
        return figures | {"real_tokens_per_second": tokens_per_s, "mfu": mfu}
