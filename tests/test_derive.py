"""Rules derived from torch graphs and from shapes, and what `check` learns from a model."""

import json
import subprocess
import sys
from dataclasses import asdict
from functools import cache
from unittest.mock import Mock

import pytest
import torch
import transformers
import zoo
from safetensors.torch import save_file
from torch import nn

import shardwright
from shardwright import Rules
from shardwright.core.cluster import Link
from shardwright.core.param_tree import ParamTree, Tensor
from shardwright.cost.device_catalogue import parse_cluster
from shardwright.formats.in_memory import read_object
from shardwright.report.check import render_check
from shardwright.sharding import region_selection_ilp
from shardwright.sharding.check import Target
from shardwright.sharding.derive import Deriver
from shardwright.sharding.op_propagation import OpPropagator
from shardwright.sharding.region_selection_ilp import Setting
from shardwright.sharding.specs_to_rules import fold_specs
from shardwright.sharding.tensor_parallel_regions import Regions
from shardwright.torch.analysis.sharding_strategies import relate
from shardwright.torch.batch import Batch
from shardwright.torch.capture import capture
from shardwright.torch.models import from_config
from shardwright.torch.models.losses import own_loss

COLUMNS, ROWS = ("model", None), (None, "model")  # of a linear layer's weight, as Megatron names them
GPT2 = {"model_type": "gpt2", "n_layer": 2, "n_embd": 400, "n_head": 25, "vocab_size": 5001, "n_positions": 16}
LLAMA = {"model_type": "llama", "num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 512}
LLAMA |= {"num_attention_heads": 8, "num_key_value_heads": 4, "vocab_size": 1000}


def related(model, batch, loss=None):
    return relate(capture(model, loss or own_loss, Batch.of(batch)), 8).relations, read_object(model)


@cache
def configured(name):
    with torch.device("meta"):
        return related(from_config.build(name, {"gpt2": GPT2, "llama": LLAMA}[name], False), zoo.language(2, 16))


def deriver(described, mesh, devices="8xa100", optimizer="adamw"):
    return Deriver(*described, Target(mesh, devices, optimizer))


def cluster_file(folder, devices, memory_bytes):
    cluster = asdict(parse_cluster(devices))
    cluster["devices"][0]["memory_bytes"] = memory_bytes
    (folder / "small.json").write_text(json.dumps(cluster))
    return folder / "small.json"


def checked(described, rules, mesh):
    return deriver(described, mesh).check(Rules.of(rules))


def test_llama_gets_megatrons_pairs_in_a_few_rules():
    rules, check = deriver(configured("llama"), "model=4").derive()
    layer = {name.split(".")[-2]: spec for name, spec in check.specs.items() if ".1." in name and "proj" in name}
    pairs = dict.fromkeys(("q", "k", "v", "gate", "up"), COLUMNS) | dict.fromkeys(("o", "down"), ROWS)
    assert layer == {f"{name}_proj": spec for name, spec in pairs.items()}
    assert len(rules) <= 4 and not check.findings and check.bytes_per_device < 0.255 * check.total_bytes
    hidden_bytes = 8 * 16 * 256 * 4  # two sums each way in each block, the embedding's, and the head's
    assert check.traffic.bytes_per_device == pytest.approx(10 * 2 * 3 / 4 * hidden_bytes, rel=0.01)


def test_all_three_kinds_of_axis():
    _, check = deriver(configured("llama"), "data=2,fsdp=2,model=2").derive()
    assert check.specs["model.layers.0.mlp.up_proj.weight"] == ("model", "fsdp")
    assert check.ok and check.bytes_per_device < 0.255 * check.total_bytes
    assert set(check.traffic.collectives) == {"all-reduce", "all-gather", "reduce-scatter"}


def test_key_heads_stay_whole_when_they_are_too_few():
    _, check = deriver(configured("llama"), "model=8").derive()
    assert check.ok and check.specs["model.layers.0.self_attn.q_proj.weight"] == COLUMNS
    assert check.specs["model.layers.0.self_attn.k_proj.weight"] != COLUMNS
    assert any("4 heads cannot be split over model=8. Use model=1, 2 or 4" in note for note in check.notes)


def test_heads_and_a_vocabulary_that_do_not_divide():
    _, check = deriver(configured("gpt2"), "model=4").derive()
    assert not check.findings and not any(check.specs["transformer.wte.weight"])
    assert "Use model=1, 5 or 25" in check.notes[0] and "Pad that to 5004" in check.notes[1]


def test_a_vocabulary_is_split_at_any_price_if_memory_needs_it(tmp_path):
    _, check = deriver(configured("gpt2"), "model=4", cluster_file(tmp_path, "4xa100", 30 * 10**6)).derive()
    assert check.specs["transformer.wte.weight"] == (None, "model") and check.training_bytes_per_device < 30 * 10**6


def test_fused_weights_are_derived_by_segment_and_found_in_others_rules(tmp_path):
    rules, check = deriver(configured("gpt2"), "model=5").derive()
    assert check.specs["transformer.h.0.attn.c_attn.weight"] == (None, "model") and not check.findings
    rules.save(tmp_path / "rules.json")
    assert Rules.load(tmp_path / "rules.json") == rules and rules.by_segment
    [finding] = [f for f in checked(configured("gpt2"), rules.rules, "model=5").findings if f.code == "split-fused"]
    assert "3 pieces" in finding.message and "transformer.h.1.attn.c_attn.weight" in finding.tensors


def test_a_split_head_is_an_error():
    check = checked(configured("llama"), {f"layers.*.self_attn.{name}_proj": "colwise" for name in "qk"}, "model=8")
    [finding] = [finding for finding in check.findings if finding.severity == "error"]
    assert finding.code == "split-head" and all("k_proj" in name for name in finding.tensors)
    assert finding.message.endswith("4 heads cannot be split over model=8. Use model=1, 2 or 4, or replicate it.")


def test_poor_rules_are_priced_beside_the_derived_ones():
    check = checked(configured("llama"), [("proj", [None, "model"]), (".*", None)], "model=4")
    assert check.traffic.bytes_per_device > 2 * check.derived_traffic.bytes_per_device


def test_given_the_model_an_offered_spec_is_the_derived_one_and_errors_are_not_priced():
    check = checked(configured("llama"), [("mlp|embed|norm|head", None)], "model=4")
    offers = {f.tensors[0].split(".")[-2]: f.message for f in check.findings if f.code == "unmatched"}
    assert '["model", null]' in offers["q_proj"] and '[null, "model"]' in offers["o_proj"]
    assert "traffic" not in render_check(check).plain


def test_stored_tensors_that_are_left_out_are_named():
    described, rules = configured("gpt2"), Rules.from_search([("weight|bias", None)])
    stored = ParamTree(described[1].tensors, ("These may include buffers.",))
    assert deriver(described, "data=2").for_checkpoint(stored, rules).check(rules).notes == ()
    stored = ParamTree((*stored, Tensor("mask", (16, 16))))
    check = deriver(described, "data=2").for_checkpoint(stored, rules).check(rules)
    assert check.ok and check.notes == ("Not checked, as they are no parameters of the model: mask.",)


@torch.library.custom_op("shardwright_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)
doubled.register_autograd(lambda _, gradient: 2 * gradient)


class Nameless(nn.Module):
    """Attention with q, k and v as the major factor of one weight, and an op that has no rule."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c1, self.c2 = (nn.Linear(*n) for n in ((64, 192), (64, 64), (64, 256), (256, 64)))

    def forward(self, x):
        q, k, v = self.a(x).unflatten(-1, (3, 4, 16)).permute(2, 0, 3, 1, 4)
        mixed = torch.einsum("bhts,bhsd->bthd", (q @ k.mT).softmax(-1), v)
        return doubled(self.c2(self.c1(self.b(mixed.flatten(2))).relu())).abs().mean()


def test_names_count_for_nothing_and_unknown_ops_are_reported():
    derived = deriver(related(Nameless(), {"x": torch.ones(2, 5, 64)}), "model=2")
    _, check = derived.derive()
    assert [check.specs[f"{name}.weight"] for name in ("a", "b", "c1", "c2")] == [COLUMNS, ROWS] * 2
    assert derived.selection.shards["a.weight"].segments == (64,) and check.traffic.collectives == {"all-reduce": 3}
    assert "shardwright_tests::doubled (1)" in check.notes[0]


def test_only_attention_has_heads():
    def points(model, x):
        return model(x).view(-1, 17, 2).softmax(1).square().mean()

    described = related(nn.Sequential(nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 34)), {"x": torch.ones(2, 8)}, points)
    assert checked(described, [("2/", ["model"]), (".*", None)], "model=2").ok
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    described = related(layer, {"x": torch.ones(2, 5, 64)}, lambda model, x: model(x).square().mean())
    assert (
        "4 heads cannot be split over model=8. Use model=1, 2 or 4"
        in deriver(described, "model=8").derive()[1].notes[0]
    )
    assert deriver(described, "model=2").selection.shards["self_attn.in_proj_weight"].segments == (64,)


def test_an_axis_that_divides_nothing_is_explained():
    notes = deriver(configured("gpt2"), "model=7").derive()[1].notes
    assert "Use model=1, 5 or 25" in notes[0] and "stays whole over model=7" in notes[-1]


def test_numbers_that_tell_specs_apart_do_not_take_a_rule_for_each_layer():
    specs = {f"h/{layer}/Dense_{n}/kernel": (ROWS, COLUMNS)[n] for layer in range(12) for n in (0, 1)}
    rules = fold_specs(specs)
    assert len(rules) == 2 and shardwright.check(dict.fromkeys(specs, (4, 4)), rules, "model=2").specs == specs


@pytest.mark.parametrize("mesh", ["fsdp=8", "data=2,fsdp=2,model=4", "data=8"])
def test_shapes_alone_give_fsdp(mesh):
    shapes = {"table": (1001, 64)} | {f"h{n}/{k}": s for n in range(9) for k, s in (("w", (64, 256)), ("b", (256,)))}
    with pytest.warns(UserWarning, match="Tensor parallelism needs the model"):
        check = shardwright.check(shapes, shardwright.shard(shapes, mesh), mesh)
    assert check.ok and check.bytes_per_device <= 1.03 * check.total_bytes / 8


def test_without_torch_a_model_asks_for_the_extra_and_shapes_need_none(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    save_file({"lm_head.weight": torch.ones(4, 4)}, tmp_path / "model.safetensors")
    script = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import shardwright
print(*shardwright.check(sys.argv[1], [(".*", None)], "model=2").notes)
shardwright.shard(sys.argv[1], "model=2")
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert "Only the shapes" in done.stdout and "shardwright[torch]" in done.stdout
    assert done.stderr.rstrip().endswith("pip install 'shardwright[torch]'")


def test_shard_writes_what_check_reads(cli, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA | {"num_hidden_layers": 1}))
    code, out, _ = cli("shard", tmp_path, "--mesh", "model=2", "-o", tmp_path / "rules.py")
    assert code == 0 and "Predicted traffic" in out
    monkeypatch.setattr(from_config, "build", build := Mock(wraps=from_config.build))
    code, out, _ = cli("check", tmp_path, "--mesh", "model=2", "--rules", f"{tmp_path}/rules.py:RULES", "--json")
    result = json.loads(out)
    assert code == 0 and result["traffic"] == result["derived_traffic"] and result["traffic"]["bytes_per_device"]
    assert build.call_count == 1


def test_a_layer_with_flaxs_layout_is_not_offered_a_transposed_spec(tmp_path):
    transformers.GPT2Config(vocab_size=64, n_embd=256, n_layer=1, n_head=4).save_pretrained(tmp_path)
    rules = [[["mlp", "c_fc", "kernel"], [None, "model"]], [[".*"], None]]
    [dead] = [found for found in shardwright.check(tmp_path, rules, "model=2").findings if found.code == "dead-rule"]
    assert dead.message.endswith('write [["mlp", "c_fc", "weight"], [null, "model"]].')


@pytest.mark.parametrize(("dtype", "autocast"), [(torch.bfloat16, False), (torch.float32, True)])
def test_products_are_priced_at_their_own_precision(dtype, autocast):
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(4096, 16384, dtype=dtype), nn.ReLU(), nn.Linear(16384, 4096, dtype=dtype))
    with torch.autocast("cpu", torch.bfloat16, autocast, cache_enabled=False):
        graph, _ = related(model, {"x": torch.zeros(2, 512, 4096, dtype=dtype)}, lambda model, x: model(x).sum())
    device, link = parse_cluster("2xh100").device(0), Link(1e30, 1e-30)

    def saved_s(optimizer):
        options, _, _ = region_selection_ilp._options(Regions(OpPropagator(graph, 2)), Setting(device, link, optimizer))
        return -min(option.time_s for option in options)

    flops = 3 * 2 * 2 * 8 * 512 * 4096 * 16384
    assert saved_s("sgd") == pytest.approx(flops / 2 / device.flops_per_s("bf16"), rel=0.25)
    pass_s = sum(each.nbytes for each in model.parameters()) / 2 / device.memory_bytes_per_s
    assert saved_s("adamw") - saved_s("sgd") == pytest.approx((20 - 3) * pass_s, rel=0.02)


def test_only_an_optimizer_with_state_makes_a_vocabulary_give_way(tmp_path):
    roomy = deriver(configured("gpt2"), "model=5", "5xa100").derive()[1]
    small = cluster_file(tmp_path, "5xa100", int(2.2 * roomy.bytes_per_device))
    with_sgd, with_adamw = (deriver(configured("gpt2"), "model=5", small, o).derive()[1] for o in ("sgd", "adamw"))
    assert with_sgd.specs == roomy.specs and with_sgd.training_bytes_per_device == 2 * roomy.bytes_per_device
    assert with_adamw.bytes_per_device < roomy.bytes_per_device
