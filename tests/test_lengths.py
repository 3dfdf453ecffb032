"""Real lengths: reading them, sampling them, and the example batch that they make."""

import json
import random
from dataclasses import replace
from statistics import fmean

import numpy as np
import peft
import pytest
import torch
import transformers
import zoo
from torch import nn

import shardwright.torch as swt
from shardwright import InputError, Plan
from shardwright.core.workload import Workload
from shardwright.formats.lengths import read_lengths
from shardwright.torch.models.example_batches import Example
from shardwright.torch.models.example_lengths import with_lengths
from shardwright.torch.models.length_sample import sample_lengths
from shardwright.torch.models.loading import load_planned, load_with_weights

ROWS = ((12, 3), (4, 7), (9, 11))
CLEAN = "prompt_tokens,answer_tokens\n12,3\n4,7\n9,11\n"
OWN_MODEL = """
import zoo

def build():
    model, batch, _ = zoo.gpt2()
    return model, batch(6, 5)
"""


def saved(folder, text):
    path = folder / "lengths.csv"
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        "2024 lengths, by tokenizer\n\n" + CLEAN.replace("\n", "\n,\n\n"),
        "Prompt Tokens;ANSWER_TOKENS\n12,0;3.0\n4;7\n9;1.1e+01",
        ',answer_tokens,text, "prompt_tokens"\n0,3,"a,\nb", "12"\n1,7,c,4\n2,11,d,9,\n',
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, text):
    assert read_lengths(saved(tmp_path, text)) == ROWS


