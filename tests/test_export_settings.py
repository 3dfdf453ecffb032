"""`export --to accelerate|torchtitan|megatron`: the nearest recipe, its notes, its prediction and its file."""

import json
import subprocess
import tomllib
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import launch_command_parser

from shardwright import Plan
from shardwright.cli.planning import Flags, plan_from_flags
from shardwright.core.errors import InputError
from shardwright.core.mesh import Mesh
from shardwright.core.state_sharding import REPLICATED, StateSharding
from shardwright.export.accelerate import Accelerate
from shardwright.export.megatron import Megatron
from shardwright.export.megatron_model import model_arguments, model_differences
from shardwright.export.nearest_recipe import as_planned, nearest_recipe
from shardwright.export.recipe_notes import as_comments, recipe_notes
from shardwright.export.torchtitan import Torchtitan
from shardwright.search.plain_fsdp import plain_candidate
from shardwright.torch.recipe_prediction import architecture_of

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
LLAMA = SIZES | {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 4,
    "vocab_size": 256,
}
FULL = 10**15  # more bytes than any device has


def described(**config):
    with torch.device("meta"):
        return architecture_of(
            transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**config))
        )


def planned(folder, **flags):
    (folder / "config.json").write_text(json.dumps(LLAMA))
    flags = Flags(**{"devices": "8xh100", "batch": 32, "seq": 32, "precision": "bf16", "microbatch": 2} | flags)
    plan_from_flags(str(folder / "config.json"), flags, print).save(folder / "plan.json")
    return folder / "plan.json"


@pytest.fixture(scope="module")
def pipeline_file(tmp_path_factory):
    pins = {"pp": 2, "tp": 2, "state": "sharded", "split": "even", "schedule": "zero-bubble"}
    return planned(tmp_path_factory.mktemp("pipeline"), **pins)


@pytest.fixture(scope="module")
def fsdp_file(tmp_path_factory):
    return planned(tmp_path_factory.mktemp("fsdp"), pp=1, tp=1, cp=1, state="fully-sharded", microbatch=4)


@pytest.fixture(scope="module")
def llama():
    return described(**LLAMA)


def accelerate_config(path):
    """As accelerate's loader reads it. Each nested key must be one of the launcher's arguments."""
    config, arguments = load_config_from_file(str(path)), vars(launch_command_parser().parse_args(["train.py"]))
    assert set(config.fsdp_config | config.parallelism_config | config.dynamo_config) <= set(arguments)
    return config


def megatron_arguments(text):
    script = text + 'printf "%s\\n" "${MEGATRON_ARGS[@]}"'
    return " ".join(subprocess.run(["bash", "-euc", script], capture_output=True, text=True, check=True).stdout.split())


def nearest(tool, fits=lambda recipe: True):
    """With a made-up prediction, in which recomputation and small microbatches cost time."""

    def predict(recipe):
        step_s = 1 / recipe.microbatch + (9 if recipe.recomputed == "all" else recipe.recomputed)
        return SimpleNamespace(
            step_s=step_s, tokens_per_s=None, fits=fits(recipe), peak_bytes=[FULL * (not fits(recipe))]
        )

    recipe, estimate = nearest_recipe(tool, predict)
    return recipe, " ".join(recipe_notes(tool, recipe, estimate))


def with_workload(plan, **changes):
    return replace(plan, workload=replace(plan.workload, **changes))


def test_accelerate_gets_fsdp_for_a_pipeline_and_says_so(cli, pipeline_file, tmp_path):
    code, _, err = cli("export", pipeline_file, "--to", "accelerate", "-o", tmp_path / "accelerate.yaml")
    assert code == 0, err
    config = accelerate_config(tmp_path / "accelerate.yaml")
    assert (config.distributed_type, config.mixed_precision) == ("FSDP", "bf16")
    assert (config.num_machines, config.num_processes, config.fsdp_config["fsdp_version"]) == (1, 8, 2)
    assert config.fsdp_config["fsdp_transformer_layer_cls_to_wrap"] == "LlamaDecoderLayer"
    mesh = ParallelismConfig(
        **{key.removeprefix("parallelism_config_"): n for key, n in config.parallelism_config.items()}
    )
    assert (mesh.dp_replicate_size, mesh.dp_shard_size, mesh.tp_size, mesh.cp_size) == (1, 4, 2, 1)
    notes = [line.removeprefix("note: ") for line in err.splitlines() if line.startswith("note: ")]
    assert (tmp_path / "accelerate.yaml").read_text().startswith(as_comments(notes))
    for said in "does not train pipelines", "ZeRO-1 only", "zero-bubble", "batch_size=2, gradient_accumulation_steps=4":
        assert said in err


