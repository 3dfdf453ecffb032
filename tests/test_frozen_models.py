"""A teacher or a reference that the loss calls is placed and sharded like the model, and is not saved."""

import copy
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from oracle import assert_close, assert_same_step, planned_once, split_and_twin
from safetensors.torch import load_file
from test_opaque_models import experts_in_a_loop, text
from test_preference_losses import llama
from torch import nn
from torch.distributed.tensor import DTensor

import shardwright.torch as swt
from shardwright import InputError
from shardwright.torch.frozen_models import find_frozen_models


def distilling(teacher):
    def loss(model, labels, **inputs):
        wanted = teacher(**inputs).logits.softmax(-1)
        return -(wanted * model(**inputs).logits.log_softmax(-1)).sum(-1).mean()

    return loss


def mlp(seed, width=4):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 4))


def frozen(model):
    return model.eval().requires_grad_(False)


def imitation(model, x, teacher):
    return (model(x) - teacher(x)).square().mean()


def share_held(model):
    local = (each.to_local() if isinstance(each, DTensor) else each for each in model.parameters() if not each.is_meta)
    return sum(each.numel() for each in local) / sum(each.numel() for each in model.parameters())


def distil(pins, has_opaque_calls=False):
    torch.manual_seed(1)
    teacher = frozen(experts_in_a_loop() if has_opaque_calls else llama(1))
    whole_teacher, batch = copy.deepcopy(teacher), text()
    split, twin = split_and_twin(llama(), batch, distilling(teacher), **pins)
    assert list(split.plan.model.frozen) == ["frozen:teacher"]
    assert bool(split.plan.model.opaque) == has_opaque_calls
    assert_same_step(split, twin, batch, distilling(whole_teacher))
    assert_close(teacher(**batch).logits, whole_teacher(**batch).logits)
    assert_close(split.predict(**batch)["logits"], twin(**batch).logits)
    assert not teacher.training
    return share_held(teacher)


@pytest.mark.wide
@pytest.mark.parametrize("pins", [{"pp": 2, "microbatch": 2}, {"dp": 2, "state": "fully-sharded"}, {"tp": 2}], ids=str)
def test_a_teacher_is_split_like_the_model(workers, pins):
    shares = workers.run(2, distil, pins)
    assert min(shares) < 0.7 and sum(shares) < 1.4


@pytest.mark.wide
def test_a_teacher_with_opaque_calls(workers):
    assert max(workers.run(2, distil, {"dp": 2, "state": "fully-sharded"}, True)) < 0.6


def save_and_load(folder):
    """Only rank 1 has the teacher's weights."""
    batch, teacher = {"x": torch.randn(4, 4, generator=torch.Generator().manual_seed(0))}, frozen(mlp(1, width=64))
    loss = partial(imitation, teacher=teacher if dist.get_rank() else teacher.to("meta"))
    split, twin = split_and_twin(mlp(0), batch, loss, dp=2, state="fully-sharded")
    assert_same_step(split, twin, batch, partial(imitation, teacher=frozen(mlp(1, width=64))))
    assert [name for name, _ in split.named_parameters()] == [name for name, _ in twin.named_parameters()]
    split.save_checkpoint(folder / "checkpoint", torch.optim.SGD(split.parameters()))
    alone, _ = split_and_twin(mlp(2), batch, lambda model, x: model(x).mean())
    alone.load_checkpoint(folder / "checkpoint")
    assert_close(alone.predict(batch["x"]), twin(batch["x"]))
    again = swt.parallelize(mlp(0), planned_once(mlp(0), batch, loss=loss, pp=2), loss=loss)
    assert_close(again.evaluate(**batch), imitation(twin, batch["x"], loss.keywords["teacher"]))


def test_a_teacher_is_not_saved(workers, tmp_path):
    workers.run(2, save_and_load, tmp_path)
    files = [file for file in tmp_path.rglob("*") if file.is_file()]
    assert files and not any(b"frozen:" in file.read_bytes() for file in files)


