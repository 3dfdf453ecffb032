import json
import os
import pickle
from dataclasses import replace

import pytest
import torch
from torch import nn

import shardwright.torch as swt
from shardwright import InputError, Plan
from shardwright.core.names import fold


@pytest.fixture(scope="module")
def plan():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    return swt.plan(model, {"input": torch.ones(4, 4)}, devices="2xa100", pp=2)


def test_a_plan_survives_its_file_and_pickle(plan, tmp_path):
    plan.save(tmp_path / "plan.json")
    assert Plan.load(tmp_path / "plan.json") == plan == pickle.loads(pickle.dumps(plan))


def test_a_new_plan_draws_itself_in_a_notebook(plan):
    assert isinstance(plan, Plan) and "<svg" in replace(plan)._repr_html_()


def test_a_plan_prints_as_a_summary(plan):
    assert str(plan) == repr(plan) and len(repr(plan)) < 200
    assert all(words in repr(plan) for words in ("'Sequential' on '2xa100-80gb': pp=2", "Predicted", "It fits"))
    assert "stale" in repr(replace(plan, seal=""))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows(plan, tmp_path, encoding):
    (tmp_path / "plan.json").write_text(plan.to_json(), encoding=encoding, newline="\r\n")
    assert Plan.load(tmp_path / "plan.json") == plan


def test_a_plan_whose_whole_numbers_were_given_a_point(plan, tmp_path):
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(plan.to_json(), parse_int=float)))
    assert Plan.load(tmp_path / "plan.json") == plan


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: "", "empty"),
        (lambda text: text[:200], r"line \d+, column \d+"),
        (lambda text: "[]", "not a plan"),
        (lambda text: "[" * 100_000, "limit of 64"),
        (lambda text: "[" * 70 + "]" * 70, "limit of 64"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "Upgrade"),
        (lambda text: text.replace('"format": 1', '"format": 1, "format": 1'), "twice"),
        (lambda text: text.replace('"device": 1', '"device": 5'), "devices 0 to 1"),
        (lambda text: json.dumps(json.loads(text) | {"microbatch": 0}), "microbatch must be"),
        (lambda text: json.dumps(json.loads(text) | {"schedule": "fast"}), "schedule: Input should be"),
    ],
)
def test_a_damaged_plan_is_explained(plan, tmp_path, damage, message):
    (tmp_path / "plan.json").write_text(damage(plan.to_json()))
    with pytest.raises(InputError, match=message):
        Plan.load(tmp_path / "plan.json")


def test_a_failed_save_leaves_the_old_file(plan, tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "plan.json").write_text("old")
    monkeypatch.setattr(os, "fsync", disk_full)
    with pytest.raises(InputError, match="No space"):
        plan.save(tmp_path / "plan.json")
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"plan.json": "old"}


def test_folding():
    names = [f"h.{block}.fc{part}" for block in (0, 1, 2, 10) for part in (1, 2)]
    assert fold(["embed", *names, "h.3.fc1"]) == ["embed", "h.{0..2,10}.fc{1..2}", "h.3.fc1"]
