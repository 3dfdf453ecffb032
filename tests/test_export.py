"""`export`: generated stage code, and configurations that run in the tools that they are for."""

import copy
import json
import runpy
import subprocess
import sys
from unittest.mock import patch

import nets
import pytest
import torch
import torch.distributed as dist
import transformers
import zoo
from oracle import assert_close, assert_same_gradients

from shardwright import Plan


@pytest.fixture
def exported(cli, tmp_path):
    def run(model, flags, target, name="exported.py"):
        code, _, err = cli("plan", model, *flags.split(), "-o", tmp_path / "plan.json")
        assert code == 0, err
        source = ["--model", model] if ".py:" in str(model) else []
        code, _, err = cli("export", tmp_path / "plan.json", "--to", target, "-o", tmp_path / name, *source)
        assert code in (0, 2) and (tmp_path / name).exists() == (code == 0)
        return err if code else tmp_path / name

    return run


WITHOUT_SHARDWRIGHT = """
import copy, sys
sys.modules["shardwright"] = None
import torch, transformers
from exported import build_stages, run_stages

model = transformers.AutoModelForSeq2SeqLM.from_pretrained("google-t5/t5-small")
twin, stages = copy.deepcopy(model), build_stages(model)
for rows, length, training in (3, 11, False), (1, 6, False), (2, 7, True):
    labels = torch.randint(3, 999, (rows, length - 2))
    labels[0, 2:] = -100
    mask = (torch.arange(length) < length - torch.arange(rows).unsqueeze(1)).long()
    batch = {"input_ids": torch.randint(3, 999, (rows, length)), "attention_mask": mask, "labels": labels}
    torch.manual_seed(0)
    loss = run_stages([stage.train(training) for stage in stages], **batch)
    torch.manual_seed(0)
    expected = twin.train(training)(**batch).loss
    torch.testing.assert_close(loss, expected)
    (loss + expected).backward()
    for name, parameter in twin.named_parameters():
        assert (model.get_parameter(name).grad - parameter.grad).abs().max() <= 1e-4 * parameter.grad.abs().max(), name
twin.load_state_dict({name: tensor for stage in stages for name, tensor in stage.state_dict().items()}, strict=True)
"""


@pytest.mark.wide
def test_t5_small_under_a_mixed_plan_runs_without_shardwright(exported, tmp_path):
    path = exported("google-t5/t5-small", "--devices 2xcpu --microbatch 2 --stages-per-device 2", "python")
    assert "# decoder.block.3\n" in path.read_text() and "forward_in_eval" not in path.read_text()
    done = subprocess.run([sys.executable, "-c", WITHOUT_SHARDWRIGHT], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    configuration = runpy.run_path(path)["create_pipeline_configuration"](batch_size=5)
    assert configuration["model_inputs"]["labels"]["shape"] == (5, 128)
    assert [stage["stage_depth"] for stage in configuration["stages"].values()] == [3, 2, 1, 0]
    assert "lm_head.weight" in configuration["tied_parameters"]["shared.weight"]["names"]


def test_state_constants_and_modes_in_generated_code(exported):
    code = runpy.run_path(exported(f"{nets.__file__}:busy", "--devices 3xcpu --microbatch 2 --split even", "python"))
    model = nets.Busy()
    twin, stages = copy.deepcopy(model), code["build_stages"](model)
    for rows, training in (3, True), (5, False):
        batch = nets.busy_batch(rows)
        torch.manual_seed(0)
        loss = code["run_stages"](
            [s.train(training) for s in stages], x=batch["x"], **{"extras.in": batch["extras"]["in"]}
        )
        torch.manual_seed(0)
        assert_close(loss, expected := (twin if training else twin.eval())(**batch))
        (loss + expected).backward()
        assert_same_gradients(model, twin)
    assert_close(
        {name: tensor for stage in stages for name, tensor in stage.state_dict().items()}, dict(twin.state_dict())
    )

    for stage, description in zip(stages, code["create_pipeline_configuration"](7)["stages"].values(), strict=True):
        inputs = [torch.empty(t["shape"], dtype=t["dtype"], device="meta") for t in description["inputs"].values()]
        outputs = copy.deepcopy(stage).to("meta")(*inputs)
        described = [(t["shape"], t["dtype"], t["req_grad"]) for t in description["outputs"].values()]
        assert [(t.shape, t.dtype, t.requires_grad) for t in outputs] == described
    with pytest.raises(ValueError, match="generated for inputs with"):
        stages[0](torch.randn(2, 4, 6))


def test_odd_names_stay_text_in_generated_code(exported):
    code = runpy.run_path(exported(f"{nets.__file__}:odd", "--devices 4xcpu", "python"))
    model, batch = nets.odd()
    stages = code["build_stages"](model)
    assert_close(code["run_stages"](stages, **batch), model(**batch))
    assert [name for stage in stages for name in stage.state_dict()] == list(model.state_dict())


def saved(model, folder, **changes):
    model.config.update(changes)
    type(model)(model.config).save_pretrained(folder)
    return folder


def run_in_torchs_pipelining(folder, path):
    from torch.distributed.pipelining import ScheduleGPipe, pipeline

    class Logits(transformers.LlamaForCausalLM):
        def forward(self, tokens):
            return super().forward(tokens, use_cache=False).logits

    def loss(logits, target):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), target.flatten())

    torch.manual_seed(0)
    model, tokens, rank = Logits.from_pretrained(folder), torch.randint(zoo.VOCABULARY, (4, 8)), dist.get_rank()
    twin = copy.deepcopy(model)
    pipe = pipeline(model, (tokens[:2],), split_spec=runpy.run_path(path)["split_spec"])
    stage = pipe.build_stage(rank, torch.device("cpu"))
    # The workers hold transfers to our runtime's pattern, and these are torch's.
    with patch.object(dist, "batch_isend_irecv", dist.distributed_c10d.batch_isend_irecv):
        ScheduleGPipe(stage, 2, loss).step(*[tokens] * (rank == 0), target=tokens if stage.is_last else None)
    loss(twin(tokens), tokens).backward()
    assert_same_gradients(stage.submod, twin)
    return sorted(name for name, _ in stage.submod.named_parameters())


