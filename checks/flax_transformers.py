"""Compiles training steps of transformers 4.57's Flax models on 4 CPU devices, and prints their figures as JSON.

    make flax-models
    PYTHONPATH=build/flax-models:tests python checks/flax_transformers.py DATA clip model=4 [data=2,model=2 ...]

transformers 5 has no Flax models, so this needs a process of its own.
"""

import json
import sys
import warnings
from pathlib import Path

import hlo
import jax
import jax.numpy as jnp
import optax
import transformers
from jax.sharding import PartitionSpec as P

import shardwright.jax as swj
from shardwright import Rules
from shardwright.core.partition_specs import parse_mesh

COLUMNS, ROWS = P(None, "model"), P("model", None)


def tokens(*shape):
    return jax.ShapeDtypeStruct(shape, "int32")


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def clip(data):
    config = transformers.CLIPTextConfig.from_json_file(data / "models/clip-l-text.json")
    model = transformers.FlaxCLIPTextModel(config, _do_init=False)

    def loss(params, ids):
        return jnp.mean(model(ids, params=params).last_hidden_state ** 2)

    megatron = [
        ("token_embedding/embedding", ROWS),
        ("([qkv]_proj|fc1)/kernel", COLUMNS),
        ("([qkv]_proj|fc1)/bias", P("model")),
        ("(out_proj|fc2)/kernel", ROWS),
    ]
    published = json.loads((data / "rules/clip-text.specs.json").read_text().replace("'mp'", "'model'"))
    return model, loss, tokens(8, 77), {"megatron": searched(megatron), "published": Rules.from_specs(published)}


def t5(data):
    clip_to = jnp.clip  # this T5 passes a keyword that JAX has since renamed
    jnp.clip = lambda x, min=None, max=None, a_max=None: clip_to(x, min, max if a_max is None else a_max)
    config = transformers.T5Config.from_json_file(data / "models/t5-base.json")
    model = transformers.FlaxT5ForConditionalGeneration(config, _do_init=False)

    def loss(params, batch):
        return cross_entropy(model(batch[0], decoder_input_ids=batch[1], params=params).logits, batch[2])

    megatron = [
        ("shared/embedding", ROWS),
        ("relative_attention_bias/embedding", COLUMNS),
        ("/(q|k|v|wi)/kernel", COLUMNS),
        ("/(o|wo)/kernel", ROWS),
    ]
    return model, loss, (tokens(8, 128), tokens(8, 32), tokens(8, 32)), {"megatron": searched(megatron)}


def gpt2(data):
    """Its q, k and v are fused, its kernels are stored transposed, and 50,257 tokens do not divide."""
    model = transformers.FlaxGPT2LMHeadModel(transformers.GPT2Config(), _do_init=False)

    def loss(params, batch):
        return cross_entropy(model(batch[0], params=params).logits, batch[1])

    megatron = [("(c_attn|c_fc)/kernel", ROWS), ("(c_attn|c_fc)/bias", P("model")), ("c_proj/kernel", COLUMNS)]
    return model, loss, (tokens(8, 128), tokens(8, 128)), {"megatron": searched(megatron)}


def searched(rules):
    return Rules.from_search([*rules, (".*", P())])


def measure(model, loss, batch, written, mesh):
    params, figures = model.params_shape_tree, {}
    derived = swj.derive(loss, params, batch, mesh=mesh)
    for name, rules in {"derived": derived, **({} if "fsdp" in mesh.shape else written)}.items():
        step, check = (
            hlo.compile_step(loss, params, batch, rules, mesh),
            swj.check(loss, params, batch, rules, mesh=mesh),
        )
        figures[name] = {
            "rules": len(rules.rules),
            "findings": sorted({finding.code for finding in check.findings}),
            "predicted_bytes": check.traffic.bytes_per_device,
            "sent_bytes": step.sent_bytes,
            "parameter_bytes": step.parameter_bytes,
            "flops": step.flops,
        }
    return figures


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    warnings.simplefilter("ignore")
    folder, family, *meshes = sys.argv[1:]
    case = {"clip": clip, "t5": t5, "gpt2": gpt2}[family](Path(folder))
    print(json.dumps({mesh: measure(*case, hlo.make_mesh(**parse_mesh(mesh))) for mesh in meshes}, indent=1))
