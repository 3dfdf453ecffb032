"""`weights=` with a vocabulary that has grown, with ties that are stored apart, and with shards on the Hub."""

import json
import warnings
from collections import Counter
from dataclasses import replace
from itertools import product

import peft
import pytest
import torch
import torch.distributed as dist
import transformers
import zoo
from local_hub import LocalHub, use_hub
from oracle import assert_close, assert_same_step, planned_once
from safetensors.torch import load_file, save_file
from test_storage import on_meta, plan_by_modules
from torch import nn
from transformers import LlamaForCausalLM, T5ForConditionalGeneration

import shardwright.torch as swt
from shardwright import InputError

pytestmark = pytest.mark.filterwarnings("ignore:The vocabulary has grown")
GROWN = 72
SMALL = zoo.LAYERS | {"vocab_size": zoo.VOCABULARY, "num_hidden_layers": 1}


def saved(model, folder):
    """Its rows have a mean far from zero, and its biases and buffers are not zeros."""
    for tensor in model.state_dict().values():
        if zoo.VOCABULARY in tensor.shape:
            tensor.normal_(0.3, 0.1)
    model.save_pretrained(folder)
    return model


def filled(model, weights):
    return swt.parallelize(model, plan_by_modules(model, devices=1), weights=weights, device="cpu")


def whole_values(split):
    parameters = split.named_parameters()
    return {name: (p.full_tensor() if hasattr(p, "full_tensor") else p).detach().cpu() for name, p in parameters}


def assert_resized(actual, expected):
    """Old entries are equal. New ones differ by transformers' noise, which is 3e-5 of the old ones' spread."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=3e-5)
    for name, tensor in actual.items():
        old = tuple(slice(zoo.VOCABULARY if size == GROWN else None) for size in tensor.shape)
        assert torch.equal(tensor[old], expected[name][old]), name


def bert():
    """Its head is tied, and has a bias."""
    return transformers.BertForMaskedLM(transformers.BertConfig(**SMALL))


def phi():
    """Its head is untied, and has a bias."""
    return transformers.PhiForCausalLM(transformers.PhiConfig(**SMALL))


def bart():
    """Its head's bias is a buffer of one row."""
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in sizes.items()}
    config = transformers.BartConfig(vocab_size=zoo.VOCABULARY, d_model=16, max_position_embeddings=16, **sizes)
    return transformers.BartForConditionalGeneration(config)


def mobilebert():
    """A part of its head is stored transposed."""
    sizes = {"embedding_size": 8, "intra_bottleneck_size": 8, "num_feedforward_networks": 1}
    return transformers.MobileBertForMaskedLM(transformers.MobileBertConfig(**SMALL, **sizes))


def gpt2():
    return zoo.gpt2()[0]


@pytest.mark.parametrize(
    ("family", "by_config"), [*product([gpt2, bert, phi, bart], [False, True]), (mobilebert, True)]
)
def test_a_grown_vocabulary_is_what_transformers_resizes_it_to(tmp_path, family, by_config):
    kind = type(saved(family(), tmp_path))
    model = on_meta(kind, tmp_path, **({"vocab_size": GROWN} if by_config else {}))
    if not by_config:
        model.resize_token_embeddings(GROWN, mean_resizing=False)
    with pytest.warns(match="The vocabulary has grown"):
        filled(model, tmp_path)
    (expected := kind.from_pretrained(tmp_path)).resize_token_embeddings(GROWN)
    assert_resized(model.state_dict(), expected.state_dict())
    assert len(model.get_input_embeddings().weight.unique(dim=0)) == GROWN


class TransposedHead(nn.Module):
    def __init__(self, tokens):
        super().__init__()
        self.embedding, self.head = nn.Embedding(tokens, 8), transformers.Conv1D(tokens, 8)

    def get_input_embeddings(self):
        return self.embedding

    def get_output_embeddings(self):
        return self.head


def test_a_model_that_names_its_embeddings_grows_too(tmp_path):
    stored = {name: torch.randn_like(tensor) for name, tensor in TransposedHead(5).state_dict().items()}
    save_file(stored, tmp_path / "model.safetensors")
    model = filled(TransposedHead(8), tmp_path).model
    for name, dim in ("embedding.weight", 0), ("head.weight", 1), ("head.bias", 0):
        old, new = model.get_parameter(name).split([5, 3], dim)
        assert torch.equal(old, stored[name])
        torch.testing.assert_close(new, old.mean(dim, keepdim=True).expand_as(new), rtol=0, atol=2e-4)