def test_the_split_spec_runs_in_torchs_pipelining(exported, workers, tmp_path):
    folder = saved(zoo.llama()[0], tmp_path / "llama")
    path = exported(folder, "--devices 2xcpu --microbatch 2 --split blocks", "torch-pipelining")
    held = workers.run(2, run_in_torchs_pipelining, folder, path)
    assert held == [sorted(stage.parameters) for stage in Plan.load(tmp_path / "plan.json").stages]


@pytest.mark.wide
@pytest.mark.parametrize("family", [zoo.gpt2, zoo.t5, zoo.llama])
def test_the_device_map_loads_in_transformers(exported, tmp_path, family):
    model, make_batch, _ = family()
    folder = saved(model, tmp_path / "model")
    path = exported(folder, "--devices 2xh100 --microbatch 2 --seq 16 --split blocks", "device-map", "map.json")
    device_map = json.loads(path.read_text())
    for stage in Plan.load(tmp_path / "plan.json").stages:
        for name in stage.parameters:
            assert [device for entry, device in device_map.items() if f"{name}.".startswith(f"{entry}.")] == [
                stage.device
            ]
    # The disk stands in for the second GPU, so that transformers checks the map and installs its hooks.
    local = {entry: ("cpu", "disk")[device] for entry, device in device_map.items()}
    loaded, batch = (
        type(model).from_pretrained(folder, device_map=local, offload_folder=tmp_path / "disk"),
        make_batch(2, 9),
    )
    assert set(loaded.hf_device_map.values()) == {"cpu", "disk"}
    assert_close(loaded(**batch).loss, type(model).from_pretrained(folder)(**batch).loss)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "stages", "target", "message"),
    [
        (zoo.gpt2, "transformer.wte transformer.h.1", "torch-pipelining", "wrong gradient"),
        (
            zoo.gpt2,
            "transformer.wte transformer.h.1",
            "device-map",
            "a copy of its own. Plan again with --split blocks",
        ),
        (zoo.llama, "model.embed_tokens model.layers.1 model.layers.2", "torch-pipelining", "--split blocks"),
        (zoo.llama, "model.embed_tokens model.layers.1.mlp", "torch-pipelining", "inside model.layers.1"),
        (zoo.llama, "model.embed_tokens model.layers.1.mlp", "device-map", "inside model.layers.1"),
    ],
)
def test_what_a_target_would_run_wrongly_is_refused(exported, tmp_path, family, stages, target, message):
    pieces = [{"device": at % 2, "modules": [name]} for at, name in enumerate(stages.split())]
    (tmp_path / "stages.json").write_text(json.dumps({"stages": pieces}))
    flags = f"--devices 2xcpu --microbatch 2 --seq 8 --stages {tmp_path / 'stages.json'}"
    assert message in exported(saved(family()[0], tmp_path / "model"), flags, target)


def test_torchs_pipelining_cannot_skip_a_stage(exported, tmp_path):
    folder = saved(zoo.llama()[0], tmp_path / "llama")
    assert "between neighbours" in exported(folder, "--devices 3xcpu --microbatch 2 --split even", "torch-pipelining")
    stages = [{"device": at, "modules": [f"blocks.{at}"]} for at in range(2)]
    (tmp_path / "stages.json").write_text(json.dumps(stages))
    flags = f"--devices 2xcpu --microbatch 2 --stages {tmp_path / 'stages.json'}"
    assert "first stage only" in exported(f"{nets.__file__}:busy", flags, "torch-pipelining")
