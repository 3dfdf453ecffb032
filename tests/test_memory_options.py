"""`bf16-true`, `adamw-fused` and `--lora`: what they plan, what they run, and when they are advised."""

import copy
import json
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import zoo
from oracle import KIND, assert_close, assert_same_step, backward, planned_once, split_and_twin
from torch import nn

import shardwright.torch as swt
from shardwright import InputError, Plan
from shardwright.cli.planning import Flags, load_current, plan_from_flags
from shardwright.core.workload import Workload
from shardwright.cost.device_catalogue import parse_cluster
from shardwright.report import summary
from shardwright.report.html_page import render_fragment
from shardwright.search.pinned_options import Pins
from shardwright.torch.api import plan_model
from shardwright.torch.capture import capture
from shardwright.torch.codegen import generate
from shardwright.torch.model_state import find_slots
from shardwright.torch.models.bf16_weights import Bf16Weights
from shardwright.torch.models.loading import adapted, load, load_planned, load_with_weights
from shardwright.torch.models.lora import with_lora
from shardwright.torch.verify.dry.run import dry_run

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {"model_type": "llama", "vocab_size": 50, **SIZES}
ROUNDING = 0.04  # a few roundings of bf16


class Net(nn.Module):
    """A tie, a buffer that is saved, one that is not, and an input in fp32."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second, self.third = (nn.Linear(8, 8) for _ in range(3))
        self.third.weight = self.first.weight
        self.register_buffer("shift", torch.randn(8))
        self.register_buffer("frequencies", torch.rand(8), persistent=False)

    def forward(self, x):
        hidden = self.first(x) + self.shift
        return self.third(self.second(hidden.tanh()) * self.frequencies.cos().to(hidden.dtype))


def distance(model, x, y):
    return (model(x) - y).square().mean()


def pairs():
    x, y = torch.randn(2, 4, 8, generator=torch.Generator().manual_seed(0))
    return {"x": x, "y": y}


def build():
    return Net(), pairs(), distance


def quiet(step):
    pass


def dtypes(model):
    return {name: slot.get().dtype for name, slot in find_slots(model).items()}


@pytest.fixture
def config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA))
    return str(tmp_path / "config.json")


def mamba():
    from transformers import MambaConfig, MambaForCausalLM

    return [MambaForCausalLM(MambaConfig(vocab_size=50, hidden_size=16, num_hidden_layers=1))]


def m2m():
    """Its table of positions is not saved, and yet is in bf16."""
    from transformers import M2M100Config, M2M100Model

    layers = {f"{part}_{name}": 1 for part in ("encoder", "decoder") for name in ("layers", "ffn_dim")}
    return [M2M100Model(M2M100Config(vocab_size=50, d_model=16, **layers))]


def deepseek():
    """It asks for its routers' biases in fp32."""
    from transformers import DeepseekV3Config, DeepseekV3Model

    experts = {"n_routed_experts": 8, "moe_intermediate_size": 8, "first_k_dense_replace": 0}
    ranks = {"q_lora_rank": 8, "kv_lora_rank": 8, "num_key_value_heads": 2}
    return [DeepseekV3Model(DeepseekV3Config(vocab_size=50, **SIZES, **experts, **ranks))]


@pytest.mark.parametrize("family", [zoo.llama, zoo.resnet, mamba, m2m, deepseek])
def test_a_cast_model_is_the_one_that_transformers_loads_in_bf16(tmp_path, family):
    model = family()[0]
    model.save_pretrained(tmp_path)
    loaded = type(model).from_pretrained(tmp_path, dtype=torch.bfloat16)
    Bf16Weights(model).cast()
    assert dtypes(model) == dtypes(loaded)
    torch.testing.assert_close(model.state_dict(), loaded.state_dict(), rtol=0, atol=0)
    assert torch.get_default_dtype() == torch.float32


def test_planning_leaves_the_model_and_parallelize_casts_it_in_place():
    model, batch = Net(), pairs()
    before, output, twin = list(model.parameters()), model(batch["x"]), Net().bfloat16()
    twin.frequencies = model.frequencies
    plan = swt.plan(model, batch, loss=distance, devices=f"1x{KIND}", precision="bf16-true")
    assert torch.equal(model(batch["x"]), output)
    assert plan.estimate.devices[0].optimizer_bytes == 2 * sum(each.nbytes for each in twin.parameters())
    split = swt.parallelize(model, plan, loss=distance)
    assert dtypes(model) == dtypes(twin) and list(map(id, model.parameters())) == list(map(id, before))
    assert_same_step(split, twin, batch, lambda twin, x, y: distance(twin, x.bfloat16(), y), ROUNDING)
    assert_close(split.predict(x=batch["x"]), twin(batch["x"].bfloat16()))


def test_another_model_than_the_plans_is_not_cast():
    plan, other = swt.plan(Net(), pairs(), loss=distance, devices="1xcpu", precision="bf16-true"), nn.Linear(8, 8)
    with pytest.raises(InputError, match="another model"):
        swt.parallelize(other, plan, loss=distance)
    assert other.weight.dtype == torch.float32