def test_only_a_vocabulary_may_differ_and_only_by_growing(tmp_path):
    config = transformers.GPT2Config(vocab_size=16, n_positions=16, n_embd=8, n_layer=1, n_head=2)
    config.tie_word_embeddings = False
    (model := transformers.GPT2LMHeadModel(config)).save_pretrained(tmp_path)
    for changes, message in (
        ({"vocab_size": 12}, r"shape \[12, 8\] in the model, but \[16, 8\].*not shrink.*at least 16 tokens"),
        ({"vocab_size": 20, "n_positions": 20}, r"wpe.weight has shape \[20, 8\] in the model, but \[16, 8\]"),
        ({"vocab_size": 20, "n_embd": 10}, r"lm_head.weight has shape \[20, 10\] in the model, but \[16, 8\]"),
    ):
        with pytest.raises(InputError, match=message):
            filled(on_meta(type(model), tmp_path, **changes), tmp_path)
    model.save_pretrained(tmp_path, state_dict=model.state_dict() | {"lm_head.weight": torch.ones(12, 8)})
    with pytest.raises(InputError, match="both have 16 tokens in the model, but 12 and 16"):
        filled(on_meta(type(model), tmp_path), tmp_path)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
def test_adapters_train_copies_of_a_grown_embedding_and_head(tmp_path, tied):
    def adapted(base):
        base.resize_token_embeddings(GROWN, mean_resizing=not base.lm_head.weight.is_meta)
        config = peft.LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"])
        return peft.get_peft_model(base, config)

    saved(LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=tied, **SMALL)), tmp_path)
    split = filled(adapted(on_meta(LlamaForCausalLM, tmp_path)), tmp_path)
    expected = dict(adapted(LlamaForCausalLM.from_pretrained(tmp_path)).named_parameters())
    values = {name: value for name, value in whole_values(split).items() if "lora_A" not in name}
    assert_resized(values, {name: expected[name] for name in values})
    assert sum("modules_to_save" in name for name in values) == 2


def grow(folder, pins, expected):
    torch.manual_seed(dist.get_rank())
    model = on_meta(LlamaForCausalLM, folder, vocab_size=GROWN)
    plan = planned_once(model, zoo.language(4, 6), microbatch=2, **pins)
    with warnings.catch_warnings(action="ignore"):
        values = whole_values(swt.parallelize(model, plan, weights=folder))
    assert all(torch.equal(value, expected[name]) for name, value in values.items())
    return "model.embed_tokens.weight" in plan.splits, list(values)


SPLIT_VOCABULARY = {"tp": 2, "rules": [["embed_tokens|lm_head", ["model", None]], [".*", []]]}
ZERO_1, FSDP = ({"dp": 2, "state": state} for state in ("sharded", "fully-sharded"))


@pytest.mark.parametrize(
    ("pins", "tied"), [*product([{}, SPLIT_VOCABULARY], [False, True]), (ZERO_1, True), (FSDP, False)]
)
def test_new_rows_have_the_same_bits_under_every_plan(workers, tmp_path, pins, tied):
    saved(LlamaForCausalLM(transformers.LlamaConfig(tie_word_embeddings=tied, **SMALL)), tmp_path)
    expected = whole_values(filled(on_meta(LlamaForCausalLM, tmp_path, vocab_size=GROWN), tmp_path))
    results = workers.run(2, grow, tmp_path, pins, expected)
    assert results[0][0] == ("tp" in pins)
    assert {name for _, names in results for name in names} == set(expected)


def flan(folder):
    """As Flan-T5 is stored: under every name, with a head of its own, and a config that says so."""
    config = zoo.t5()[0].config
    config.num_layers = config.num_decoder_layers = 1
    model = T5ForConditionalGeneration(config)
    model.lm_head.weight = nn.Parameter(torch.randn_like(model.lm_head.weight) / 8)
    save_file({name: each.clone() for name, each in model.state_dict().items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config.to_dict() | {"tie_word_embeddings": False}))
    return model


def llama_said_to_be_tied(folder):
    model = saved(LlamaForCausalLM(transformers.LlamaConfig(**SMALL)), folder)
    transformers.LlamaConfig(tie_word_embeddings=True, **SMALL).save_pretrained(folder)
    return model