def test_megatron_keeps_the_pipeline_and_is_priced_with_sequence_parallelism_and_logits(cli, pipeline_file):
    with patch("shardwright.torch.recipe_prediction.plain_candidate", wraps=plain_candidate) as priced:
        code, out, err = cli("export", pipeline_file, "--to", "megatron")
    assert code == 0, err
    assert megatron_arguments(out).startswith(
        "--tensor-model-parallel-size 2 --sequence-parallel --context-parallel-size 1 --pipeline-model-parallel-size 2 "
        "--micro-batch-size 2 --global-batch-size 32 --seq-length 32 --bf16 --overlap-grad-reduce "
        "--use-distributed-optimizer --overlap-param-gather --num-layers 4 --hidden-size 64 --ffn-hidden-size 128"
    )
    assert "export CUDA_DEVICE_MAX_CONNECTIONS=1" in out and "uses 1f1b" in err and "The export has" not in err
    ops = priced.call_args.args[0].graph.ops
    assert any(op.kind == "redistribute_tokens" for op in ops)
    assert max(op.saved_bytes for op in ops if op.fused_loss) >= 4 * 2 * 32 * LLAMA["vocab_size"] // 2


def test_the_prediction_for_plain_fsdp_is_the_plans_own_baseline(cli, fsdp_file, tmp_path):
    plan = Plan.load(fsdp_file)
    resharding = tuple(replace(block, keeps_weights=False, keeps_gradients=False) for block in plan.stages[0].blocks)
    replace(plan, stages=(replace(plan.stages[0], blocks=resharding),)).save(tmp_path / "plan.json")
    code, out, err = cli("export", tmp_path / "plan.json", "--to", "accelerate")
    assert code == 0 and "fsdp_reshard_after_forward: true" in out, err
    for what, figures in ("this export on 8xh100", plan.plain_fsdp), ("the plan in Shardwright", plan.estimate):
        assert f"Predicted for {what}: {figures.step_s:.3g} s a step, {figures.tokens_per_s:,.0f} tokens/s" in err


def test_torchtitan_gets_the_stages_and_fsdp(pipeline_file, llama):
    tool = Torchtitan(Plan.load(pipeline_file), llama)
    recipe, notes = nearest(tool)
    job = tomllib.loads(tool.text(recipe))
    assert job["parallelism"]["module_fqns_per_model_part"] == [
        ["tok_embeddings", "layers.0", "layers.1"],
        ["layers.2", "layers.3", "norm", "output"],
    ]
    degrees = [size for key, size in job["parallelism"].items() if key.endswith("_degree")]
    assert degrees == [1, 2, 2, 1, 1, 2] and job["parallelism"]["pipeline_parallel_microbatch_size"] == 2
    assert (job["training"]["local_batch_size"], job["training"]["global_batch_size"]) == (16, 32)
    assert job["model"] == {"name": "llama3", "flavor": "REPLACE_ME"}
    assert "has no ZeRO-1" in notes and "None of torchtitan's flavors" in notes


@pytest.mark.parametrize(
    ("tool_type", "recomputed", "setting"),
    [
        (Accelerate, "all", "fsdp_activation_checkpointing: true"),
        (Torchtitan, 2, 'selective_ac_option = "2"'),
        (Megatron, 2, "--recompute-method block\n    --recompute-num-layers 2"),
    ],
)
def test_what_would_not_fit_is_made_leaner(tool_type, recomputed, setting, fsdp_file, llama):
    tool = tool_type(Plan.load(fsdp_file), llama)
    recipe, notes = nearest(tool, lambda recipe: recipe.microbatch <= 2 and recipe.recomputed not in (0, 1))
    assert (recipe.microbatch, recipe.recomputed) == (2, recomputed) and setting in tool.text(recipe)
    assert "microbatch is 2 and not 4" in notes and "for want of memory" in notes


def test_memory_may_take_another_mesh_or_none(fsdp_file, llama):
    tool = Megatron(Plan.load(fsdp_file), llama)
    recipe, notes = nearest(tool, lambda recipe: recipe.mesh.tp > 1)
    assert recipe.mesh == Mesh(pp=1, dp=4, cp=1, tp=2) and "does not fit in memory" in notes
    assert "No layout near the plan's fits" in nearest(tool, lambda recipe: False)[1]


