"""Derives splits for transformers' architectures, built small from their default configs, and verifies them at tp=2.

torchrun --standalone --nproc-per-node 2 benchmarks/architectures.py [MODEL_TYPE ...]
"""

import copy
import sys
import warnings

import torch
import torch.distributed as dist
import transformers

import shardwright.torch as swt
from shardwright import ShardwrightError
from shardwright.torch.batch import Batch
from shardwright.torch.models import from_config
from shardwright.torch.models.example_batches import Example
from shardwright.torch.models.losses import loss_of_kind
from shardwright.torch.verify.compare import gradient_errors, run_unsplit
from shardwright.torch.verify.determinism import without_randomness

TYPES = """albert bart beit bert bloom clip_text_model codegen cohere convnext deberta-v2 deepseek_v3 deit dinov2
distilbert electra falcon gemma gemma2 gemma3_text glm gpt2 gpt_bigcode gpt_neo gpt_neox gptj granite llama longformer
m2m_100 mamba marian mistral mixtral modernbert mpnet mpt mt5 olmo olmo2 opt pegasus phi phi3 qwen2 qwen2_moe qwen3
qwen3_moe roberta stablelm starcoder2 swin t5 vit whisper xlm-roberta""".split()  # noqa: SIM905
SMALL = {
    64: "hidden_size d_model n_embd dim embedding_size word_embed_proj_dim pooler_hidden_size",
    128: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim n_inner ffn_hidden_size",
    32: "moe_intermediate_size shared_expert_intermediate_size image_size q_lora_rank kv_lora_rank",
    16: "head_dim d_kv v_head_dim qk_head_dim embed_dim num_mel_bins max_source_positions",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads patch_size "
    "num_experts num_local_experts n_routed_experts",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers decoder_layers "
    "num_key_value_heads num_experts_per_tok",
    1: "n_group topk_group first_k_dense_replace",
    0.0: "layerdrop encoder_layerdrop decoder_layerdrop",
    301: "vocab_size decoder_vocab_size",
}
OWN = {  # what the table above cannot say
    "convnext": {"hidden_sizes": [16, 32], "depths": [1, 1], "num_stages": 2},
    "deepseek_v3": {"num_key_value_heads": 4, "head_dim": 8},
    "gpt_bigcode": {"num_key_value_heads": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "longformer": {"attention_window": 4},
    "swin": {"depths": [1, 1], "num_heads": [2, 4], "window_size": 4},
    "t5": {"decoder_start_token_id": 0},
}
DERIVED = ("layer_types", "mlp_layer_types", "attention_layers", "out_features", "out_indices", "stage_names")


def small(model_type):
    fields = transformers.CONFIG_MAPPING[model_type]().to_dict()
    fields |= {name: size for size, names in SMALL.items() for name in names.split() if fields.get(name) is not None}
    fields |= {
        name: min(value, 3) for name, value in fields.items() if name.endswith("token_id") and type(value) is int
    }
    fields = {name: value for name, value in fields.items() if name not in DERIVED} | OWN.get(model_type, {})
    torch.manual_seed(0)
    model = from_config.build(model_type, fields, pretrained=False)
    for parameter in model.parameters():
        parameter.data.add_(0.05 * torch.randn_like(parameter) * (parameter.ndim == 1))
    return model, Example(model, 2, 12, 8).batch


def verify(model_type):
    model, batch = small(model_type)
    twin = copy.deepcopy(model)
    loss = without_randomness(loss_of_kind("model" if "labels" in batch else "stand-in", None))
    plan = swt.plan(model, batch, devices="2xcpu", tp=2, microbatch=2, loss=loss)
    split = swt.parallelize(model, plan, loss=loss)
    split.forward_backward(**batch)
    _, expected = run_unsplit(twin, loss, [(Batch.of(batch), 1.0)], torch.device("cpu"), "fp32")
    error = max(gradient_errors(split.named_parameters(), expected).values())
    whole = sum(p.numel() for p in split.parameters() if p.to_local().shape == p.shape)
    share = whole / sum(p.numel() for p in split.parameters())
    return f"{'verified' if error < 1e-4 else 'WRONG'}: worst gradient error {error:.0e}, {share:.1%} replicated"


def main():
    dist.init_process_group("gloo")
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    for model_type in sys.argv[1:] or TYPES:
        try:
            outcome = verify(model_type)
        except ShardwrightError as error:
            outcome = f"refused: {error}"
        except Exception as error:
            outcome = f"FAILED: {error!r}"
        if dist.get_rank() == 0:
            print(f"{model_type:16}{outcome}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