def train_untied(kind, folder, pins):
    """Returns whether this rank holds the embedding, and the head."""
    torch.manual_seed(0)
    model, batch = on_meta(kind, folder), zoo.language(4, 6)
    assert model.lm_head.weight is model.get_input_embeddings().weight
    split = swt.parallelize(model, planned_once(model, batch, microbatch=2, **pins), weights=folder)
    assert_same_step(split, twin := kind.from_pretrained(folder).train(), batch)
    split.save_checkpoint(folder / "state")
    split.save_pretrained(folder / "out")
    assert_close(kind.from_pretrained(folder / "out").state_dict(), twin.state_dict())
    resumed = swt.parallelize(on_meta(kind, folder), split.plan, weights=folder / "state")  # that plan is untied
    assert_close(whole_values(resumed), whole_values(split))
    return [not each.weight.is_meta for each in (model.get_input_embeddings(), model.lm_head)]


# The second stage has the head, and does not list it.
FIRST_MODULES = {"stages": [{"device": 0, "modules": ["model.embed_tokens"]}, {"device": 1, "modules": ["model.norm"]}]}


@pytest.mark.wide
@pytest.mark.parametrize("pins", [{}, FIRST_MODULES, SPLIT_VOCABULARY, FSDP])
def test_a_head_that_is_stored_apart_trains_as_from_pretrained_gives_it(workers, tmp_path, pins):
    llama_said_to_be_tied(tmp_path)
    held = workers.run(2, train_untied, LlamaForCausalLM, tmp_path, pins)
    assert held == ([[True, True]] * 2 if pins else [[True, False], [False, True]])


def test_flan_t5_needs_no_untying_by_hand(tmp_path):
    flan(tmp_path)
    filled(on_meta(T5ForConditionalGeneration, tmp_path), tmp_path).save_pretrained(tmp_path / "out")
    model = filled(on_meta(T5ForConditionalGeneration, tmp_path / "out"), tmp_path / "out").model
    expected, batch = T5ForConditionalGeneration.from_pretrained(tmp_path), zoo.language(2, 6)
    assert_close(dict(model.named_parameters()), dict(expected.named_parameters()))
    assert model.all_tied_weights_keys == expected.all_tied_weights_keys
    assert_close(model(**batch).logits, expected(**batch).logits)


def test_a_tie_that_is_stored_twice_stays_and_one_that_is_not_transformers_is_refused(tmp_path):
    stored = {name: each.clone() for name, each in flan(tmp_path).state_dict().items()}
    save_file(stored | {"lm_head.weight": stored["shared.weight"].clone()}, tmp_path / "model.safetensors")
    model = filled(on_meta(T5ForConditionalGeneration, tmp_path), tmp_path).model
    assert model.lm_head.weight is model.shared.weight and torch.equal(model.shared.weight, stored["shared.weight"])
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    model[1].weight = model[0].weight
    with pytest.raises(InputError, match=r"ties 0.weight and 1.weight.*Untie.*model.1.weight = "):
        filled(model, tmp_path)


def test_a_head_of_its_own_grows_under_adapters(tmp_path):
    stored = flan(tmp_path)
    model = on_meta(T5ForConditionalGeneration, tmp_path, vocab_size=GROWN)
    filled(peft.get_peft_model(model, peft.LoraConfig(target_modules=["q"])), tmp_path)
    for name in "shared.weight", "lm_head.weight":
        old, new = model.get_parameter(name).split([zoo.VOCABULARY, GROWN - zoo.VOCABULARY])
        assert torch.equal(old, stored.get_parameter(name)) and not old.requires_grad
        torch.testing.assert_close(new, old.mean(0).expand_as(new), rtol=0, atol=2e-4)


def test_an_optimizer_that_lacks_the_untied_head_fails(tmp_path):
    model = T5ForConditionalGeneration(flan(tmp_path).config)
    optimizer = torch.optim.SGD(model.parameters())
    filled(model, tmp_path)
    with pytest.raises(InputError, match="Make the optimizer afterwards"):
        optimizer.step()


def test_the_plan_counts_an_untied_head_and_warns_if_it_no_longer_fits(tmp_path):
    untied, model = llama_said_to_be_tied(tmp_path), on_meta(LlamaForCausalLM, tmp_path)
    plan, expected = (planned_once(each, zoo.language(2, 6), kind="cpu", microbatch=2) for each in (model, untied))
    full = tuple(replace(each, memory_bytes=plan.estimate.peak_bytes[0]) for each in plan.cluster.devices)
    plan = replace(plan, cluster=replace(plan.cluster, devices=full))
    with pytest.warns(match="lm_head.weight, which the plan took for tied.*run out of memory"):
        changed = swt.parallelize(model, plan, weights=tmp_path).plan
    assert changed.model == expected.model
    for field in "weight_bytes", "gradient_bytes", "optimizer_bytes":
        assert getattr(changed.estimate.devices[0], field) == getattr(expected.estimate.devices[0], field)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with LocalHub(tmp_path, monkeypatch) as server:
        yield server


