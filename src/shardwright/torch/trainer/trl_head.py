"""Spells TRL's fused language-model head in plain ops, which can be split and which let padding be skipped.

TRL's own is an `autograd.Function`, and so would be an opaque call. With a TRL whose function differs, it is one.
"""

import inspect
import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional


class PlainHead:
    @staticmethod
    def apply(
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None,
        logit_scale: float,
        outputs: tuple[str, ...],
        support_ids: Tensor | None,
        score_ids: Tensor | None,
        vocab_size: int | None,
    ) -> tuple[Tensor | None, ...]:
        """For each token: its target's log-probability, and those statistics of its logits that are in `outputs`."""
        if support_ids is not None or score_ids is not None:
            raise NotImplementedError("TRL's fused head with support_ids or score_ids cannot be split.")
        logits = functional.linear(hidden, weight.to(hidden.dtype), bias if bias is None else bias.to(hidden.dtype))
        logits = (logits if vocab_size is None else logits[:, :vocab_size]).float()
        logits = logits if logit_scale == 1 else logits * logit_scale
        if (cap := final_logit_softcapping) is not None:
            logits = torch.tanh(logits / cap) * cap
        logits = logits if temperature == 1 else logits / temperature
        log_probs = logits.log_softmax(1)
        return (
            log_probs.gather(1, targets[:, None]).squeeze(1),
            -(log_probs.exp() * log_probs).sum(1) if "entropy" in outputs else None,
            (2 * log_probs.detach()).logsumexp(1) if "log_sum_sq_probs" in outputs else None,
            logits.detach().mean(1) if "mean_logits" in outputs else None,
            logits.argmax(1) == targets if "is_top1" in outputs else None,
            None,
        )


def _never(device: torch.device) -> bool:
    return False


def plain_head() -> AbstractContextManager[Any]:
    """Within the block TRL's models call ours, and on all tokens: on a GPU they would first pick the labelled ones."""
    module = sys.modules.get("trl.trainer.utils")
    theirs = getattr(module, "_ChunkedLogProbFunction", None)
    if not (theirs and hasattr(module, "_use_triton") and _names(theirs.forward)[1:] == _names(PlainHead.apply)):
        return nullcontext()
    return mock.patch.multiple(module, _ChunkedLogProbFunction=PlainHead, _use_triton=_never)


def _names(function: Any) -> list[str]:
    return list(inspect.signature(function).parameters)
