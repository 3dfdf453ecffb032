"""Megatron-LM's arguments for a decoder's architecture, from its config and the shapes of its parameters."""

from collections.abc import Iterator, Mapping
from typing import Any

from shardwright.export.architecture import Architecture
from shardwright.export.whole_block_check import block_of

Arguments = dict[str, bool | int | float | str | None]
"""By name, without the dashes. `True` is a bare flag, and `False` and `None` are left out."""

COUNT_TOLERANCE = 0.001  # norms and biases are not counted


def model_arguments(model: Architecture, seq: int) -> Arguments:
    if not model.is_decoder:
        return {}
    config, rope = model.config, _rope(model)
    layers = [name for name, shape in model.shapes.items() if block_of(name) and len(shape) == 2]
    biased = [name for name in layers if name.removesuffix("weight") + "bias" in model.shapes]
    rescales = rope.get("rope_type") == "llama3"  # the name of a formula, which other models use too
    arguments: Arguments = {
        "num-layers": model.blocks,
        "hidden-size": model.size("hidden_size"),
        "ffn-hidden-size": _ffn_size(model),
        "num-attention-heads": model.heads,
        "kv-channels": _head_size(model),
        "group-query-attention": model.key_value_heads != model.heads,
        "num-query-groups": model.key_value_heads if model.key_value_heads != model.heads else None,
        "qk-layernorm": (_head_size(model),) in (model.shapes[name] for name in model.shapes if "norm" in name),
        "swiglu": _is_gated(model),
        "normalization": "RMSNorm" if "rms_norm_eps" in config else "LayerNorm",
        "norm-epsilon": _number(config, "rms_norm_eps", "layer_norm_epsilon", "layer_norm_eps"),
        "disable-bias-linear": len(biased) < len(layers),
        "add-qkv-bias": 0 < len(biased) < len(layers),
        "attention-dropout": _number(config, "attention_dropout", "attn_pdrop") or 0.0,
        "hidden-dropout": _number(config, "hidden_dropout", "resid_pdrop") or 0.0,
        "max-position-embeddings": max(model.size("max_position_embeddings"), seq),
        "position-embedding-type": "rope" if rope else "learned_absolute",
        "rotary-base": round(rope["rope_theta"]) if "rope_theta" in rope else None,
        "rotary-percent": rope.get("partial_rotary_factor"),
        "use-rope-scaling": rescales,
        "rope-scaling-factor": rope.get("factor") if rescales else None,
        "vocab-size": model.size("vocab_size"),
        "untie-embeddings-and-output-weights": not model.ties_head,
    }
    if not model.experts:
        return arguments
    return arguments | {
        "num-experts": model.experts,
        "moe-router-topk": model.size("num_experts_per_tok") or None,
        "moe-router-pre-softmax": config.get("norm_topk_prob") is False,
        "moe-ffn-hidden-size": _expert_size(model),
    }


def model_differences(model: Architecture) -> Iterator[str]:
    if not model.is_decoder:
        yield "The model is not a decoder-only language model of transformers, so add its architecture's arguments."
        return
    count = _parameter_count(model)
    if abs(count - model.parameter_count) > COUNT_TOLERANCE * model.parameter_count + _vector_count(model):
        yield (
            f"These arguments describe about {count:,} parameters, but the model has {model.parameter_count:,}. "
            "It has parts that they leave out."
        )
    activation = str(model.config.get("hidden_act") or model.config.get("activation_function") or "")
    missing = {
        "its sliding window": model.config.get("sliding_window"),
        "its scaling of rotary positions": _rope(model).get("rope_type", "default") not in ("default", "llama3"),
        "its positions, which are neither rotary nor learned": not _rope(model) and not _learned_positions(model),
        "its activation function": not _is_gated(model) and not activation.startswith("gelu"),
    }
    if any(missing.values()):
        yield f"The arguments leave out {', and '.join(part for part, has in missing.items() if has)}."
    yield "The architecture is read from the config's common keys. Check it before you load converted weights."


def _number(config: Mapping[str, Any], *names: str) -> float | None:
    return next((value for name in names if isinstance(value := config.get(name), int | float)), None)


def _rope(model: Architecture) -> Mapping[str, Any]:
    return model.config.get("rope_parameters") or {}


def _is_gated(model: Architecture) -> bool:
    return model.config.get("hidden_act") in ("silu", "swish")


def _head_size(model: Architecture) -> int:
    return model.size("head_dim") or model.size("hidden_size") // model.heads


def _ffn_size(model: Architecture) -> int:
    return model.size("intermediate_size", "ffn_dim", "n_inner") or 4 * model.size("hidden_size")


def _expert_size(model: Architecture) -> int:
    return model.size("moe_intermediate_size") or _ffn_size(model)


def _learned_positions(model: Architecture) -> int:
    positions = model.size("max_position_embeddings")
    tables = (shape for name, shape in model.shapes.items() if not block_of(name))
    return positions if not _rope(model) and (positions, model.size("hidden_size")) in tables else 0


def _vector_count(model: Architecture) -> int:
    return sum(shape[0] for shape in model.shapes.values() if len(shape) == 1)


def _parameter_count(model: Architecture) -> int:
    """Of the matrices in the model that Megatron-LM builds from the arguments."""
    attention = 2 * (model.heads + model.key_value_heads) * _head_size(model)
    width = model.experts * _expert_size(model) if model.experts else _ffn_size(model)
    layer = attention + (3 if _is_gated(model) else 2) * width + model.experts
    tables = (1 if model.ties_head else 2) * model.size("vocab_size") + _learned_positions(model)
    return (model.blocks * layer + tables) * model.size("hidden_size")