def from_the_meta_device(folder):
    from transformers import LlamaForCausalLM

    twin = LlamaForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).train()
    with torch.device("meta"):
        model = LlamaForCausalLM(copy.deepcopy(twin.config))
    torch.manual_seed(0)
    batch = zoo.language(4, 6)
    split = swt.parallelize(model, planned_once(model, batch, precision="bf16-true"), weights=folder)
    assert dtypes(model) == dtypes(twin)
    assert_same_step(split, twin, batch, tolerance=ROUNDING)


def test_fp32_weights_are_read_into_a_meta_model_as_bf16(workers, tmp_path):
    torch.manual_seed(0)
    zoo.llama()[0].save_pretrained(tmp_path)
    workers.run(2, from_the_meta_device, str(tmp_path))


def split_again_in_bf16():
    split, _ = split_and_twin(Net(), pairs(), distance, dp=2, state="sharded")
    plan = planned_once(Net(), pairs(), loss=distance, precision="bf16-true")
    with pytest.raises(InputError, match="split before in another precision"):
        swt.parallelize(split.model, plan, loss=distance)


def test_the_shards_of_an_earlier_split_are_not_cast(workers):
    workers.run(2, split_again_in_bf16)


def test_exported_stages_cast_the_model_and_its_inputs():
    source = f"{__file__}:build"
    plan, code = plan_from_flags(source, Flags("2xcpu", pp=2, precision="bf16-true"), quiet), {}
    exec(generate(plan, load_planned(plan, source)), code)
    model, reference = Net(), load_with_weights(source, plan).model
    loss = code["run_stages"](code["build_stages"](model), **pairs())
    assert dtypes(model) == dtypes(reference) != dtypes(Net())
    assert torch.equal(loss, distance(reference, **pairs()))


def test_a_profile_times_bf16_weights_and_the_fused_update(timings, monkeypatch):
    seen, step = set(), torch.optim.AdamW.step

    def noted(optimizer):
        seen.update((each.dtype, group["fused"]) for group in optimizer.param_groups for each in group["params"])
        return step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", noted)
    options = {"precision": "bf16-true", "optimizer": "adamw-fused", "microbatch": 4}
    assert swt.plan(Net(), pairs(), loss=distance, devices="1xcpu", profile=True, **options).costs == "profiled"
    assert seen == {(torch.bfloat16, True)}


def fused_updates(pins):
    torch.manual_seed(0)
    model, batch = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8)), pairs()
    split, twin = split_and_twin(model, batch, distance, optimizer="adamw-fused", **pins)
    ours, plain = torch.optim.AdamW(split.parameters(), 0.01, fused=True), torch.optim.AdamW(twin.parameters(), 0.01)
    for _ in range(3):
        assert split.forward_backward(**batch).item() == pytest.approx(backward(twin, batch, distance), rel=1e-4)
        for optimizer in ours, plain:
            optimizer.step()
            optimizer.zero_grad()
    for name, parameter in split.named_parameters():
        assert_close(parameter.full_tensor(), twin.get_parameter(name))


@pytest.mark.parametrize("pins", [{"dp": 2, "state": "sharded"}, {"tp": 2}])
def test_the_fused_update_runs_on_shards(workers, pins):
    workers.run(2, fused_updates, pins)


def streamed(schedule):
    losses = []
    for fused in False, True:
        split, _ = split_and_twin(Net(), pairs(), distance, optimizer="adamw-fused", schedule=schedule)
        losses.append(list(split.stream([pairs()] * 5, torch.optim.AdamW(split.parameters(), 0.01, fused=fused))))
    assert_close(*losses)


@pytest.mark.parametrize("schedule", ["async", "async-predict"])
def test_the_fused_update_keeps_the_versions_of_an_asynchronous_pipeline(workers, schedule):
    workers.run(2, streamed, schedule)


def test_the_fused_update_has_no_temporaries_in_the_plan_or_in_a_dry_run(config):
    plain, fused = (
        plan_from_flags(config, Flags("1xh100", batch=1, seq=4, optimizer=name), quiet)
        for name in ("adamw", "adamw-fused")
    )
    [slow], [quick] = plain.estimate.devices, fused.estimate.devices
    assert slow.peaks_in_update and slow.optimizer_bytes == quick.optimizer_bytes
    assert quick.peak_bytes < slow.peak_bytes - 0.7 * slow.gradient_bytes
    result = dry_run(config, fused, 0, quiet)
    assert result.peak_bytes == pytest.approx(result.predicted_bytes, rel=0.05), result.error


