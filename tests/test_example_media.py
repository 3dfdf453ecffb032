"""A config's example has an image or a clip in each row, if its model takes one."""

import json

import pytest
import torch

from shardwright.torch.models import from_config
from shardwright.torch.models.example_batches import DEFAULT_LENGTH, IGNORED, Example, task_of
from shardwright.torch.models.loading import load

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 50, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
VISION = SIZES | {"image_size": 16, "patch_size": 4}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "out_hidden_size": 32, "num_heads": 2}
WHISPER = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
CLIP = {"num_mel_bins": 8, "max_source_positions": 12}
PLACEHOLDER = 49


def config(model_type, kind, **fields):
    return {
        "model_type": model_type,
        "architectures": [f"{kind}ForConditionalGeneration"],
        "text_config": TEXT,
    } | fields


def with_images(model_type, kind, vision=VISION, token="image_token_index", **fields):
    return config(model_type, kind, vision_config=vision, **{token: PLACEHOLDER}, **fields)


def qwen(model_type, kind, **vision):
    fields = {"text_config": TEXT | MROPE, "vision_start_token_id": 47, "video_token_id": 48}
    return with_images(model_type, kind, QWEN_VISION | {"patch_size": 2} | vision, "image_token_id", **fields)


CONFIGS = {  # with the number of placeholders in a row
    "llava": (with_images("llava", "Llava", vision_feature_layer=-1), 16),
    # The whole image, and a tile with a newline after each of its four rows.
    "llava_next": (
        with_images("llava_next", "LlavaNext", vision_feature_layer=-1, image_grid_pinpoints=[[16, 16]]),
        36,
    ),
    "gemma3": (with_images("gemma3", "Gemma3", mm_tokens_per_image=4), 4),
    "paligemma": (with_images("paligemma", "PaliGemma", projection_dim=32), 16),
    "smolvlm": (with_images("smolvlm", "SmolVLM", token="image_token_id", scale_factor=2, pad_token_id=0), 4),
    "blip-2": (with_images("blip-2", "Blip2", qformer_config=SIZES, num_query_tokens=3), 3),
    "qwen2_5_vl": (qwen("qwen2_5_vl", "Qwen2_5_VL"), 256),
    "qwen3_vl": (qwen("qwen3_vl", "Qwen3VL", deepstack_visual_indexes=[0], num_position_embeddings=16), 256),
    "qwen2_audio": (config("qwen2_audio", "Qwen2Audio", audio_config=WHISPER | CLIP, audio_token_index=PLACEHOLDER), 6),
    "voxtral": (
        config(
            "voxtral", "Voxtral", audio_config=SIZES | CLIP | {"intermediate_size": 128}, audio_token_id=PLACEHOLDER
        ),
        3,
    ),
}


def built(name, device="cpu"):
    with torch.device(device):
        return from_config.build(name, json.loads(json.dumps(CONFIGS[name][0])), pretrained=False)


@pytest.mark.parametrize("name", CONFIGS)
def test_the_model_trains_its_tower_on_an_example_that_was_made_without_weights(name):
    batch, model, tokens = Example(built(name, "meta"), 4, None, None, padded=True).batch, built(name), CONFIGS[name][1]
    placeholders = batch["input_ids"] == PLACEHOLDER
    assert placeholders.sum(1).tolist() == [tokens] * 4 and placeholders.shape[1] == tokens + DEFAULT_LENGTH
    assert (batch["labels"][placeholders] == IGNORED).all() and (batch["labels"] != IGNORED).any(1).all()
    assert batch["attention_mask"][placeholders].all() and not batch["attention_mask"].all()
    for parameter in model.parameters():
        parameter.data.add_(0.1 * torch.randn_like(parameter))  # a projector may start as zeros
    loss = model(**batch).loss
    loss.backward()
    tower = [each for path, each in model.named_parameters() if "vis" in path or "audio_tower" in path]
    assert loss.isfinite() and any(each.grad is not None and each.grad.any() for each in tower)


@pytest.mark.parametrize(("name", "marks"), [("gemma3", "token_type_ids"), ("qwen3_vl", "mm_token_type_ids")])
def test_token_types_mark_the_image(name, marks):
    batch = Example(built(name, "meta"), 2, None, None).batch
    assert torch.equal(batch[marks] == 1, batch["input_ids"] == PLACEHOLDER)


@pytest.mark.parametrize(("seq", "has_image"), [(17, False), (18, True)])
def test_rows_are_as_long_as_asked_and_have_an_image_if_a_label_fits_after_it(seq, has_image):
    batch = Example(built("llava", "meta"), 2, seq, None).batch
    assert (batch["input_ids"].shape, "pixel_values" in batch) == ((2, seq), has_image)


def test_a_tower_that_takes_none_of_our_layouts_leaves_text():
    model = built("llava")
    model.model.multi_modal_projector = torch.nn.Linear(5, 32)
    assert set(Example(model, 2, 32, None).batch) == {"input_ids", "attention_mask", "labels"}


def test_the_model_and_the_random_state_are_left_as_they_were():
    model = built("gemma3")
    before, state = {name: each.clone() for name, each in model.state_dict().items()}, torch.get_rng_state()
    assert Example(model, 2, None, None).media
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert all(torch.equal(each, before[name]) for name, each in model.state_dict().items())


@pytest.mark.parametrize(("name", "rows", "pixel_rows"), [("llava", 2, 2), ("qwen2_5_vl", 3, 3 * 32 * 32)])
def test_only_an_example_with_flat_patches_has_the_rows_of_a_share(tmp_path, name, rows, pixel_rows):
    (file := tmp_path / "config.json").write_text(json.dumps(CONFIGS[name][0]))
    loaded = load(str(file), 2, None, None, weights=False, share=3)
    lengths = [len(each) for each in (loaded.example["input_ids"], loaded.padding["labels"])]
    assert (lengths, len(loaded.example["pixel_values"])) == ([rows, rows], pixel_rows)
    assert "pixel_values" not in load(str(file), 2, None, None, weights=False).example


def test_a_task_is_not_read_from_the_name_of_a_former():
    assert task_of(type("RoFormerForMaskedLM", (), {})()) == "MaskedLM"
