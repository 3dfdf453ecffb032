"""Small models of the real families, without dropout, and batches with padding and uneven labels."""

import torch

VOCABULARY = 67
LAYERS = {"num_hidden_layers": 3, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}


def text(rows, length):
    mask = torch.arange(length) < torch.randint(2, length + 1, (rows, 1))
    return {"input_ids": torch.randint(3, VOCABULARY, (rows, length)), "attention_mask": mask.long()}


def labels(rows, length):
    """Row 1 has none."""
    values = torch.randint(3, VOCABULARY, (rows, length))
    values[torch.arange(length) >= torch.randint(2, length + 1, (rows, 1))] = -100
    values[1:2] = -100
    return values


def language(rows, length):
    return text(rows, length) | {"labels": labels(rows, length)}


def images(rows, length):
    return {"pixel_values": torch.randn(rows, 3, 32, 32), "labels": torch.randint(5, (rows,))}


def t5():
    from transformers import T5Config, T5ForConditionalGeneration

    config = T5Config(
        vocab_size=VOCABULARY,
        d_model=32,
        d_kv=8,
        d_ff=48,
        num_layers=2,
        num_heads=4,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
    return (
        T5ForConditionalGeneration(config),
        lambda rows, length: text(rows, length) | {"labels": labels(rows, length - 3)},
        None,
    )


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=32,
        n_layer=3,
        n_head=4,
        n_positions=32,
        attn_pdrop=0.0,
        embd_pdrop=0.0,
        resid_pdrop=0.0,
    )
    return GPT2LMHeadModel(config), language, None


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=2, **LAYERS)), language, None


def phi3():
    """Its q, k and v are one weight, in segments of different lengths, and its gated projection is another."""
    from transformers import Phi3Config, Phi3ForCausalLM

    tokens = {"pad_token_id": 40, "bos_token_id": 1, "eos_token_id": 2}
    return Phi3ForCausalLM(Phi3Config(vocab_size=VOCABULARY, num_key_value_heads=2, **tokens, **LAYERS)), language, None


def qwen3():
    """It has a norm for each head, whose weight all heads share."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    config = Qwen3Config(vocab_size=VOCABULARY, num_key_value_heads=2, head_dim=8, **LAYERS)
    return Qwen3ForCausalLM(config), language, None


def lora():
    from peft import LoraConfig, get_peft_model

    return (
        get_peft_model(llama()[0], LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)),
        language,
        None,
    )


def bert():
    from transformers import BertConfig, BertForMaskedLM

    config = BertConfig(vocab_size=VOCABULARY, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **LAYERS)
    return BertForMaskedLM(config), language, None


def convbert():
    from transformers import ConvBertConfig, ConvBertForMaskedLM

    rates = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    config = ConvBertConfig(vocab_size=VOCABULARY, embedding_size=32, conv_kernel_size=3, **rates, **LAYERS)
    return ConvBertForMaskedLM(config), language, None


def vit():
    from transformers import ViTConfig, ViTForImageClassification

    return ViTForImageClassification(ViTConfig(image_size=32, patch_size=8, num_labels=5, **LAYERS)), images, None


def clip_text():
    from transformers import CLIPTextConfig, CLIPTextModel

    def loss(model, target, **batch):
        return torch.nn.functional.mse_loss(model(**batch).pooler_output, target)

    model = CLIPTextModel(CLIPTextConfig(vocab_size=VOCABULARY, bos_token_id=0, eos_token_id=2, **LAYERS))
    return model, lambda rows, length: text(rows, length) | {"target": torch.randn(rows, 32)}, loss


def whisper():
    from transformers import WhisperConfig, WhisperForConditionalGeneration

    sizes = {
        f"{part}_{name}": n
        for part in ("encoder", "decoder")
        for name, n in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
    }
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}
    config = WhisperConfig(
        vocab_size=VOCABULARY, d_model=32, num_mel_bins=8, max_source_positions=10, **sizes, **tokens
    )
    return (
        WhisperForConditionalGeneration(config),
        lambda rows, length: {"input_features": torch.randn(rows, 8, 20), "labels": labels(rows, length)},
        None,
    )


def resnet():
    from transformers import ResNetConfig, ResNetForImageClassification

    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 16, 16], depths=[1, 1, 1], num_labels=5)
    return ResNetForImageClassification(config), images, None


def mixtral(**options):
    from transformers import MixtralConfig, MixtralForCausalLM

    config = MixtralConfig(vocab_size=VOCABULARY, num_key_value_heads=2, num_local_experts=4, **LAYERS | options)
    return MixtralForCausalLM(config), language, None


def balanced_mixtral():
    return mixtral(output_router_logits=True, router_aux_loss_coef=0.5)


def unet():
    from diffusers import UNet2DConditionModel

    def loss(model, noise, **batch):
        return torch.nn.functional.mse_loss(model(**batch).sample, noise)

    def batch(rows, length):
        sample, noise = torch.randn(2, rows, 4, 8, 8)
        return {
            "sample": sample,
            "noise": noise,
            "timestep": torch.randint(1000, (rows,)),
            "encoder_hidden_states": torch.randn(rows, length, 16),
        }

    model = UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=16,
        norm_num_groups=4,
        attention_head_dim=4,
    )
    return model, batch, loss