def publish(hub, model):
    """Every name in the state dict has a shard of its own, which is named after it."""
    model.config.save_pretrained(hub.folder)
    shards = {name: f"{name}.safetensors" for name in model.state_dict()}
    for name, tensor in model.state_dict().items():
        save_file({name: tensor}, hub.folder / shards[name])
    (hub.folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))


def load_from_hub(address, caches, expected, cut, offline=False):
    """Returns the names of the tensors whose shards are in this rank's cache afterwards."""
    with torch.device("meta"):
        model = type(expected)(expected.config)
    plan = plan_by_modules(model, cut, dp=1 if cut else 2)
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_hub(address, cache := caches[dist.get_rank()], monkeypatch)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
        split = swt.parallelize(model, plan, weights="someone/model")
    assert_close(values := whole_values(split), {name: expected.get_parameter(name) for name in values})
    assert_close(dict(split.named_buffers()), dict(expected.named_buffers()))
    return {file.stem for file in cache.glob("*/snapshots/*/*.safetensors")}


def shards_sent(hub):
    return Counter(name.removesuffix(".safetensors") for name in hub.downloads if name.endswith(".safetensors"))


def small_resnet():
    """Each block has buffers, which every rank keeps."""
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4, 4], depths=[1, 1], layer_type="basic")
    model = transformers.ResNetForImageClassification(config)
    model(torch.randn(2, 3, 16, 16))
    return model


def test_each_host_downloads_only_its_own_shards_which_then_serve_offline(workers, hub, tmp_path):
    publish(hub, model := small_resnet())
    arguments = hub.address, [tmp_path / "first", tmp_path / "second"], model, "resnet.encoder.stages.1"
    first, second = workers.run(2, load_from_hub, *arguments)
    names = set(model.state_dict())
    assert second == {name for name in names if name.startswith(("resnet.encoder.stages.1", "classifier"))}
    assert first == names - second and shards_sent(hub) == Counter(names)
    hub.requests.clear()
    assert workers.run(2, load_from_hub, *arguments, True) == [first, second]
    assert not hub.requests


def test_ranks_on_one_host_download_each_shard_once(workers, hub, tmp_path):
    publish(hub, model := phi())
    hub.download_s = 0.02  # so that the ranks want a file at the same time
    workers.run(2, load_from_hub, hub.address, [tmp_path / "host"] * 2, model, None)
    assert shards_sent(hub) == Counter(list(model.state_dict()))


def load_flan_from_hub(address, caches, folder):
    model = on_meta(T5ForConditionalGeneration, folder)
    plan = plan_by_modules(model, "decoder")
    first, last = plan.stages
    stages = (
        replace(first, modules=("encoder", "decoder"), parameters=first.parameters + last.parameters),
        replace(last, modules=("lm_head",), parameters=("shared.weight",)),
    )
    with pytest.MonkeyPatch.context() as monkeypatch:
        use_hub(address, cache := caches[dist.get_rank()], monkeypatch)
        split = swt.parallelize(model, replace(plan, stages=stages), weights="someone/model")
    return list(whole_values(split)), [file.stem for file in cache.glob("*/snapshots/*/*.safetensors")]


def test_finding_a_head_of_its_own_downloads_no_other_hosts_shards(workers, hub, tmp_path):
    publish(hub, model := flan(tmp_path))
    first, last = workers.run(2, load_flan_from_hub, hub.address, [tmp_path / "first", tmp_path / "last"], tmp_path)
    assert last == (["lm_head.weight"], ["lm_head.weight"]) and "lm_head.weight" not in first[0] + first[1]
    assert shards_sent(hub) == Counter(list(model.state_dict()))


def test_adapters_download_only_what_their_base_reads_and_a_shard_that_is_lacking_is_named(hub, monkeypatch):
    publish(hub, model := phi())

    def body():
        return peft.get_peft_model(on_meta(transformers.PhiModel, hub.folder), peft.LoraConfig(target_modules=["fc1"]))

    filled(body(), "someone/model")
    assert shards_sent(hub) == Counter(name for name in model.state_dict() if not name.startswith("lm_head"))
    with monkeypatch.context() as offline, pytest.raises(InputError, match=r"lm_head.*not in this host's cache"):
        offline.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        filled(on_meta(type(model), hub.folder), "someone/model")
    save_file(load_file(hub.folder / "lm_head.weight.safetensors"), hub.folder / "lm_head.bias.safetensors")
    with pytest.raises(InputError, match=r"puts lm_head.bias in lm_head.bias.safetensors, which does not have it"):
        filled(on_meta(type(model), hub.folder), "someone/model")
