"""`make test-wheel test-git`: each extra, alone in a new environment, does its jobs and names what the others need."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from pages import ROOT
from safetensors.numpy import save_file

CONFIG = {"model_type": "gpt2", "n_embd": 32, "n_head": 2, "n_layer": 2, "vocab_size": 64}
CONFIG |= {"bos_token_id": 0, "eos_token_id": 0}
IN_JAX = """
import jax, numpy as np
from flax import linen
import shardwright.jax as swj

jax.config.update("jax_num_cpu_devices", 2)
model, x = linen.Sequential([linen.Dense(1024), linen.relu, linen.Dense(256)]), np.ones((4, 256), "float32")
params = model.init(jax.random.key(0), x)
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("model",))
rules = swj.derive(lambda params, x: (model.apply(params, x) ** 2).mean(), params, x, mesh=mesh)
kernel = jax.device_put(params, swj.shardings(params, rules, mesh))["params"]["layers_0"]["kernel"]
print(kernel.addressable_shards[0].data.shape)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl")).as_uri()


@pytest.fixture(scope="module")
def git():
    """What is committed. After a name, the pip that comes with Python 3.11 takes a git URL only if it has a host."""
    return ROOT.as_uri().replace("file://", "git+file://localhost")


@pytest.mark.parametrize("extra", ["", "torch", "jax"], ids=["bare", "torch", "jax"])
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_install(origin, extra, request, tmp_path):
    def run(program, *arguments, exits=0):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        command = [tmp_path / "venv" / "bin" / program, *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == exits, done.stderr
        return done.stderr if exits else done.stdout

    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    requirement = f"shardwright[{extra}] @ {request.getfixturevalue(origin)}"
    run("pip", "install", "--quiet", "--no-compile", "--constraint", ROOT / "constraints.txt", requirement)
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    save_file({"dense.weight": np.ones((2048, 1024), "float32")}, tmp_path / "in.safetensors")

    assert "verify" in run("shardwright", "--help")
    assert json.loads(run("shardwright", "inspect", "in.safetensors", "--json"))["values"] == 2**21
    run("shardwright", "convert", "in.safetensors", "out.safetensors")
    run("shardwright", "shard", "out.safetensors", "--mesh", "fsdp=4", "-o", "rules.json")
    checked = run("shardwright", "check", "out.safetensors", "--rules", "rules.json", "--mesh", "fsdp=4", "--json")
    assert json.loads(checked)["bytes_per_device"] == 2**21

    plan = "shardwright", "plan", "config.json", "--devices", "2xcpu", "--pp", "2", "--seq", "8", "-o", "plan.json"
    if extra == "torch":
        run(*plan)
        assert "PASSED" in run("shardwright", "verify", "config.json", "--plan", "plan.json")
        run("shardwright", "export", "plan.json", "--to", "python", "-o", "stages.py")
        run("python", "-c", "import stages")
    else:
        [line] = run(*plan, exits=2).splitlines()
        assert "pip install 'shardwright[torch]'" in line
        assert "shardwright[torch]" in run("python", "-c", "import shardwright.torch", exits=1)
        planned = [sys.executable, "-m", *plan]  # a plan made elsewhere opens anywhere
        subprocess.run(planned, cwd=tmp_path, check=True, capture_output=True)
    run("shardwright", "show", "plan.json", "--html", "plan.html")
    assert "<svg" in (tmp_path / "plan.html").read_text(encoding="utf-8")

    if extra == "jax":
        assert run("python", "-c", IN_JAX) == "(256, 512)\n"
    else:
        assert "shardwright[jax]" in run("python", "-c", "import shardwright.jax", exits=1)
