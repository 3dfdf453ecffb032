"""What a plan counts as memory, which model a config means, and what building a model leaves behind."""

import copy
import json
import pickle
import random

import numpy as np
import pytest
import torch
import zoo
from torch import nn

import shardwright
import shardwright.torch as swt
from shardwright import InputError
from shardwright.cli.planning import Flags, plan_from_flags
from shardwright.torch.models.loading import load

SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {"model_type": "llama", "vocab_size": 50, **SIZES}
BUILD = """
import random, numpy, torch

def build():
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.ReLU(), torch.nn.Linear(16, 8))
    return model, torch.randn(4, 8) * random.random() * numpy.random.rand()
"""


def written(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder / "config.json")


def held_bytes(plan):
    return [device.weight_bytes for device in plan.estimate.devices]


def size_bytes(tensors):
    return sum(tensor.nbytes for tensor in tensors)


def generators():
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().tolist()))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["config", "function"])
def test_the_callers_generators_go_on_where_they_were(tmp_path, kind):
    (tmp_path / "drawn.py").write_text(BUILD)
    source = written(tmp_path, LLAMA) if kind == "config" else f"{tmp_path / 'drawn.py'}:build"
    first = load(source, 2, None, None, weights=True)
    random.random(), np.random.randn(), torch.rand(1)
    before = generators()
    shardwright.inspect(source)
    assert shardwright.check(source, shardwright.shard(source, "model=2"), "model=2").traffic
    second = load(source, 2, None, None, weights=True)
    assert generators() == before
    torch.testing.assert_close((first.example, first.model.state_dict()), (second.example, second.model.state_dict()))


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_every_device_holds_the_reference_model_of_a_loss(device):
    with torch.device(device):
        model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        reference = nn.Sequential(nn.Linear(8, 512), nn.LayerNorm(512), nn.Linear(512, 8))

    def loss(model, x):
        with torch.no_grad():
            target = reference(x) + reference(-x) + reference[0].weight[0] * torch.tensor([2.0])
        return (model(x) - target).square().mean()

    plan = swt.plan(model, {"x": torch.randn(4, 8)}, loss=loss, devices="2xcpu", pp=2)
    assert held_bytes(plan) == [size_bytes([*layer.parameters(), *reference.parameters()]) for layer in model]


def test_a_meta_copy_of_a_transformer_is_a_reference_model():
    with torch.device("meta"):
        model = zoo.llama()[0]
    reference = copy.deepcopy(model).requires_grad_(False)

    def loss(model, input_ids):
        return (model(input_ids).logits - reference(input_ids, use_cache=False).logits).square().mean()

    plan = swt.plan(model, {"input_ids": zoo.text(4, 6)["input_ids"]}, loss=loss, devices="1xcpu")
    assert held_bytes(plan) == [pytest.approx(2 * size_bytes([*model.parameters(), *model.buffers()]), abs=64)]


def test_constants_count_in_the_layers_that_are_not_captured():
    class Layer(nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.tables[0][0]

    model = nn.Sequential(nn.Sequential(*(Layer(8, 8) for _ in range(12))))
    for layer in model[0]:
        layer.tables = [torch.ones(100, 8)]
    plan = swt.plan(model, torch.randn(4, 8), devices="1xcpu")
    assert held_bytes(plan) == [size_bytes(model.parameters()) + 12 * 100 * 8 * 4]


def test_a_tower_that_a_configs_example_does_not_reach_has_gradients_and_state(tmp_path):
    text = SIZES | {"vocab_size": 50, "num_key_value_heads": 2, "head_dim": 8}
    config = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    config |= {"vision_config": SIZES | {"image_size": 8, "patch_size": 4}, "mm_tokens_per_image": 4}
    source = written(tmp_path, config)
    [device] = plan_from_flags(source, Flags("1xcpu", seq=4, microbatch=2), lambda _: None).estimate.devices
    all_bytes = shardwright.inspect(source).size_bytes
    assert (device.gradient_bytes, device.optimizer_bytes) == (all_bytes, 2 * all_bytes)


@pytest.mark.parametrize(
    "named",
    [
        {"architectures": ["Mine"], "auto_map": {"AutoModelForCausalLM": "net.Mine"}},
        {"architectures": ["LlamaForCausalLM"], "auto_map": {"AutoModelForCausalLM": "someone/net--net.Mine"}},
        {"architectures": ["Mine"]},
        {"auto_map": {"AutoModel": "net.Mine"}},
        {"architectures": ["LlamaForCausalLM"], "vision_config": {"auto_map": {"AutoModel": "net.Mine"}}},
    ],
)
def test_a_config_that_names_a_class_of_its_own_is_refused(tmp_path, named):
    with pytest.raises(InputError, match=r"a class of its own, Mine, .* file\.py:function"):
        shardwright.inspect(written(tmp_path, LLAMA | named))


@pytest.mark.parametrize(
    "named",
    [
        {"auto_map": {"AutoModelForCausalLM": "old.LlamaForCausalLM", "AutoModelForTagging": "old.LlamaForTagging"}},
        {"auto_map": {"AutoConfig": "old.MyConfig", "AutoTokenizer": ["old.MyTokenizer", None]}},
        {"architectures": ["LLaMAForCausalLM"]},
        {"architectures": ["FSDPLlamaForCausalLM"]},
    ],
)
def test_leftover_names_of_a_built_in_class_mean_that_class(tmp_path, named):
    plain = LLAMA | {"architectures": ["LlamaForCausalLM"]}
    assert shardwright.inspect(written(tmp_path, plain | named)) == shardwright.inspect(written(tmp_path, plain))