class Imitation(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.teachers = frozen(nn.ModuleList([mlp(1), mlp(2)]))
        self.teachers[0][0].weight = frozen(model[0]).weight

    def forward(self, model, x):
        return sum(imitation(model, x, teacher) for teacher in self.teachers)


def share_a_weight(folder):
    model, batch = mlp(0), {"x": torch.linspace(0, 1, 16).view(4, 4)}
    loss, original = Imitation(model), model[0].weight
    split, twin = split_and_twin(model, batch, loss, dp=2, state="fully-sharded")
    assert list(split.plan.model.frozen) == ["frozen:teachers", "frozen:teachers~2"]
    assert_same_step(split, twin, batch, whole := Imitation(twin))
    assert_close(loss.teachers[0](batch["x"]), whole.teachers[0](batch["x"]))
    with pytest.raises(InputError, match="was sharded in parallelize"):
        original.sum()
    split.save_pretrained(folder)


def test_teachers_in_a_module_that_share_a_weight_with_the_model(workers, tmp_path):
    workers.run(2, share_a_weight, tmp_path)
    assert {name for file in tmp_path.glob("*.safetensors") for name in load_file(file)} == set(mlp(0).state_dict())


def test_the_plan_counts_only_a_part_of_it():
    with torch.device("meta"):
        model, teacher = mlp(0), nn.Sequential(*(mlp(1, width=2**16) for _ in range(8)))

    def loss(model, x):
        return (model(x) - teacher(x).detach()).square().mean()

    def weight_bytes():
        plan = swt.plan(model, torch.ones(4, 4), devices="4xcpu", dp=4, state="fully-sharded", loss=loss)
        return plan.estimate.devices[0].weight_bytes

    whole = weight_bytes()
    frozen(teacher)
    assert weight_bytes() < 0.3 * whole


class Distiller:
    def __init__(self):
        self.models = {"reference": frozen(mlp(1))}
        self.average, self.unmentioned, self.critic = frozen(mlp(2)), frozen(mlp(3)), mlp(4)
        self.is_late = False

    @property
    def teacher(self):
        return self.models["reference"]

    def loss(self, model, x):
        target = self.average(x) if self.is_late else self.teacher(x)
        return (model(x) - target - self.critic(x).detach()).square().mean()


def test_only_frozen_models_that_are_called_are_placed():
    distiller, model, batch = Distiller(), mlp(0), {"x": torch.ones(4, 4)}
    assert set(find_frozen_models(model, distiller.loss)) == {"frozen:average", "frozen:reference"}
    split, twin = split_and_twin(model, batch, distiller.loss)
    assert list(split.plan.model.frozen) == ["frozen:reference"]
    for distiller.is_late in False, True:
        assert_same_step(split, twin, batch, distiller.loss)


def test_a_frozen_part_of_the_model_is_no_teacher():
    model = mlp(0)
    state = SimpleNamespace(first=frozen(model[0]), sharing=nn.Sequential(model[0]))
    assert not find_frozen_models(model, lambda model, x: state.first(x) + state.sharing(x))


@pytest.mark.parametrize(
    ("teacher", "message"),
    [(mlp(1, width=5), "places the frozen model `teacher`"), (mlp(1).to("meta"), "frozen:teacher is on the meta")],
)
def test_another_teacher_than_the_plans_is_refused(teacher, message):
    plan = planned_once(mlp(0), {"x": torch.ones(4, 4)}, loss=partial(imitation, teacher=frozen(mlp(1))))
    with pytest.raises(InputError, match=message):
        swt.parallelize(mlp(0), plan, loss=partial(imitation, teacher=frozen(teacher)))


@pytest.mark.wide
def test_on_the_command_line(cli, tmp_path):
    (tmp_path / "net.py").write_text(
        "import torch\n"
        "def build():\n"
        "    torch.seed()\n"
        "    model, teacher = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4).requires_grad_(False)\n"
        "    return model, torch.ones(4, 4), lambda model, x: (model(x) - teacher(x)).square().mean()\n"
    )
    source, plan = f"{tmp_path}/net.py:build", tmp_path / "plan.json"
    code, out, _ = cli("plan", source, "--devices", "2xcpu", "--dp", 2, "--state", "fully-sharded", "-o", plan)
    assert code == 0 and "The loss calls frozen:teacher" in out
    assert cli("verify", source, "--plan", plan)[0] == 0
    assert cli("verify", source, "--plan", plan, "--dry-run", 1)[0] == 0
    assert "also has frozen:teacher" in cli("export", plan, "--to", "python")[2]
