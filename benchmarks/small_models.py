"""Builds each of transformers' model types small, from its default config, with a batch that it trains on."""

import copy
import inspect
import math
import random
import re
import sys

import numpy as np
import torch
import transformers
from transformers.models.auto import modeling_auto

from shardwright.torch.batch import Batch
from shardwright.torch.models.example_batches import IGNORED, Example
from shardwright.torch.models.example_media import find_media
from shardwright.torch.models.losses import own_loss, stand_in_loss
from shardwright.torch.verify.compare import largest, run_unsplit
from shardwright.torch.verify.determinism import without_randomness

# A type that is in several mappings is built from the first, whose class has the most parts.
TASKS = (
    "IMAGE_TEXT_TO_TEXT",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "AUDIO_CLASSIFICATION",
    "MASKED_LM",
    "IMAGE_CLASSIFICATION",
    "CAUSAL_LM",
)
ROWS, SEQ, TARGET_SEQ, MOST_MEDIA_TOKENS = 4, 12, 8, 64
VOCABULARY, HEADS, HEAD_WIDTH = 301, 4, 16
MOST_PARAMETERS = 30_000_000

LAYERS = r"(.*_)?(num|n)_(hidden_|decoder_|encoder_)?layers?|(.*coder_)?layers|depth|num_blocks|resampler_depth"
LIMITS = {  # the first pattern that matches a field's name gives the most that its numbers may be
    r".*vocab(_size.*)?|num_embeddings": VOCABULARY,
    r".*(key_value_heads|kv_heads)": 2,
    r".*(heads|n_head)(_per_layer)?|num_query_groups": HEADS,
    r"(qk_rope|qk_nope)_head_dim|rotary_dim": HEAD_WIDTH // 2,
    r".*(head_dim|head_size|headdim|d_head|dim_head)|d_kv|kv_channels|.*_rank|.*(d_state|state_size)": HEAD_WIDTH,
    r".*experts_per_tok(en)?|moe_k|moe_topk|num_selected_experts": 2,
    r".*(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"n_group|topk_group|num_expert_group|n_groups|num_res_blocks|first_k_dense_replace|num_dense_layers": 1,
    r".*(moe|expert).*_(size|dim)": 32,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size).*|d_ff|dff|dim_ff|d_inner|mlp_dim|feed_forward_size": 128,
    r"(.*_)?hidden_(size|dim).*|d_model|n_embd|dim|.*(emb|embed|embedding|proj|projection|output)_(dims?|size)": 64,
    r"projector_input_dim|lru_width|conv_dim|.*_channels|d_latents|.*codevector_dim|codebook_(dim|size)": 64,
    r"sliding_window(_size)?|attention_window(_size)?|attention_chunk_size|local_attention|(mamba_)?chunk_size": 8,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len": 512,
    r"max_source_positions|max_image_size|min_image_size|num_mel_bins|num_conv_pos_embeddings": 16,
    r"num_query_tokens|latent_query_num|.*_latents|mm_tokens_per_image": 4,
    r"depths|num_block_repeats|block_sizes": 1,
}
RANDOM = r".*layer_?drop|mask_(time|feature)_prob"  # they skip layers or mask frames, by draws that we cannot fix
LAYER_NUMBERS = r".*_(indexes|indices|idxs|layer_ids|layers)"
UNSET = {  # for fields that a default config leaves empty, although its model needs them
    "head_dim": HEAD_WIDTH,
    "num_key_value_heads": HEADS,
    "num_experts_per_tok": 2,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "image_token_id": VOCABULARY // 2,
    "image_token_index": VOCABULARY // 2,
    "video_token_index": VOCABULARY // 2 - 1,
    "audio_token_id": VOCABULARY // 2 + 1,
}
TOWERS = {  # `Example` takes the size of an image or a clip from these, even for a tower that takes any
    "vision_config": {"image_size": 16},
    "audio_config": {"max_source_positions": 16},
    "encoder_config": {"max_source_positions": 16},
}
DERIVED = ("out_features", "out_indices", "stage_names", "per_layer_config")

