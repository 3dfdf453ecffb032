"""Filling a model from disk or from scratch, training checkpoints, and saving for `from_pretrained`."""

import copy
import json
import pickle
import random
import resource
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
import zoo
from oracle import assert_close, planned_once
from safetensors.torch import load_file
from test_runtime import Tied, tokens
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from toys import cluster, graph_of, layer, plan_of

import shardwright.torch as swt
from shardwright import InputError, RankError
from shardwright.core.plan import Stage
from shardwright.formats.user_code import import_object
from shardwright.torch.model_state import model_record
from shardwright.torch.storage import base_checkpoint


def on_meta(kind, folder, **changes):
    with torch.device("meta"):
        return kind(transformers.AutoConfig.from_pretrained(folder, **changes))


def modes(folder, pattern="*"):
    return {file.stat().st_mode for file in folder.glob(pattern)}


def plan_by_modules(model, cut=None, dp=1, devices=2):
    """Cuts where a module begins, without capturing the model, which these tests never run."""
    names = [name for name, _ in model.named_parameters()]
    first = next(at for at, name in enumerate(names) if name.startswith(cut)) if cut else len(names)
    stages = [Stage(at, (part[0],), tuple(part)) for at, part in enumerate([names[:first], names[first:]]) if part]
    plan = plan_of(graph_of([layer(0), layer(1)]), cluster(devices), 2, dp=dp, split="even")
    return replace(plan, stages=tuple(stages), model=model_record(model, "model"))


def load_and_save(kind, folder, cut):
    model, read, read_tensor = on_meta(kind, folder / "in"), [], base_checkpoint.read_tensor
    base_checkpoint.read_tensor = lambda checkpoint, tensor: (
        read.append(tensor.size_bytes) or read_tensor(checkpoint, tensor)
    )
    split = swt.parallelize(model, plan_by_modules(model, cut), weights=folder / "in")
    base_checkpoint.read_tensor = read_tensor
    expected = kind.from_pretrained(folder / "in")
    assert sum(read) == sum(parameter.nbytes for parameter in split.parameters())
    assert_close(
        dict(split.named_parameters()), {name: expected.get_parameter(name) for name, _ in split.named_parameters()}
    )
    assert_close(dict(split.named_buffers()), dict(expected.named_buffers()))
    for _ in range(2):  # the second time over the first
        split.save_pretrained(folder / "out")
    saved, report = kind.from_pretrained(folder / "out", output_loading_info=True)
    assert_close(saved.state_dict(), expected.state_dict())
    assert not any(report.values())


@pytest.mark.parametrize(
    ("family", "cut"),
    [(zoo.mixtral, "model.layers.1"), (zoo.t5, "decoder"), (zoo.bert, "cls"), (zoo.vit, "classifier")],
)
def test_each_rank_reads_and_writes_only_its_own_tensors(workers, tmp_path, family, cut):
    model = family()[0]
    model.save_pretrained(tmp_path / "in")
    (tmp_path / "out").mkdir()
    for name in "tokenizer.json", "model.safetensors", "adapter_config.json":
        (tmp_path / "out" / name).write_text("old")
    workers.run(2, load_and_save, type(model), tmp_path, cut)
    stored = {name for file in (tmp_path / "out").glob("*.safetensors") for name in load_file(file)}
    assert stored == set(load_file(tmp_path / "in" / "model.safetensors"))
    assert len(list((tmp_path / "out").glob("*.safetensors"))) == 2 and (tmp_path / "out" / "tokenizer.json").exists()
    assert modes(tmp_path / "out") == modes(tmp_path / "out", "tokenizer.json")


def new_head(folder):
    torch.manual_seed(dist.get_rank())
    model = on_meta(transformers.LlamaForSequenceClassification, folder)
    with pytest.warns(match="score.weight: a new head"):
        swt.parallelize(model, plan_by_modules(model, dp=2), weights=folder)
    assert model.score.weight.std().item() == pytest.approx(0.02, rel=0.4)
    for changes, message in (
        ({"num_hidden_layers": 4}, "lacks model.layers.3"),
        ({"intermediate_size": 70}, r"shape \[(70, 32|32, 70)\]"),
    ):
        wrong = on_meta(transformers.LlamaForCausalLM, folder, **changes)
        with pytest.raises(InputError, match=message):
            swt.parallelize(wrong, plan_by_modules(wrong, dp=2), weights=folder)
    return model.score.weight.tolist()


def test_a_new_head_is_the_same_on_every_replica_and_anything_else_is_an_error(workers, tmp_path):
    zoo.llama()[0].save_pretrained(tmp_path)
    first, second = workers.run(2, new_head, tmp_path)
    assert first == second


