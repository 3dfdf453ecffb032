"""transformers' models and features that need opaque calls, against one process."""

from functools import partial

import pytest
import torch
import transformers
from oracle import assert_same_gradients, assert_same_step, backward, split_and_twin
from test_opaque import assert_same_seeded_step
from torch.nn.attention.flex_attention import flex_attention

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 50, "num_key_value_heads": 2}
VISION = SIZES | {"image_size": 8, "patch_size": 4}
IMAGE, IMAGE_START, IMAGE_TOKENS = 49, 47, 4


def text(rows=4, length=12):
    draws = torch.Generator().manual_seed(rows)
    tokens = torch.randint(3, 46, (rows, length), generator=draws)
    mask = torch.arange(length) < length - torch.arange(rows)[:, None] % 3
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def causal(config, **options):
    return transformers.AutoModelForCausalLM.from_config(config, **options)


def bloom():
    return causal(transformers.BloomConfig(vocab_size=50, hidden_size=16, n_head=2))


def experts_in_a_loop():
    return causal(transformers.MixtralConfig(**TEXT, num_local_experts=4), experts_implementation="eager")


def longformer():
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = transformers.LongformerConfig(**SIZES, **dropouts, vocab_size=50, attention_window=4)
    return transformers.LongformerForMaskedLM(config)


def dynamic_rope():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10.0}
    return causal(
        transformers.LlamaConfig(**TEXT, rope_parameters=rope, max_position_embeddings=13, initializer_range=0.5)
    )


def every_layer_dropped():
    return causal(transformers.OPTConfig(**SIZES, vocab_size=50, ffn_dim=32, dropout=0.0, layerdrop=1.0))


def reentrant_checkpointing():
    model = causal(transformers.LlamaConfig(**TEXT))
    model.gradient_checkpointing_enable({"use_reentrant": True})
    return model


MODELS = [bloom, experts_in_a_loop, longformer, dynamic_rope, every_layer_dropped, reentrant_checkpointing]


def train(build, pins):
    torch.manual_seed(0)
    split, twin = split_and_twin(build().train(), text(), **pins)
    for batch in text(), text(6, 17):
        assert_same_seeded_step(split, twin, batch)
    return split.plan.model


@pytest.mark.exhaustive
@pytest.mark.parametrize("build", MODELS)
def test_in_a_pipeline(workers, build):
    [record, _] = workers.run(2, train, build, {"pp": 2})
    assert record.opaque


def attend_row_by_row(module, query, key, value, attention_mask, **_):
    """As flash attention does, it unpads by the mask, which is `None` if nothing is padded."""
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True)
    if attention_mask is None:
        return attend(query, key, value).transpose(1, 2), None
    result = torch.zeros_like(query)
    for row, length in enumerate(attention_mask.sum(1).tolist()):
        result[row, :, :length] = attend(*(each[row, :, :length] for each in (query, key, value)))
    return result.transpose(1, 2), None


def train_with_unpadding():
    transformers.AttentionInterface.register("row_by_row", attend_row_by_row)
    transformers.AttentionMaskInterface.register("row_by_row", transformers.masking_utils.flash_attention_mask)
    torch.manual_seed(0)
    model = causal(transformers.LlamaConfig(**TEXT), attn_implementation="row_by_row")
    split, twin = split_and_twin(model, text(), pp=2, microbatch=1)
    for batch in text(), text(6, 17), text(1):
        assert_same_seeded_step(split, twin, batch)
    return split.plan.model


@pytest.mark.wide
def test_attention_that_unpads_is_all_that_is_opaque(workers):
    [record, _] = workers.run(2, train_with_unpadding)
    assert [call.partition(":")[0] for call in record.opaque] == ["model.layers.*.self_attn.attend_row_by_row"]
    assert record.mixing is None


def llava():
    config = transformers.LlavaConfig(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=IMAGE,
        vision_feature_layer=-1,
    )
    return transformers.LlavaForConditionalGeneration(config)


def gemma3():
    config = transformers.Gemma3Config(
        text_config=TEXT | {"head_dim": 8}, vision_config=VISION, mm_tokens_per_image=4, image_token_index=IMAGE
    )
    model = transformers.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight)
    return model


def qwen():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 100.0}
    tower = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen2_5_VLConfig(
        text_config=TEXT | {"rope_parameters": rope, "bos_token_id": 1, "eos_token_id": 2},
        vision_config=tower | {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [1]},
        image_token_id=IMAGE,
        vision_start_token_id=IMAGE_START,
    )
    return transformers.Qwen2_5_VLForConditionalGeneration(config)