DEFAULT_PARTS = {  # sub-configs that a default config leaves out
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
}
SWIN = {"embed_dim": 16, "depths": [2, 1], "num_heads": [2, 4], "window_size": 4, "image_size": 32}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 8}
REPLAYED_DROPOUT = {"hidden_dropout_prob": 0.0, "local_attention_probs_dropout_prob": 0.0}  # in the backward pass
OMNI = {"vision_start_token_id": 152, "vision_end_token_id": 153}
MROPE = {"rope_parameters": {"mrope_section": [2, 2, 4]}}
OVERRIDES = {  # what the rules cannot say, by the type of a config or of a sub-config. A dict is merged into a dict
    "apertus1p5": {"image_token_offset": 160, "audio_token_offset": 224, "image_token_id": 150, "audio_token_id": 151},
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "bamba": {"attn_layer_indices": [1]},
    "bit": {"num_groups": 4},
    "big_bird": {"attention_type": "original_full"},  # which it would switch to, for rows this short
    "chameleon": {"vocabulary_map": {"<image>": 150}},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
    },
    "cvt": {"num_heads": [1, 2, 4], "depth": [1, 2, 3]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma_text": {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32},
    "donut-swin": SWIN,
    "dory": {
        "num_hidden_layers": 6,
        "n_input_layers": 2,
        "n_recurrent_layers": 2,
        "n_output_layers": 2,
        "layer_types": ["sliding_attention", "mlp", "full_attention", "mlp", "sliding_attention", "mlp"],
    },
    "dots3_note_text": {"per_layer_config": {}},
    "dots3_note_vision_encoder": {"adapter_in_dim": 64, "adapter_out_dim": 64, "per_layer_config": {}},
    "dots3_note_audio_encoder": {"adapter_input_size": 64, "adapter_out_dim": 64},
    "efficientnet": {"width_coefficient": 0.25, "depth_coefficient": 1.0, "hidden_dim": 320},
    "emu3": {"vocabulary_map": {"<image>": 150, "<|extra_200|>": 151}},
    "falcon_h1": {"mamba_d_ssm": 128},
    "focalnet": {"embed_dim": 16},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "granite4_vision": {
        "downsample_rate": "1/2",
        "deepstack_layer_map": [[-1, 0]],
        "spatial_target_layers": [1, 1, 1, 1],
    },
    "kolibri1_1": {"index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "llama4_vision_model": {"intermediate_size": 256},
    "mamba2": {"num_heads": 8},
    "mllama_vision_model": {"vision_output_dim": 128},
    "mobilebert": {"true_hidden_size": 32, "intra_bottleneck_size": 32, "embedding_size": 32},
    "mobilevitv2": {"patch_size": 2, "image_size": 64, "width_multiplier": 0.25, "n_attn_blocks": [1, 1, 1]},
    "muse_glimmer": {"out_hidden_size": 256},
    "muse_spark": {"out_hidden_size": 256},
    "musicgen_decoder": {"num_codebooks": 1},
    "musicgen_melody_decoder": {"num_codebooks": 1},
    "paddleocr_vl_text": MROPE,
    "perceiver": {"max_position_embeddings": 16},
    "qwen2_5_omni_thinker": OMNI,
    "qwen3_asr": {"audio_config": {"max_source_positions": 50}},
    "qwen3_omni_moe_thinker": OMNI,
    "qwen4_exp_text": INDEXER | {"indexer_compress_ratio": 2},
    "reformer": {"axial_pos_embds_dim": [32, 32], "axial_pos_shape": [3, 4], "hash_seed": 0} | REPLAYED_DROPOUT,
    "step3p5": {"sliding_window": 8},
    "swin": SWIN,
    "swinv2": SWIN | {"pretrained_window_sizes": [0, 0]},
    "vibevoice_acoustic_tokenizer_encoder": {"num_filters": 2, "max_source_positions": 40},
    "voxtral_encoder": {"intermediate_size": 256},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["hybrid", "linear_attention", "hybrid"],
        "attention_hidden_size": 128,
        "attention_head_dim": 32,
        "n_mamba_heads": 2,
    },
    "zamba2": {"n_mamba_heads": 8, "attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16},
}


def model_classes():
    """The name of a class for each model type."""
    classes = {}
    for task in reversed(TASKS):
        classes |= getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES")
    return {name: kind if isinstance(kind, str) else kind[0] for name, kind in sorted(classes.items())}


def loss_for(batch):
    """The model's own loss, or a stand-in for one that takes no labels."""
    return without_randomness(own_loss if {"labels", "actions"} & batch.keys() else stand_in_loss)


def seed():
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


def small_model(model_type):
    """The model and its batch. Raises if it cannot be built."""
    kind = getattr(transformers, model_classes()[model_type])
    config = small_config(model_type)
    if not isinstance(config, kind.config_class) and isinstance(getattr(config, "decoder", None), kind.config_class):
        config = config.decoder
    with torch.device("meta"):
        parameters = sum(each.numel() for each in kind(copy.deepcopy(config)).parameters())
    if parameters > MOST_PARAMETERS:
        raise ValueError(f"It still has {parameters:,} parameters")
    shorten_chunks(sys.modules[kind.__module__])
    seed()
    model = kind(config).float().train()
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.is_floating_point() and (parameter.ndim < 2 or not parameter.any()):
                parameter.add_(0.05 * torch.randn_like(parameter))  # zeros would hide a bias or a gated branch
    return model, BATCHES.get(model_type, example)(model)


def shorten_chunks(module):
    """A scan's chunk size is often a function's default, and not in the config. A trace unrolls each chunk's loop."""
    for function in map(inspect.unwrap, filter(inspect.isfunction, vars(module).values())):
        if getattr(function, "__defaults__", None):
            names = function.__code__.co_varnames[: function.__code__.co_argcount][-len(function.__defaults__) :]
            pairs = zip(names, function.__defaults__, strict=True)
            function.__defaults__ = tuple(8 if (name, value) == ("chunk_size", 64) else value for name, value in pairs)


def example(model):
    media = find_media(model)
    tokens = media.tokens if media and media.tokens <= MOST_MEDIA_TOKENS else 0
    return Example(model, ROWS, SEQ + tokens, TARGET_SEQ, padded=True, text_only=media is None).batch


def text(length):
    """Tokens, their mask and their labels, in rows of different lengths."""
    tokens, mask = torch.randint(3, 100, (ROWS, length)), torch.arange(length) < length - torch.arange(ROWS)[:, None]
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, IGNORED)}