@pytest.mark.parametrize("text", ["15\n11\n", "My data\n\nn_tokens\n15\n\n11.0", "id;Length\n1;15\n2;11\n"])
def test_totals_are_answers(tmp_path, text):
    assert read_lengths(saved(tmp_path, text)) == ((0, 15), (0, 11))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ufeff", "no lengths"),
        ("prompt_tokens,answer_tokens\n", "no lengths"),
        ("12,3\n4,7\n", "line 1: 2 columns.*header"),
        ("input;output\n12;3\n", "line 2: 2 columns.*header"),
        ("prompt_tokens,reply\n12,3\n", "line 1: no column is named answer_tokens"),
        ("prompt_tokens,answer_tokens,answer_tokens\n1,2,3\n", "more than one column"),
        ("-5\n7\n", "line 1: .*'-5'"),
        (CLEAN + "4.5,1\n", "line 5: .*'4.5'"),
        (CLEAN + "4\n", "line 5: .*''"),
        (CLEAN + "1.000,1\n", "line 5: .*thousands"),
        (CLEAN + "1,200,1\n", "line 5: 3 columns"),
        (CLEAN + "0,0\n", "line 5: .*not 0"),
        (CLEAN + "1,2000000\n", "line 5: .*1,048,576"),
        (CLEAN + "1,1\n26,22\n", "line 6: .*sum"),
        (CLEAN + '"1,1\n', "line 5: not CSV"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read_lengths(saved(tmp_path, text))


def test_python_gives_pairs_or_totals(monkeypatch):
    assert read_lengths(ROWS) == read_lengths(np.array(ROWS)) == read_lengths(torch.tensor(ROWS)) == ROWS
    assert read_lengths(iter([3, 4])) == ((0, 3), (0, 4))
    monkeypatch.setattr("shardwright.formats.lengths.MAX_ROWS", 2)
    for bad in [], [(1, 2, 3)], [-1], [True], {3: 4}, 5, ROWS:
        with pytest.raises(InputError, match="lengths"):
            read_lengths(bad)


def long_tailed(rows):
    draw = random.Random(rows).lognormvariate
    return tuple((1 + int(draw(4, 0.8)), 1 + int(draw(4, 1))) for _ in range(rows))


@pytest.mark.parametrize("rows", [64, 65, 250, 5000])
@pytest.mark.parametrize("encoder_decoder", [False, True])
def test_the_sample_keeps_the_mean_and_the_longest(rows, encoder_decoder):
    lengths = long_tailed(rows)
    sample = sample_lengths(lengths, None, None, encoder_decoder)
    assert len(sample) == 64 and set(sample) <= set(lengths)
    assert sample == sample_lengths(lengths[::-1], None, None, encoder_decoder)
    assert sample == sample_lengths(sample, None, None, encoder_decoder)
    assert np.mean(sample, 0) == pytest.approx(np.mean(lengths, 0), rel=0.03)
    if encoder_decoder:
        assert (np.max(sample, 0) == np.max(lengths, 0)).all()
    else:
        assert max(map(sum, sample)) == max(map(sum, lengths))
    tolerance = 0.2 if rows < 1000 else 0.4  # the longest of many rows holds much of the sample's tokens
    for first in range(4, 64):
        assert fmean(map(sum, sample[:first])) == pytest.approx(fmean(map(sum, lengths)), rel=tolerance)


def test_an_outlier_is_truncated_before_sampling_or_warned_of():
    lengths = (*long_tailed(1000), (50_000, 9))
    truncated = [min(sum(row), 256) for row in lengths]
    assert fmean(map(sum, sample_lengths(lengths, 256, None, False))) == pytest.approx(fmean(truncated), rel=0.01)
    with pytest.warns(UserWarning, match="50,009 tokens"):
        sample_lengths(lengths, None, None, False)


def counts(batch, workload):
    """For each row's lengths, its tokens under the mask and its labels."""
    labels = (batch["labels"] != -100).view(len(workload.lengths), -1).sum(1).tolist()
    return dict(zip(workload.lengths, zip(batch["attention_mask"].sum(1).tolist(), labels, strict=True), strict=True))


def bert(task):
    return getattr(transformers, f"BertFor{task}")(transformers.BertConfig(vocab_size=zoo.VOCABULARY, **zoo.LAYERS))


@pytest.mark.parametrize(
    ("build", "limits", "expected"),
    [
        (lambda: zoo.gpt2()[0], {}, {(12, 3): (15, 3), (4, 7): (11, 7), (9, 11): (20, 11)}),
        (lambda: zoo.gpt2()[0], {"seq": 11}, {(11, 0): (11, 0), (4, 7): (11, 7), (9, 2): (11, 2)}),
        (lambda: zoo.t5()[0], {"seq": 10, "target_seq": 8}, {(10, 3): (10, 3), (4, 7): (4, 7), (9, 8): (9, 8)}),
        (lambda: bert("MaskedLM"), {"seq": 99}, {(12, 3): (15, 3), (4, 7): (11, 2), (9, 11): (20, 3)}),
        (lambda: bert("TokenClassification"), {}, {(12, 3): (15, 15), (4, 7): (11, 11), (9, 11): (20, 20)}),
        (lambda: bert("SequenceClassification"), {}, {(12, 3): (15, 1), (4, 7): (11, 1), (9, 11): (20, 1)}),
    ],
)
def test_each_kind_of_model_gets_its_mask_and_labels(build, limits, expected):
    model = build()
    batch, workload = with_lengths(model, Example(model, 2, None, None).batch, Workload(8, **limits), ROWS)
    assert counts(batch, workload) == expected
    assert workload.seq == batch["input_ids"].shape[1] == max(tokens for tokens, _ in expected.values())
    assert model(**batch).loss.isfinite()


def test_the_kind_is_seen_through_peft():
    model = peft.get_peft_model(bert("MaskedLM"), peft.LoraConfig(target_modules=["query"]))
    assert counts(*with_lengths(model, zoo.language(3, 4), Workload(8), ((0, 20),))) == {(0, 20): (20, 3)}


def test_an_own_example_keeps_its_keys_and_its_real_tokens():
    example = {
        "input_ids": torch.tensor([[0, 5, 6]]),
        "attention_mask": torch.tensor([[False, True, True]]),
        "labels": torch.tensor([[-100, -100, 6]]),
        "position_ids": torch.tensor([[0, 0, 1]]),
        "weights": torch.tensor([[0.0, 0.5, 2.0]]),
        "reward": torch.tensor([3.0]),
        "use_cache": False,
    }
    batch, _ = with_lengths(nn.Identity(), example, Workload(8), ((1, 1), (2, 3)))
    assert batch.pop("use_cache") is False and all(batch[name].dtype == example[name].dtype for name in batch)
    assert {name: tensor.tolist() for name, tensor in batch.items()} == {
        "input_ids": [[5, 6, 0, 0, 0], [5, 6, 5, 6, 5]],
        "attention_mask": [[True, True, False, False, False], [True] * 5],
        "labels": [[-100, 6, -100, -100, -100], [-100, -100, 5, 6, 5]],
        "position_ids": [[0, 1, 2, 3, 4]] * 2,
        "weights": [[0.5, 2, 0, 0, 0], [0.5, 2, 0.5, 2, 0.5]],
        "reward": [3, 3],
    }


@pytest.mark.parametrize(
    ("family", "change", "options", "message"),
    [
        (zoo.gpt2, {"input_ids": torch.ones(2, 2, 5).long()}, {}, "no input_ids.*real rows"),
        (zoo.gpt2, {"attention_mask": torch.ones(2, 1, 5, 5)}, {}, "attention_mask has the shape.*real rows"),
        (zoo.gpt2, {"labels": torch.ones(2, 4).long()}, {}, "labels has the shape.*real rows"),
        (zoo.gpt2, {"more": [torch.ones(2, 5)]}, {}, "more is a list.*real rows"),
        (zoo.gpt2, {}, {"lengths": [40]}, "32 positions.*--seq 32"),
        (zoo.gpt2, {}, {"seq": 4}, "No example has an answer"),
        (zoo.gpt2, {}, {"lengths": None, "seq": 4}, "truncate lengths="),
        (zoo.t5, {}, {"lengths": [4, 5]}, "needs prompt_tokens and answer_tokens"),
    ],
)
def test_what_cannot_take_the_lengths_is_refused(family, change, options, message):
    model, batch, _ = family()
    with pytest.raises(InputError, match=message):
        swt.plan(model, batch(2, 5) | change, devices="1xcpu", **{"lengths": ROWS} | options)


def test_a_model_without_text_is_refused(cli, tmp_path):
    transformers.ViTConfig(image_size=32, **zoo.LAYERS).save_pretrained(tmp_path)
    code, _, err = cli("plan", tmp_path, "--devices", "1xcpu", "--lengths", saved(tmp_path, CLEAN))
    assert code == 2 and "takes none" in err


def test_python_plans_for_the_lengths_and_keeps_the_examples_batch(tmp_path):
    model, batch, _ = zoo.gpt2()
    plan = swt.plan(model, batch(6, 5), devices="1xcpu", lengths=saved(tmp_path, CLEAN))
    assert (plan.workload.batch, plan.workload.seq, sorted(plan.workload.lengths)) == (6, 20, sorted(ROWS))
    with pytest.raises(InputError, match="1 to 64 examples"):
        replace(plan.workload, lengths=((-1, 4),))


@pytest.mark.wide
@pytest.mark.parametrize("own", [False, True])
def test_a_plan_rebuilds_its_example_without_the_file(cli, tmp_path, own):
    zoo.gpt2()[0].config.save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text(OWN_MODEL)
    source, path = f"{tmp_path / 'own.py'}:build" if own else str(tmp_path), tmp_path / "plan.json"
    flags = "--lengths", saved(tmp_path, CLEAN + "".join(f"{n % 9},{1 + n % 7}\n" for n in range(99))), "--seq", 30
    assert cli("plan", source, "--devices", "1xcpu", *flags, "-o", flags[1])[0] == 2
    assert cli("plan", source, "--devices", "1xcpu", *flags, "-o", path)[0] == 0
    plan = Plan.load(path)
    assert not plan.edits and (plan.workload.batch, plan.workload.seq) == (6 if own else 8, 20)
    assert cli("verify", source, "--plan", path, *flags, "--dry-run", 0)[0] == 0
    code, _, err = cli("verify", source, "--plan", path, "--lengths", saved(tmp_path, CLEAN))
    assert code == 2 and "differs from the plan" in err

    planned, verified = load_planned(plan, source if own else None), load_with_weights(source, plan)
    assert counts(planned.example, plan.workload) == {row: (sum(row), row[1]) for row in plan.workload.lengths}
    assert not verified.padding and torch.equal(planned.example["labels"] < 0, verified.example["labels"] < 0)
    edited = json.loads(path.read_text())
    path.write_text(json.dumps(edited | {"workload": edited["workload"] | {"batch": 24}}))
    code, out, _ = cli("show", path, "--model", source, "--json")
    assert code == 0 and json.loads(out)["workload"]["lengths"] == edited["workload"]["lengths"]


@pytest.mark.wide
def test_verify_compares_on_the_lengths(cli, tmp_path):
    zoo.t5()[0].config.save_pretrained(tmp_path)
    code, out, _ = cli("verify", tmp_path, "--devices", "2xcpu", "--pp", 2, "--lengths", saved(tmp_path, CLEAN))
    assert code == 0 and "of 12/11 tokens" in out