def test_a_saved_lora_plan_runs_with_pefts_model_and_is_rebuilt_after_an_edit(config, tmp_path):
    from peft import LoraConfig, get_peft_model

    file = tmp_path / "plan.json"
    plan_from_flags(config, Flags("1xcpu", batch=2, seq=6, lora=4, precision="bf16-true"), quiet).save(file)
    plan, base = Plan.load(file), load(config, 2, 6, None, weights=True)
    assert "of 6 tokens, as 1 microbatch of 2; bf16 weights, LoRA rank 4, adamw" in summary.work(plan)
    with pytest.raises(InputError, match=r"LoraConfig\(r=4"):
        swt.parallelize(base.model, plan)
    split = swt.parallelize(get_peft_model(base.model, LoraConfig(r=4, target_modules="all-linear")), plan)
    split.forward_backward(**base.example)
    gradients = [each.grad for each in split.parameters() if each.grad is not None]
    assert len(gradients) == 2 * 7 and {each.dtype for each in gradients} == {torch.bfloat16}
    assert plan.estimate.devices[0].optimizer_bytes == 2 * sum(each.nbytes for each in gradients)

    file.write_text(file.read_text().replace('"bf16-true"', '"fp32"'))
    edited = load_current(str(file), None, quiet)
    assert "fp32 weights, LoRA rank 4" in summary.work(edited)
    assert edited.estimate.devices[0].optimizer_bytes == 2 * plan.estimate.devices[0].optimizer_bytes

    reference = load_with_weights(config, plan)
    backward(reference.model, reference.example)
    assert all(each.grad.any() for each in reference.model.parameters() if each.requires_grad)


def test_a_frozen_head_is_planned_without_room_for_its_gradient(config):
    Path(config).write_text(json.dumps(LLAMA | {"vocab_size": 20_000}))
    plan = plan_from_flags(config, Flags("1xh100", batch=1, seq=4, lora=2, precision="bf16-true"), quiet)
    assert plan.estimate.devices[0].activation_bytes < 20_000 * 64 * 2


@pytest.mark.wide
def test_only_the_first_layers_of_a_deep_model_with_adapters_are_captured(config, monkeypatch):
    captured = []

    def noted(model, *args, **options):
        captured.append(len(model.base_model.model.model.layers))
        return capture(model, *args, **options)

    Path(config).write_text(json.dumps(LLAMA | {"num_hidden_layers": 12}))
    monkeypatch.setattr("shardwright.torch.planning_graphs.capture", noted)
    plan_from_flags(config, Flags("1xcpu", batch=1, seq=4, lora=2, precision="bf16-true"), quiet)
    assert captured == [4]


def test_lora_is_refused_where_it_cannot_apply(cli, config, monkeypatch):
    code, _, error = cli("plan", config, "--devices", "1xcpu", "--lora", 0)
    assert code == 2 and "lora must be a whole number from 1 up" in error
    with pytest.raises(InputError, match="net has none"):
        with_lora(nn.Conv1d(2, 2, 1), 4, "net")
    with pytest.raises(InputError, match="already has adapters"):
        with_lora(zoo.lora()[0], 4, "net")
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(InputError, match="pip install peft"):
        with_lora(Net(), 4, "net")


@pytest.mark.parametrize(
    ("dtype", "precision", "words"),
    [
        (torch.bfloat16, "fp32", "bf16 weights"),
        (torch.float32, "bf16", "fp32 weights, bf16 autocast"),
        (torch.float32, "bf16-true", "bf16 weights"),
    ],
)
def test_the_header_has_the_weights_dtype_and_the_length_of_an_example(dtype, precision, words):
    model = nn.Sequential(nn.Embedding(9, 8), nn.Linear(8, 8)).to(dtype)
    plan = swt.plan(model, torch.ones(2, 7, dtype=torch.long), devices="1xcpu", precision=precision)
    assert f"of 7 tokens, as 1 microbatch of 2; {words}, adamw" in summary.work(plan) and summary.work(
        plan
    ) in render_fragment(plan)


def wide():
    """A mebibyte of weights in fp32, and next to no activations."""
    return nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(4))), torch.ones(1, 256)


def plan_within(mebibytes, *options):
    """`options` are flags and their values, as the advice names them."""
    source, card = f"{__file__}:wide", parse_cluster("1xh100")
    card = replace(card, devices=(replace(card.devices[0], memory_bytes=int(mebibytes * 2**20)),))
    work = {flag.removeprefix("--"): value for flag, value in zip(options[::2], options[1::2], strict=True)}

    def loaded(lora):
        plain = load(source, 1, None, None, weights=False)
        return adapted(plain, int(lora)) if lora else plain

    own = loaded(work.pop("lora", None))
    return plan_model(own.model, own.example, None, own.record, card, Workload(1, **work), Pins(), False, loaded)


@pytest.mark.parametrize(
    ("mebibytes", "changes"),
    [
        (4.6, ["--optimizer adamw-fused", "--optimizer adafactor", "--lora 16"]),
        (3.2, ["--precision bf16-true", "--optimizer adafactor", "--lora 16"]),
        (1.1, ["--lora 16 --precision bf16-true"]),
    ],
)
def test_advice_names_the_smallest_changes_and_each_fits(mebibytes, changes):
    advised = plan_within(mebibytes).remedy.removeprefix("It would fit ").removesuffix(".").split(", or ")
    assert [each.removeprefix("with ") for each in advised if each.startswith("with ")] == changes
    assert all(plan_within(mebibytes, *change.split()).estimate.fits for change in changes)