def target():
    tokens = text(TARGET_SEQ)
    return {"decoder_input_ids": tokens["input_ids"].roll(1, 1), "labels": tokens["labels"]}


def floats(*shape):
    return torch.randn(ROWS, *shape)


def placed_patches():
    """Each starts with its row and column."""
    return torch.cat([torch.randint(1, 4, (ROWS, SEQ, 2)), floats(SEQ, 64)], 2)


def robot_step(model):
    """An instruction, a camera's image, and the actions to learn."""
    actions = floats(model.config.chunk_size, model.config.max_action_dim)
    camera = {"pixel_values": floats(1, 3, 16, 16), "pixel_attention_mask": torch.ones(ROWS, 1, dtype=torch.bool)}
    tokens = text(16 + SEQ)
    tokens["input_ids"][:, :16] = model.config.vlm_config.image_token_id
    del tokens["labels"]
    return tokens | camera | {"actions": actions, "noise": torch.randn_like(actions), "timestep": torch.rand(ROWS)}


def video(model):
    """Two frames, with four tokens for each."""
    tokens = text(8 + SEQ)
    question = tokens["input_ids"][:, 8:].clone()
    tokens["input_ids"][:, :8], tokens["labels"][:, :8] = model.config.video_token_id, IGNORED
    return tokens | {"pixel_values": floats(2, 3, 16, 16), "qformer_input_ids": question}


def codebooks(model):
    tokens = text(SEQ)
    return tokens | {"labels": tokens["labels"][..., None]}


BATCHES = {  # for the models whose inputs `Example` does not know
    "instructblipvideo": video,
    "molmo2": lambda model: text(SEQ) | {"mm_token_type_ids": torch.zeros(ROWS, SEQ, dtype=torch.long)},
    "fsmt": lambda model: text(SEQ) | target(),
    "musicgen": codebooks,
    "musicgen_melody": codebooks,
    "perceiver": lambda model: text(SEQ) | {"labels": text(model.config.max_position_embeddings)["labels"]},
    "pi0": lambda model: robot_step(model) | {"state": floats(model.config.max_state_dim)},
    "pi05": robot_step,
    "pix2struct": lambda model: {"flattened_patches": placed_patches()} | target(),
    "pp_formulanet": lambda model: {"pixel_values": floats(3, 16, 16)} | target(),
    "pp_lcnet": lambda model: {"pixel_values": floats(3, 64, 64)},
    "siglip2": lambda model: {
        "pixel_values": floats(16, 48),
        "pixel_attention_mask": text(16)["attention_mask"],
        "spatial_shapes": torch.full((ROWS, 2), 4),
        "labels": torch.arange(ROWS) % 2,
    },
    "udop": lambda model: text(SEQ) | target() | {"bbox": torch.rand(ROWS, SEQ, 4), "pixel_values": floats(3, 16, 16)},
    "voxtral_realtime": lambda model: text(SEQ) | {"input_features": floats(16, 8 * SEQ)},
}


def plain_step(model, parts):
    """The loss and the gradients of a copy of the model, over weighted batches. Raises unless they are finite."""
    seed()
    batches = [(Batch.of(batch), weight) for batch, weight in parts]
    loss, gradients = run_unsplit(copy.deepcopy(model), loss_for(parts[0][0]), batches, torch.device("cpu"), "fp32")
    if not (math.isfinite(loss) and 0 < max(map(largest, gradients.values()), default=0) < math.inf):
        raise ValueError(f"The loss is {loss}, and the gradients are zero or not finite")
    return loss, gradients


def small_config(model_type):
    kind = transformers.CONFIG_MAPPING[model_type]
    default = kind(**copy.deepcopy(DEFAULT_PARTS.get(model_type, {})))
    return kind.from_dict(copy.deepcopy(shrunk(default.to_dict() | {"model_type": model_type}, {})))


