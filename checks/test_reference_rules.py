"""`check` on the reference rules."""

import json

import pytest

import shardwright
from shardwright import Rules
from shardwright.sharding.specs_to_rules import fold_specs


def hit(check, code):
    return [name for finding in check.findings if finding.code == code for name in finding.tensors]


def test_t5_rules_are_clean_on_t5_base(data):
    check = shardwright.check(data / "shapes/t5-base.flax.json", data / "rules/t5.window.json", "model=4")
    assert (check.findings, check.bytes_per_device) == ((), 223_048_704)


def test_t5_rules_miss_flan_t5s_gated_layers(data):
    check = shardwright.check(data / "shapes/flan-t5-base.flax.json", data / "rules/t5.window.json", "model=4")
    assert len(hit(check, "unmatched")) == 49
    assert [finding.code for finding in check.findings if finding.code != "unmatched"] == ["dead-rule"]


@pytest.mark.parametrize("file", ["clip-text.specs.json", "clip-text.nested-specs.json"])
def test_clip_specs_cover_clip_but_not_openclip(data, file):
    clip = shardwright.check(data / "shapes/clip-l-text.flax.json", data / "rules" / file, "mp=4")
    assert (clip.findings, len(clip.specs)) == ((), 196)
    openclip = shardwright.check(data / "shapes/openclip-bigg-text.flax.json", data / "rules" / file, "mp=4")
    assert len(hit(openclip, "unmatched")) == 321


@pytest.mark.parametrize(("file", "count"), [("clip-text.specs.json", 196), ("sdxl-unet.specs.json", 1680)])
def test_specs_fold_into_a_few_rules(data, file, count):
    specs = dict(Rules.load(data / "rules" / file).rules)
    rules = fold_specs(specs)
    assert len(specs) == count and len(rules) <= 10
    assert shardwright.check({name: (8,) * len(spec) for name, spec in specs.items()}, rules, "mp=4").specs == specs


def test_maxtexts_specs_are_reproduced(data):
    resolved = json.loads((data / "rules/maxtext-qwen3.resolved.json").read_text())
    axes, rules = data / "rules/maxtext-qwen3.logical-axes.json", data / "rules/maxtext.logical-rules.json"
    check = shardwright.check(axes, rules, resolved[".step"]["mesh"]["shape"])
    assert check.ok
    assert json.loads(json.dumps(check.specs)) == {name: leaf["partition_spec"] for name, leaf in resolved.items()}


def test_a_matrix_spec_on_gpt2s_kernels_is_a_rank_fault(data):
    rules = [(("c_fc", "w"), (None, "mp")), ((".*",), None)]
    check = shardwright.check(data / "tensorflow/gpt2-1558m", rules, "mp=4")
    assert sorted(hit(check, "rank")) == sorted(f"model/h{layer}/mlp/c_fc/w" for layer in range(48))
