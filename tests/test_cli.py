"""`plan` and `verify`, as a user meets them."""

import json
import os
import socket
import subprocess
import sys
from dataclasses import asdict

import pytest
import transformers
import zoo

from shardwright import Plan
from shardwright.cost.device_catalogue import cluster_of, kind_of

USER_MODEL = """
import os
import torch
from torch import nn
from shardwright.torch.runtime import parameter_collectives

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(50, 16)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Dropout(), nn.GELU()) for _ in range(4)))
        self.head = nn.Linear(16, 50)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.blocks(self.embed(tokens))
        return self.head(hidden + torch.randn_like(hidden))

def loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

def build():
    print("building")
    torch.seed()
    return Net(), {"tokens": torch.randint(50, (6, 7))}, loss

def with_batch_norm():
    return nn.Sequential(nn.Linear(4, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3)), torch.randn(8, 4)

def with_unreduced_tie():
    if "RANK" in os.environ:
        parameter_collectives.ParameterCollectives.run = lambda *_: None
    return build()

def with_rounding():
    # Only the reference loses the 0.0009, and only in float32.
    offset = 0 if "RANK" in os.environ else 2**14
    return nn.Linear(1, 1), torch.full((2, 1), 1.0009), lambda model, x: model(x + offset - offset).mean() + 100

def with_small_fault():
    model, example, _ = build()
    slip = 1 + 1e-3 * ("RANK" in os.environ)
    return model, example, lambda model, tokens: (value := loss(model, tokens)) * slip + value.detach() * (1 - slip)

def failing_on_rank_1():
    assert os.environ.get("RANK") != "1", "no luck"
    return build()

def huge():
    return nn.Sequential(*(nn.Linear(30_000, 30_000) for _ in range(20))), torch.ones(2, 30_000)

def odd_names():
    layers = nn.Sequential()
    layers.add_module("[red]", nn.Linear(2, 2))
    layers.add_module("a\\x1b[2J\\n", nn.Linear(2, 2))
    return layers, torch.ones(2, 2)

def broken():
    return 1 / 0
"""


def errors(stderr):
    """All but the progress lines, which a slow machine prints."""
    return [line for line in stderr.splitlines() if not line.startswith("shardwright: ")]


@pytest.fixture
def user_file(tmp_path):
    (tmp_path / "net.py").write_text(USER_MODEL)
    return tmp_path / "net.py"


@pytest.fixture
def gpt2(tmp_path):
    transformers.GPT2Config(
        vocab_size=67, n_embd=32, n_layer=4, n_head=4, architectures=["GPT2LMHeadModel"]
    ).save_pretrained(tmp_path / "gpt2")
    return tmp_path / "gpt2"


def test_help_imports_no_framework():
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "shardwright", "--help"], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0 and "verify" in done.stdout and "typer" in imported
    assert not imported & {"torch", "transformers", "jax", "numpy", "pydantic"}


def test_plan_prints_a_table_and_writes_the_same_json(cli, gpt2, tmp_path):
    code, out, _ = cli("plan", gpt2, "--devices", "2xcpu", "--pp", 2, "-o", tmp_path / "plan.json")
    assert code == 0 and "Gain over an even split" in out and "lm_head" in out
    code, out, _ = cli("plan", gpt2 / "config.json", "--devices", "2xCPU", "--pp", 2, "--json")
    printed, saved = json.loads(out), json.loads((tmp_path / "plan.json").read_text())
    assert printed["format"] == 1 and printed["stages"] == saved["stages"] and printed["estimate"] == saved["estimate"]
    assert printed["workload"]["batch"] == 16 and printed["model"]["config"]["n_layer"] == 4
    assert all("transformer.wte.weight" in printed["stages"][end]["parameters"] for end in (0, -1))


@pytest.mark.wide
def test_every_split_goes_through_the_same_simulator(cli, gpt2, tmp_path):
    def plan(*flags):
        return json.loads(
            cli("plan", gpt2, "--devices", "2xcpu", "--microbatch", 2, "--schedule", "1f1b", "--json", *flags)[1]
        )

    stages = [
        {"device": 0, "modules": ["transformer.wte", "transformer.h.0"]},
        {"device": 1, "modules": ["transformer.h.2"]},
    ]
    (tmp_path / "stages.json").write_text(json.dumps({"stages": stages}))
    best, even = plan(), plan("--split", "even")
    assert plan("--stages", tmp_path / "stages.json")["estimate"] == even["estimate"]
    assert best["estimate"]["step_s"] <= min(
        even["estimate"]["step_s"], plan("--split", "parameters")["estimate"]["step_s"]
    )
    assert (best["baselines"][0]["split"], best["baselines"][0]["step_s"]) == ("even", even["estimate"]["step_s"])