def test_a_stored_head_of_its_own_is_never_dropped_and_stop_tokens_are_kept(tmp_path):
    model = zoo.t5()[0]
    model.lm_head.weight, model.generation_config.eos_token_id = nn.Parameter(model.lm_head.weight + 1), [2, 7]
    model.save_pretrained(tmp_path)
    empty = on_meta(type(model), tmp_path)
    swt.parallelize(empty, plan_by_modules(empty, devices=1), weights=tmp_path).save_pretrained(tmp_path / "out")
    saved = type(model).from_pretrained(tmp_path / "out")
    assert_close(saved.state_dict(), model.state_dict())
    assert saved.generation_config.eos_token_id == [2, 7]
    assert json.loads((tmp_path / "out" / "config.json").read_text())["tie_word_embeddings"] is False
    assert saved.config.scale_decoder_outputs == model.config.scale_decoder_outputs


def test_an_older_models_generation_settings_come_from_the_config_beside_its_weights(tmp_path):
    model = zoo.llama()[0]
    model.save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps(model.config.to_dict() | {"num_beams": 3}))
    empty = on_meta(type(model), tmp_path)
    swt.parallelize(empty, plan_by_modules(empty, devices=1), weights=tmp_path / "model.safetensors")
    assert empty.generation_config.num_beams == 3


def test_a_head_that_the_same_task_lacks_is_not_a_new_one(tmp_path):
    model = zoo.llama()[0]
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if "lm_head" not in k})
    for source in tmp_path, tmp_path / "model.safetensors":
        empty = on_meta(type(model), tmp_path)
        with pytest.raises(InputError, match="lacks lm_head"):
            swt.parallelize(empty, plan_by_modules(empty, devices=1), weights=source)


def test_a_model_with_code_of_its_own_is_saved_with_it(tmp_path):
    (tmp_path / "own.py").write_text("import transformers\nclass Own(transformers.LlamaForCausalLM): pass\n")
    model = import_object(f"{tmp_path / 'own.py'}:Own")[0](zoo.llama()[0].config)
    model.register_for_auto_class("AutoModel")
    swt.parallelize(model, plan_by_modules(model, devices=1)).save_pretrained(tmp_path / "out")
    assert "AutoModel" in json.loads((tmp_path / "out" / "config.json").read_text())["auto_map"]
    assert (tmp_path / "out" / "own.py").exists()


def test_the_state_dicts_own_names_are_saved_and_read(tmp_path):
    def wrapped():
        return nn.Sequential(nn.Linear(3, 3), checkpoint_wrapper(nn.Linear(3, 3)))

    def parallelize(model, **options):
        plan = plan_by_modules(model, devices=1)
        stage = replace(plan.stages[0], modules=("0",))
        return swt.parallelize(model, replace(plan, stages=(stage,)), **options)

    model = wrapped()
    (split := parallelize(model)).save_pretrained(tmp_path)
    assert_close(load_file(next(tmp_path.glob("*.safetensors"))), dict(model.state_dict()))
    with torch.device("meta"):
        empty, forgetful = wrapped(), wrapped()
    assert_close(parallelize(empty, weights=tmp_path).model.state_dict(), model.state_dict())
    forgetful.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("0.bias"))
    with pytest.raises(InputError, match=r"0.bias: on the meta device"):
        parallelize(forgetful, weights=tmp_path)
    model.register_state_dict_post_hook(lambda _, state, *__: state.update({"0.weight": state["0.weight"].T}))
    with pytest.raises(InputError, match=r"computes 0.weight"):
        split.save_pretrained(tmp_path)


def from_scratch():
    with torch.device("meta"):
        model, odd = zoo.llama()[0], Tied()
        odd.blocks.gain = nn.Parameter(torch.ones(3))
    torch.manual_seed(0)
    with pytest.warns(match="from scratch"):
        split = swt.parallelize(model, plan_by_modules(model, "model.layers.1"))
        with pytest.raises((InputError, RankError), match=r"blocks.gain.*reset_parameters"):
            swt.parallelize(odd, plan_by_modules(odd, "blocks.1"))
    built = zoo.llama()[0]
    assert_close(dict(split.named_buffers()), dict(built.named_buffers()))
    for name, parameter in split.named_parameters():
        assert_close(
            *(torch.stack(torch.std_mean(p.cpu())).round(decimals=2) for p in (parameter, built.get_parameter(name)))
        )
    return [parameter.flatten()[0].item() for parameter in split.parameters() if parameter.ndim > 1]


def test_a_model_starts_from_scratch_as_it_would_have_been_built(workers):
    firsts = [value for values in workers.run(2, from_scratch) for value in values]
    assert len(set(firsts)) == len(firsts)