def shrunk(default, token_ids):
    """A config's fields, made small. `token_ids` gathers the new number of each special token, for all sub-configs."""
    fields = {name: shrunk_field(str(name), value, token_ids) for name, value in default.items() if name not in DERIVED}
    if default.get("num_key_value_heads") and default["num_key_value_heads"] == default.get("num_attention_heads"):
        fields["num_key_value_heads"] = fields["num_attention_heads"]
    if default.get("qk_rope_head_dim") and default.get("head_dim") == default["qk_rope_head_dim"]:
        fields["head_dim"] = fields["qk_rope_head_dim"]
    if default.get("is_encoder_decoder") and default.get("decoder_start_token_id") is None:
        fields |= {"decoder_start_token_id": 0, "pad_token_id": fields.get("pad_token_id", 0)}
    if "mamba_d_head" in default:  # the heads make up twice the model's width
        fields["mamba_n_heads"] = 2 * fields["hidden_size"] // fields["mamba_d_head"]
    if "image_grid_pinpoints" in default:
        fields["image_grid_pinpoints"] = [[16, 16]]
    if "num_labels" in default or len(default.get("id2label") or ()) > 2:
        fields |= {"id2label": None, "label2id": None, "num_labels": 2}
    if type(default.get("patch_size")) is int and not {"depths", "hidden_sizes"} & default.keys():
        fields |= {"patch_size": 4} | (
            {"image_size": like(default["image_size"], 16)} if "image_size" in default else {}
        )
    elif default.get("image_size"):
        fields["image_size"] = like(default["image_size"], 64)
    fields |= fewer_layers(default, fields) | rope_sections(fields)
    return merged(fields, OVERRIDES.get(default.get("model_type"), {}))


def shrunk_field(name, value, token_ids):
    if isinstance(value, dict):
        return value if name in ("id2label", "label2id") else TOWERS.get(name, {}) | shrunk(value, token_ids)
    if re.fullmatch(RANDOM, name):
        return 0.0
    if value is None:
        return UNSET.get(name)
    if name == "use_cache":
        return False
    if name == "vision_feature_layer":
        return [-2, -1] if isinstance(value, list | tuple) else max(min(value, 1), -2)
    if isinstance(value, list | tuple):
        return type(value)(shrunk_field(name, each, token_ids) for each in value)
    if type(value) is not int:
        return value
    if re.fullmatch(r".*(_id|token_ids|token_index)", name):
        return value if value < VOCABULARY // 2 else token_ids.setdefault(value, VOCABULARY - 1 - len(token_ids))
    return min(value, next((most for pattern, most in LIMITS.items() if re.fullmatch(pattern, name)), value))


def fewer_layers(default, fields):
    """Two layers, or one of each kind if there are more kinds. Lists about the layers are cut to match."""
    counts = {name: n for name, n in default.items() if type(n) is int and n > 2 and re.fullmatch(LAYERS, str(name))}
    lists = {name: value for name, value in fields.items() if isinstance(value, list | tuple)}
    changed = {}
    for name, count in counts.items():
        per_layer = {key: value for key, value in lists.items() if len(value) == count}
        kinds = list(zip(*(value for value in per_layer.values() if isinstance(value[0], str)), strict=True))
        kept = sorted({kinds.index(kind) for kind in kinds})
        kept = kept if len(kept) > 1 else [0, 1]
        changed |= {name: len(kept)} | {key: [value[at] for at in kept] for key, value in per_layer.items()}
        for key, value in lists.items():
            if re.fullmatch(LAYER_NUMBERS, key) and value and all(type(each) is int for each in value):
                is_flags = key in per_layer and max(value) < 2
                changed |= {} if is_flags else {key: sorted({min(each, len(kept) - 1) for each in value})}
    return changed


def rope_sections(fields):
    """Multimodal RoPE divides a head's frequencies among time, height and width."""
    rope, model_type = fields.get("rope_parameters") or {}, fields.get("model_type")
    kind = transformers.CONFIG_MAPPING[model_type] if model_type in transformers.CONFIG_MAPPING else None  # noqa: SIM401
    if not rope or "mrope_section" not in {*rope, *(getattr(kind, "ignore_keys_at_rope_validation", None) or ())}:
        return {}
    frequencies = int(fields.get("qk_rope_head_dim") or HEAD_WIDTH * rope.get("partial_rotary_factor", 1)) // 2
    third = frequencies // 3
    return {"rope_parameters": rope | {"mrope_section": [third, third, frequencies - 2 * third]}}


def like(size, side):
    return [side, side] if isinstance(size, list | tuple) else side


def merged(fields, changes):
    inner = {name for name, value in changes.items() if isinstance(value, dict) and isinstance(fields.get(name), dict)}
    return fields | changes | {name: merged(fields[name], changes[name]) for name in inner}