@pytest.mark.parametrize(
    ("tool_type", "changes", "said"),
    [
        (Accelerate, {"precision": "bf16-true"}, "dtype=torch.bfloat16"),
        (Accelerate, {"batch": 30}, "the batch is 32 and not 30"),
        (Accelerate, {"optimizer": "adafactor"}, "with replicated state"),
        (Torchtitan, {"optimizer": "adafactor"}, "optimizer is adafactor"),
        (Torchtitan, {"lengths": ((3, 9),)}, "full rows of 32 tokens"),
        (Megatron, {"precision": "bf16-true"}, "keeps fp32 main weights"),
        (Megatron, {"compile": True}, "not compiled"),
        (Megatron, {"optimizer": "sgd"}, "Adam only"),
    ],
)
def test_no_part_of_the_workload_is_dropped_silently(tool_type, changes, said, fsdp_file, llama):
    assert said in nearest(tool_type(with_workload(Plan.load(fsdp_file), **changes), llama))[1]


def test_accelerate_gets_ddp_hsdp_and_dynamo(fsdp_file, llama, tmp_path):
    plan = with_workload(Plan.load(fsdp_file), compile=True)
    tool = Accelerate(replace(plan, cluster=replace(plan.cluster, devices_per_node=4)), llama)
    configs = []
    for mesh, sharding in (plan.mesh, REPLICATED), (Mesh(pp=1, dp=4, cp=2, tp=1), StateSharding("fully-sharded", 4)):
        (tmp_path / "a.yaml").write_text(tool.text(replace(as_planned(tool), mesh=mesh, sharding=sharding)))
        configs.append(accelerate_config(tmp_path / "a.yaml"))
    ddp, hsdp = configs
    assert (ddp.distributed_type, ddp.num_machines, ddp.fsdp_config) == ("MULTI_GPU", 2, {})
    assert ddp.dynamo_config["dynamo_backend"] == "INDUCTOR" and list(hsdp.parallelism_config.values()) == [2, 2, 1, 2]


@pytest.mark.parametrize(
    ("layers", "argument"),
    [
        ((1, 1, 1, 1), "--num-layers-per-virtual-pipeline-stage 1"),
        ((3, 1), "--pipeline-model-parallel-layout Et*3|t*1L"),
    ],
)
def test_megatron_gets_interleaved_and_uneven_stages(layers, argument, pipeline_file, llama):
    tool = Megatron(Plan.load(pipeline_file), llama)
    assert argument in megatron_arguments(tool.text(replace(as_planned(tool), layers=layers)))


@pytest.mark.parametrize(
    ("config", "arguments", "difference"),
    [
        ({"model_type": "gpt2", "n_layer": 2}, {"hidden-size": 768, "disable-bias-linear": False, "swiglu": False}, ""),
        (LLAMA | {"model_type": "qwen2"}, {"add-qkv-bias": True, "num-query-groups": 2, "qk-layernorm": False}, ""),
        (LLAMA | {"model_type": "qwen3_moe"}, {"num-experts": 128, "moe-router-topk": 8, "qk-layernorm": True}, ""),
        (LLAMA | {"model_type": "qwen2_moe"}, {"num-experts": 60}, "parts that they leave out"),
        (LLAMA | {"model_type": "mistral"}, {"swiglu": True}, "sliding window"),
    ],
)
def test_megatron_gets_the_architecture_or_hears_what_is_missing(config, arguments, difference):
    model = described(**config)
    *differences, _ = model_differences(model)
    assert model_arguments(model, 32).items() >= arguments.items()
    assert [difference in each for each in differences] == ([True] if difference else [])


@pytest.mark.parametrize("target", ["torchtitan", "megatron"])
def test_lora_is_refused_with_the_flag(target, cli, fsdp_file, tmp_path):
    plan = Plan.load(fsdp_file)
    replace(plan, model=replace(plan.model, lora=8)).save(tmp_path / "plan.json")
    code, out, err = cli("export", tmp_path / "plan.json", "--to", target)
    assert (code, out) == (2, "") and "without --lora" in err


def test_a_plan_with_no_layout_near_it_is_refused(fsdp_file, llama):
    with pytest.raises(InputError, match=r"multiple of 2 x cp x tp = 2.*--seq"):
        nearest(Torchtitan(with_workload(Plan.load(fsdp_file), seq=33), llama))


def test_a_line_break_cannot_leave_a_comment():
    assert as_comments(["one\ntwo\u2028three\rfour"]) == "# one two three four\n"