def lora():
    from peft import LoraConfig

    return LoraConfig(target_modules=["q_proj", "o_proj"], modules_to_save=["lm_head"], bias="all")


def train_adapters_in_a_team(folder):
    from peft import PeftModel, get_peft_model

    torch.manual_seed(0)
    model, batch = get_peft_model(on_meta(transformers.LlamaForCausalLM, folder), lora()), zoo.language(4, 6)
    split = swt.parallelize(model, planned_once(model, batch, microbatch=2, tp=2), weights=folder)
    base = transformers.LlamaForCausalLM.from_pretrained(folder)
    assert_close(before := split.forward_backward(**batch), base(**batch).loss.detach())
    torch.optim.AdamW(split.parameters(), 0.01).step()
    split.save_pretrained(folder / "adapters")
    after = split.forward_backward(**batch)
    assert_close(after, PeftModel.from_pretrained(base, folder / "adapters")(**batch).loss.detach())
    assert after < before


def add_adapters_along_a_pipeline(folder):
    from peft import PeftModel

    model = on_meta(transformers.LlamaForCausalLM, folder)
    model.add_adapter(lora())
    split = swt.parallelize(model, plan_by_modules(model, "model.layers.1"), weights=folder)
    for parameter in filter(lambda parameter: parameter.requires_grad, split.parameters()):
        nn.init.normal_(parameter)
    split.save_pretrained(folder / "adapters")
    base = PeftModel.from_pretrained(transformers.LlamaForCausalLM.from_pretrained(folder), folder / "adapters")
    own = dict(split.named_parameters())
    assert_close(own, {name: base.get_base_model().get_parameter(name) for name in own})


@pytest.mark.parametrize("job", [train_adapters_in_a_team, add_adapters_along_a_pipeline])
def test_lora_on_the_meta_device_saves_adapters_that_peft_loads(workers, tmp_path, job):
    config = zoo.llama()[0].config
    config.attention_bias, config.num_hidden_layers = True, 2
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    (tmp_path / "adapters").mkdir()
    (tmp_path / "adapters" / "README.md").write_text("My own words")
    workers.run(2, job, tmp_path)
    assert "My own words" in (tmp_path / "adapters" / "README.md").read_text()
    assert modes(tmp_path / "adapters") == modes(tmp_path, "config.json")


def trainer(dropout=0.0, seed=0, **pins):
    model = Tied(seed, dropout).double()
    split = swt.parallelize(model, planned_once(model, tokens(), **pins))
    groups = [
        {"params": [p for p in split.parameters() if (p.ndim > 1) == matrix], "lr": 0.05 + matrix / 50}
        for matrix in (0, 1)
    ]
    optimizer = torch.optim.AdamW(groups)
    return split, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [1, 3])


def steps(split, optimizer, scheduler, count=2):
    losses = []
    for _ in range(count):
        batch = tokens(random.randrange(99))["tokens"]
        losses.append(split.forward_backward(tokens=batch.chunk(split.dp_size)[split.dp_rank]).item())
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return losses


def save_midway(path, dropout, pins):
    random.seed(0)
    split, optimizer, scheduler = trainer(dropout, **pins)
    for _ in range(2):
        steps(split, optimizer, scheduler, 1)
        extra = {"scheduler": scheduler.state_dict(), 7: (torch.arange(3), {1.5}, b"\0", float("inf"))}
        split.save_checkpoint(path, optimizer, extra)
    return steps(split, optimizer, scheduler, 3)


def resume(path, dropout, pins):
    split, optimizer, scheduler = trainer(dropout, seed=5, **pins)
    extra = split.load_checkpoint(path, optimizer)
    assert extra[7][0].tolist() == [0, 1, 2] and extra[7][1:] == ({1.5}, b"\0", float("inf"))
    assert type(extra["scheduler"]["milestones"]) is Counter
    scheduler.load_state_dict(extra["scheduler"])
    return steps(split, optimizer, scheduler, 3)


def test_resuming_under_the_same_plan_is_bit_exact(workers, tmp_path):
    arguments = tmp_path / "state", 0.3, {"microbatch": 2}
    assert workers.run(2, save_midway, *arguments) == workers.run(2, resume, *arguments)
    assert len(list((tmp_path / "state").iterdir())) == 2 and len(list(tmp_path.iterdir())) == 1


