"""Small models of the real families, built from configs, with their batches and their tensor-parallel rules.

None has dropout or a ReLU: an input that rounds to the other side of zero would change a gradient by far more than
the tolerance.
"""

from typing import Any

import torch
from torch import nn

from shardwright.torch.models.from_config import build

VOCABULARY, ROWS, LENGTH = 512, 8, 48
_SIZES = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4}
_MIXTRAL = {**_SIZES, "model_type": "mixtral", "num_key_value_heads": 2, "num_local_experts": 4}

CONFIGS: dict[str, dict[str, Any]] = {
    "llama": {**_SIZES, "model_type": "llama", "num_key_value_heads": 2},
    "gpt2": {"model_type": "gpt2", "n_layer": 2, "n_embd": 128, "n_head": 4, "n_positions": LENGTH}
    | {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "bos_token_id": 1, "eos_token_id": 2},
    "bert": {**_SIZES, "model_type": "bert", "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "t5": {"model_type": "t5", "num_layers": 2, "d_model": 128, "d_kv": 32, "d_ff": 256, "num_heads": 4}
    | {"feed_forward_proj": "gated-gelu", "dropout_rate": 0.0, "decoder_start_token_id": 0},
    "mixtral": _MIXTRAL | {"num_experts_per_tok": 2},
    # For bf16, whose rounding would send some tokens to other experts than the plain model's.
    "mixtral-dense": _MIXTRAL | {"num_experts_per_tok": 4},
}

# Megatron's pairing. Deriving it would need highspy.
RULES: dict[str, list[tuple[str, list[str | None]]]] = {
    "llama": [
        ("(o|down)_proj/weight", [None, "model"]),
        ("(_proj|embed_tokens|lm_head)/weight", ["model", None]),
        (".*", []),
    ],
    "gpt2": [
        ("c_(attn|fc)/weight", [None, "model"]),
        ("c_(attn|fc)/bias", ["model"]),
        ("(c_proj|wte)/weight", ["model", None]),
        (".*", []),
    ],
    "bert": [
        ("(query|key|value|intermediate/dense)/weight", ["model", None]),
        ("(query|key|value|intermediate/dense)/bias", ["model"]),
        ("output/dense/weight", [None, "model"]),
        (".*", []),
    ],
    "t5": [
        ("/(q|k|v|wi_0|wi_1)/weight", ["model", None]),
        ("/(o|wo|relative_attention_bias)/weight", [None, "model"]),
        (".*", []),
    ],
}


def from_config(config: dict[str, Any]) -> nn.Module:
    """Builds a model for its family's usual task, with the same random weights in every process."""
    torch.manual_seed(0)
    return build(config["model_type"], config | {"use_cache": False}, pretrained=False)


def small_model(family: str) -> nn.Module:
    """A model whose biases and norms are moved away from 0 and 1, where a mistake with them would not show."""
    model = from_config(CONFIGS[family] | {"vocab_size": VOCABULARY})
    with torch.no_grad():
        for vector in (parameter for parameter in model.parameters() if parameter.ndim == 1):
            vector.add_(torch.randn_like(vector), alpha=0.1)
    return model


def small_batch(padded: bool) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(int(padded))
    tokens = torch.randint(3, VOCABULARY, (ROWS, LENGTH), generator=generator)
    lengths = torch.randint(2 if padded else LENGTH, LENGTH + 1, (ROWS, 1), generator=generator)
    mask = torch.arange(LENGTH) < lengths
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