def with_images(build, counts, length=16):
    """So many in each row."""
    batch, draws = text(len(counts), length), torch.Generator().manual_seed(sum(counts))
    for row, count in enumerate(counts):
        for start in range(1, count * (IMAGE_TOKENS + 1), IMAGE_TOKENS + 1):
            batch["input_ids"][row, start : start + IMAGE_TOKENS + 1] = torch.tensor(
                [IMAGE_START, *[IMAGE] * IMAGE_TOKENS]
            )
    is_image = batch["input_ids"] == IMAGE
    batch["labels"][is_image] = -100
    if build is not llava:
        batch["mm_token_type_ids" if build is qwen else "token_type_ids"] = is_image.long()
    if build is qwen and sum(counts):
        batch["image_grid_thw"] = torch.tensor([[1, 4, 4], [1, 2, 8]]).repeat(sum(counts), 1)[: sum(counts)]
        batch["pixel_values"] = torch.randn(16 * sum(counts), 24, generator=draws)
    elif sum(counts):
        batch["pixel_values"] = torch.randn(sum(counts), 3, 8, 8, generator=draws)
    return batch


def joined(shares):
    names = dict.fromkeys(name for share in shares for name in share)
    return {name: torch.cat([share[name] for share in shares if name in share]) for name in names}


def train_on_media(build, make_batch, pins):
    torch.manual_seed(0)
    split, twin = split_and_twin(build().train(), make_batch([1, 1, 1, 1]), **pins)
    for counts in ([2, 0], [1, 2]), ([0, 0], [1, 0]), ([0, 0], [0, 0, 0]):
        shares = list(map(make_batch, counts))
        loss = split.forward_backward(**shares[split.dp_rank] if split.dp_size > 1 else joined(shares))
        assert loss.item() == pytest.approx(backward(twin, joined(shares)), rel=1e-4)
        assert_same_gradients(split, twin)
        for model in split, twin:
            model.zero_grad()
    return split.plan


REPLICAS = {"dp": 2, "state": "fully-sharded"}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("build", "pins"), [(llava, REPLICAS), (gemma3, {"pp": 2}), (qwen, {"pp": 2}), (qwen, REPLICAS)]
)
def test_any_number_of_images(workers, build, pins):
    [plan, _] = workers.run(2, train_on_media, build, partial(with_images, build), pins)
    assert not any(call.startswith(("model:", "model.language_model")) for call in plan.model.opaque)


def qwen2_audio():
    tower = {"d_model": 16, "encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 32, "num_mel_bins": 8}
    config = transformers.Qwen2AudioConfig(
        text_config=TEXT, audio_config=tower | {"max_source_positions": 8}, audio_token_index=IMAGE
    )
    return transformers.Qwen2AudioForConditionalGeneration(config)


def with_clips(counts):
    """So many in each row, of as many tokens as an image has."""
    batch = with_images(llava, counts)
    if batch.pop("pixel_values", None) is not None:
        batch["input_features"] = torch.randn(sum(counts), 8, 16, generator=torch.Generator().manual_seed(0))
        batch["feature_attention_mask"] = torch.ones(sum(counts), 16, dtype=torch.long)
    return batch


@pytest.mark.exhaustive
@pytest.mark.parametrize("pins", [REPLICAS, {"pp": 2}], ids=str)
def test_any_number_of_clips(workers, pins):
    workers.run(2, train_on_media, qwen2_audio, with_clips, pins)


class FlexBlock(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.outer = torch.nn.Linear(8, 16).requires_grad_(False), torch.nn.Linear(16, 8)

    def forward(self, hidden):
        heads = self.inner(hidden.detach()).unsqueeze(1)
        attended = flex_attention(heads, heads, heads, lambda score, row, head, query, key: score - (query - key).abs())
        return hidden + self.outer(attended.squeeze(1))


def train_with_flex_attention():
    """On the CPU it has no backward pass, so only the layers after it train."""
    torch.manual_seed(0)
    batch, loss = {"x": torch.randn(4, 5, 8)}, lambda model, x: model(x).square().mean()
    split, twin = split_and_twin(torch.nn.Sequential(FlexBlock(), FlexBlock()), batch, loss, pp=2)
    assert_same_step(split, twin, batch, loss)
    return split.plan.model


@pytest.mark.wide
def test_flex_attention(workers):
    [record, _] = workers.run(2, train_with_flex_attention)
    assert len(record.opaque) == 1 and "whole" not in record.opaque[0]