@pytest.mark.wide
def test_a_hub_id(cli):
    code, out, _ = cli(
        "plan", "google-t5/t5-small", "--devices", "2", "--seq", 32, "--target-seq", 8, "--microbatch", 2, "--json"
    )
    assert code == 0 and json.loads(out)["workload"] | {"seq": 32, "target_seq": 8} == json.loads(out)["workload"]


TEXT = {"vocab_size": 67, **zoo.LAYERS}


@pytest.mark.wide
@pytest.mark.parametrize(
    ("config", "loss"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"], **TEXT}, "model"),
        ({"model_type": "bert", "architectures": ["BertForSequenceClassification"], **TEXT}, "model"),
        ({"model_type": "bert", "architectures": ["BertForTokenClassification"], **TEXT}, "model"),
        ({"model_type": "bert", "architectures": ["BertForQuestionAnswering"], **TEXT}, "model"),
        ({"model_type": "llama", "_attn_implementation": "somebody/kernel", **TEXT}, "model"),
        ({"model_type": "vit", "architectures": ["ViTForImageClassification"], **zoo.LAYERS}, "model"),
        ({"model_type": "clip_text_model", "architectures": ["CLIPTextModel"], **TEXT}, "stand-in"),
        (lambda: zoo.t5()[0].config.to_dict() | {"architectures": ["T5WithLMHeadModel"]}, "model"),
        (lambda: zoo.whisper()[0].config.to_dict(), "model"),
        (lambda: json.loads(zoo.unet()[0].to_json_string()), "stand-in"),
    ],
)
def test_an_example_is_made_for_each_kind(cli, tmp_path, config, loss):
    (tmp_path / "any name").write_text(json.dumps(config() if callable(config) else config))
    code, out, err = cli(
        "plan", tmp_path / "any name", "--devices", "2xh100", "--batch", 2, "-o", tmp_path / "plan.json"
    )
    assert code == 0, err
    assert Plan.load(tmp_path / "plan.json").model.loss == loss
    assert ("stand-in" in out) == (loss == "stand-in")


def test_72_gigabytes_are_planned_without_being_allocated_and_do_not_fit(cli, user_file, tmp_path):
    code, out, _ = cli("plan", f"{user_file}:huge", "--devices", "2xrtx2080ti", "-o", tmp_path / "plan.json")
    assert code == 1 and all(words in " ".join(out.split()) for words in ("Does not fit", "of optimizer state"))
    assert not Plan.load(tmp_path / "plan.json").estimate.fits


def test_a_cluster_file_with_unequal_devices(cli, gpt2, tmp_path):
    cluster = asdict(cluster_of(1, "cpu"))
    slow = cluster["devices"][0] | {"name": "slow", "memory_bytes_per_s": 1e9}
    (tmp_path / "cluster.json").write_text(json.dumps(cluster | {"devices": [*cluster["devices"], slow]}))
    stages = json.loads(cli("plan", gpt2, "--devices", tmp_path / "cluster.json", "--json")[1])["stages"]
    held = [sum(len(stage["parameters"]) for stage in stages if stage["device"] == device) for device in (0, 1)]
    assert held[0] > 3 * held[1]


def test_gpus_are_recognised_by_their_names():
    assert kind_of("NVIDIA A100-SXM4-40GB", 40 * 2**30) == "a100-40gb"
    assert kind_of("NVIDIA GeForce RTX 2080 Ti", 11 * 2**30) == "rtx2080ti"
    assert kind_of("NVIDIA L40S", 45 * 2**30) == "l40s"


