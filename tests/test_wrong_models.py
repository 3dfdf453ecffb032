"""What people give in place of a model's config. Each is refused with its own cause."""

import json
import re
import subprocess
import sys

import pytest
from local_hub import LocalHub

GGUF = b"GGUF\x03\0\0\0" + bytes(24)
OPTIONS = {
    "plan": ["--devices", "2xcpu"],
    "verify": ["--devices", "2xcpu"],
    "inspect": [],
    "shard": ["--mesh", "fsdp=2"],
    "convert": ["out.safetensors"],
}
FILES = {
    "x.gguf": (GGUF, "GGUF format.*the model that it was made from"),
    "x.onnx": (b"\x08\x07\x12\x07pytorch", "ONNX format"),
    "config.json": ({"architectures": ["LlamaForCausalLM"], "hidden_size": 64}, "has no 'model_type'.*Add it"),
    "adapter_config.json": ({"peft_type": "LORA", "r": 8, "base_model_name_or_path": "a/b"}, "adapter.*a/b.*--lora 8"),
    "params.json": ({"dim": 64, "n_layers": 2, "vocab_size": -1}, "Mistral's params.json.*transformers version"),
    "model_index.json": (
        {"_class_name": "FluxPipeline", "vae": ["diffusers", "A"], "transformer": ["diffusers", "B"]},
        "pipeline of several models.*transformer/config.json",
    ),
}


def put(folder, name, content):
    (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder / name


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with LocalHub(tmp_path, monkeypatch) as server:
        yield server


@pytest.fixture
def refused(cli):
    def refused(verb, source, message):
        code, out, err = cli(verb, source, *OPTIONS[verb])
        assert (code, out, err.count("\n")) == (2, "", 1) and re.search(message, err), (verb, source, err)

    return refused


@pytest.mark.parametrize("name", FILES)
def test_a_file_a_folder_and_a_repository_name_the_same_cause(refused, hub, name):
    content, message = FILES[name]
    for source in put(hub.folder, name, content), hub.folder, "someone/model":
        for verb in OPTIONS:
            if not (verb == "convert" and source == "someone/model" and name.endswith(".json")):  # it lacks weights
                refused(verb, source, message)


def test_gguf_files_with_a_stub_of_a_config_are_not_planned_at_default_sizes(refused, hub):
    put(hub.folder, "x.Q4_K_M.gguf", GGUF)
    put(hub.folder, "config.json", {"model_type": "llama"})
    for source in hub.folder, "someone/model":
        refused("plan", source, "only in GGUF format")
        refused("inspect", source, "only in GGUF format")


def test_other_files_given_to_plan(refused, hub):
    refused("plan", "absent.gguf", "no such file")
    refused("plan", hub.folder, "has no config.json")
    refused("plan", put(hub.folder, "sha256-0a", GGUF), "GGUF format")
    refused("plan", put(hub.folder, "base.yml", b"steps: 1"), "is YAML")
    refused("plan", put(hub.folder, "generation_config.json", {"top_k": 5}), "is not a model's config")
    refused("plan", weights := put(hub.folder, "model.safetensors", bytes(16)), "is a checkpoint.*its Hub id")
    refused("plan", put(hub.folder, "config.json", {"model_type": "Llama"}), "no model type.*Did you mean llama")
    refused("plan", weights, r"is a checkpoint.*published/config\.json")


def test_the_refusal_does_not_wait_for_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "shardwright", "plan", put(tmp_path, "x.gguf", GGUF)]
    err = subprocess.run([*command, "--devices", "2"], capture_output=True, text=True).stderr
    assert "GGUF format" in err and not re.search(r"\| +torch$", err, re.MULTILINE)