def test_a_checkpoint_loads_under_any_plan_and_converts(workers, cli, tmp_path, monkeypatch):
    expected = workers.run(4, save_midway, tmp_path / "state", 0.0, {"dp": 2, "state": "sharded", "split": "even"})[0]
    for size, pins in (3, {}), (3, {"dp": 3, "state": "sharded"}):
        assert workers.run(size, resume, tmp_path / "state", 0.0, pins)[0] == pytest.approx(expected, rel=1e-9)
    assert cli("convert", tmp_path / "state", tmp_path / "model.safetensors")[0] == 0
    merged, (split, optimizer, _) = Tied().double(), trainer()
    merged.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=True)
    monkeypatch.setattr("shardwright.torch.storage.checkpoints.READ_BYTES", 64)
    split.load_checkpoint(tmp_path / "state", optimizer)
    assert_close(merged.state_dict(), split.model.state_dict())
    [saved], expected = (tmp_path / "state").glob("save-*/model"), dict(merged.named_parameters())
    by_torch = {name: torch.zeros_like(parameter) for name, parameter in expected.items()}
    with pytest.warns(match="single process"):
        dcp.load(by_torch, checkpoint_id=saved)
    dcp_to_torch_save(saved, tmp_path / "model.pt")
    for tensors in by_torch, torch.load(tmp_path / "model.pt"):
        assert_close({name: tensors[name] for name in expected}, expected)


@contextmanager
def disk_full_at(size_bytes):
    """The kernel fails a write past this size as it fails one to a full disk, with another error number."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def save_to_a_full_disk(path):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
    split = swt.parallelize(model, plan_by_modules(model, "1"))
    for step in range(2):
        full = disk_full_at(20_000) if dist.get_rank() else nullcontext()
        with pytest.raises(InputError, match=r"Rank 1 cannot write .*File too large"), full:
            split.save_checkpoint(path, extra="failed")
        dist.barrier()
        assert split.load_checkpoint(path) == 0 if step else not path.exists()
        split.save_checkpoint(path, extra=step)


@pytest.mark.parametrize("adapters", [False, True])
def test_a_full_disk_is_named_and_leaves_the_saved_model_whole(tmp_path, adapters):
    model = zoo.llama()[0]
    if adapters:
        model.add_adapter(lora())
    split = swt.parallelize(model, plan_by_modules(model, devices=1))
    split.save_pretrained(tmp_path)
    before = {file.name: file.read_bytes() for file in tmp_path.iterdir()}
    nn.init.ones_(model.lm_head.weight)
    for size_bytes in 100, 9000:
        with pytest.raises(InputError, match=r"Cannot write .*File too large"), disk_full_at(size_bytes):
            split.save_pretrained(tmp_path)
        assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_failed_save_leaves_the_last_one_whole(workers, tmp_path):
    workers.run(2, save_to_a_full_disk, tmp_path / "state")


def lose_a_rank_while_saving(path):
    split, optimizer, _ = trainer()
    save = dcp.save
    dcp.save = (lambda *_, **__: 1 / 0) if dist.get_rank() else save
    with pytest.raises((RankError, ZeroDivisionError), match="division by zero"):
        split.save_checkpoint(path, optimizer)
    dcp.save = save


def test_no_rank_waits_for_one_that_has_left_a_save(workers, tmp_path):
    workers.run(2, lose_a_rank_while_saving, tmp_path / "state")
    assert not (tmp_path / "state").exists()


def test_bad_checkpoints_change_nothing_and_run_nothing(tmp_path):
    class Bomb:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    split, optimizer, scheduler = trainer()
    steps(split, optimizer, scheduler)
    split.save_checkpoint(path := tmp_path / "state", optimizer)
    with pytest.raises(InputError, match="state_dict"):
        split.save_checkpoint(path, optimizer, {"scheduler": scheduler})
    steps(split, optimizer, scheduler)
    before = copy.deepcopy(split.model.state_dict())
    with pytest.raises(InputError, match="not of SGD"):
        split.load_checkpoint(path, torch.optim.SGD(split.parameters()))
    data = next(path.glob("*/model/*.distcp"))
    data.write_bytes(data.read_bytes()[:-50])
    with pytest.raises(InputError, match="truncated"):
        split.load_checkpoint(path)
    next(path.glob("*/model/.metadata")).write_bytes(pickle.dumps(Bomb()))
    with pytest.raises(InputError):
        split.load_checkpoint(path)
    manifest = json.loads((path / "checkpoint.json").read_text())
    for change, message in (
        ({"format": 2}, "Upgrade"),
        ({"folder": ".."}, "not the name"),
        ({"fingerprint": ""}, "another"),
    ):
        (path / "checkpoint.json").write_text(json.dumps(manifest | change))
        with pytest.raises(InputError, match=message):
            split.load_checkpoint(path)
    assert not (tmp_path / "ran").exists()
    assert_close(split.model.state_dict(), before)