def test_names_stay_text(cli, user_file):
    out = cli("plan", f"{user_file}:odd_names", "--devices", "2xcpu", "--pp", 2)[1]
    assert "[red]" in out and r"a\x1b[2J\n" in out and "\x1b" not in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{gpt2} --devices 2xa1000", "Did you mean a100"),
        ("{gpt2} --devices lots", "COUNTxKIND"),
        ("{gpt2}", "--devices"),
        ("{gpt2} --devices 2xcpu --pp 3", "pp=3"),
        ("{gpt2} --devices 2xcpu --batch 0", "batch must be"),
        ("{gpt2} --devices 2xcpu --microbatch 99", "larger than"),
        ("{gpt2} --devices 2xcpu --schedule best", "1f1b or interleaved"),
        ("{gpt2} --devices 2xcpu --seq 5000", "1024 positions"),
        ("{gpt2} --devices 200xcpu --pp 200 --microbatch 1", "too few layers"),
        ("{gpt2} --devices 2xcpu --stages {gpt2}/config.json", "stages: Field required"),
        ("{gpt2}/missing.json --devices 2xcpu", "no such file"),
        ("{file} --devices 2xcpu", "which name"),
        ("{file}:biuld --devices 2xcpu", "Did you mean build"),
        ("{file}:broken --devices 2xcpu", "ZeroDivisionError"),
        ("{file}:with_batch_norm --devices 2xcpu", "--microbatch"),
    ],
)
def test_bad_input_gets_one_line(cli, gpt2, user_file, arguments, message):
    code, out, err = cli("plan", *arguments.format(gpt2=gpt2, file=user_file).split())
    assert (code, out) == (2, "")
    assert message in err and len(errors(err)) == 1


@pytest.mark.wide
def test_an_unreachable_hub(tmp_path):
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}",
            "HF_HOME": str(tmp_path),
        }
        command = [sys.executable, "-m", "shardwright", "plan", "some/model", "--devices", "2xcpu"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
    [message] = errors(done.stderr)
    assert done.returncode == 2 and "did not deliver" in message


@pytest.mark.wide
def test_verify_passes_on_a_users_model_with_dropout_and_noise(cli, user_file):
    code, out, err = cli(
        "verify", f"{user_file}:build", "--devices", "2xcpu", "--pp", 2, "--batch", 9, "--microbatch", 2, "--json"
    )
    assert code == 0, err
    result = json.loads(out)
    assert result["passed"] and result["worst_gradient"]["error"] < 1e-4
    assert result["step_s"]["measured"] > 0 and len(result["peak_bytes"]["measured"]) == 2


def test_verify_compares_a_mixing_model_with_accumulation(cli, user_file, tmp_path):
    flags = "--devices", "2xcpu", "--pp", 2, "--microbatch", 4, "--html", tmp_path / "page.html"
    code, out, _ = cli("verify", f"{user_file}:with_batch_norm", *flags)
    assert (tmp_path / "page.html").read_text().count("backward of microbatch 1, stage 1") >= 2  # predicted, measured
    assert code == 0 and all(word in out for word in ("PASSED", "stand-in", "accumulates", "predicted", "measured"))


@pytest.mark.wide
def test_verify_fails_on_an_unreduced_tied_gradient(cli, user_file):
    code, out, _ = cli("verify", f"{user_file}:with_unreduced_tie", "--devices", "2xcpu", "--split", "even")
    assert code == 1 and "FAILED" in out and "in embed.weight" in out


def test_verify_reports_the_rank_that_failed(cli, user_file):
    code, _, err = cli("verify", f"{user_file}:failing_on_rank_1", "--devices", "2xcpu")
    assert code == 1 and "Rank 1 failed" in err and "no luck" in err and "Traceback" not in err


def test_verify_refuses_a_plan_for_something_else(cli, gpt2, user_file, tmp_path):
    plan = tmp_path / "plan.json"
    cli("plan", gpt2, "--devices", "2xcpu", "--batch", 2, "-o", plan)
    for arguments, message in [
        ((f"{user_file}:build",), "another model"),
        ((gpt2, "--devices", "3xcpu"), "for 2 processes"),
        ((gpt2, "--batch", 4), "differs from the plan"),
    ]:
        code, _, err = cli("verify", *arguments, "--plan", plan)
        assert code == 2 and message in err


def test_a_config_that_says_untied_is_built_untied(cli, tmp_path):
    """As Flan-T5's does. Its class ties anyway, and `from_pretrained` unties, so a plan would fit neither's user."""
    config = {"model_type": "t5", "vocab_size": 32, "d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    values = []
    for tied in True, False:
        (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": tied}))
        values.append(json.loads(cli("inspect", tmp_path / "config.json", "--json")[1])["values"])
    assert values[1] - values[0] == 32 * 8


@pytest.mark.wide
def test_verify_tells_rounding_from_a_small_fault(cli, user_file):
    code, out, _ = cli("verify", f"{user_file}:with_rounding", "--devices", "1xcpu")
    assert code == 0 and "or rounding" in " ".join(out.split()) and "against float64, is 9.0e-04" in out
    code, out, _ = cli("verify", f"{user_file}:with_small_fault", "--devices", "1xcpu", "--json")
    found = json.loads(out)
    assert code == 1 and found["rounding"] < 1e-5 < 9e-4 < found["worst_gradient"]["error"] < 2e-3
