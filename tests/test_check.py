"""Each finding of `check`, that following its advice clears it, and the bytes on each device."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardwright
from shardwright import Rules
from shardwright.core.param_tree import ParamTree, Tensor
from shardwright.sharding import regex_timeout

LAYERS = {f"h{layer}/mlp/w": (8, 24) for layer in range(12)}


def check(shapes, rules, mesh="model=4", match="window", **options):
    return shardwright.check(shapes, Rules.of(rules, match), mesh, **options)


def only(code, *arguments, **options):
    (finding,) = check(*arguments, **options).findings
    assert finding.code == code
    return finding


def advice(finding, after):
    """The JSON that the message offers after those words."""
    return json.JSONDecoder().raw_decode(finding.message.split(after)[-1].lstrip())[0]


@pytest.mark.parametrize(("match", "rule"), [("window", [["b"], None]), ("search", ["b$", None])])
def test_unmatched(match, rule):
    shapes = LAYERS | {"b": (8,)}
    finding = only("unmatched", shapes, [rule], match=match)
    assert (finding.severity, finding.tensors) == ("error", tuple(LAYERS)) and "h{0..11}/mlp/w" in finding.message
    assert check(shapes, [rule, advice(finding, "Add the rule")], match=match).findings == ()


def test_dead_rule():
    fallback = [["w"], None]
    finding = only("dead-rule", LAYERS, [[["mpl", "w"], None], fallback])
    assert finding.severity == "warning" and "rule 1" in finding.message
    assert advice(finding, "write") == [["mlp", "w"], []]
    assert "Did you mean mlp?" in only("dead-rule", LAYERS, [[["w", "mpl"], None], fallback]).message


@pytest.mark.parametrize(("match", "pattern"), [("window", ["mlp", "wi", "w"]), ("search", "mlp/wi/w$")])
def test_a_rule_for_a_layer_that_has_become_two_is_corrected(match, pattern):
    shapes = {f"{stack}/mlp/wi_{half}/w": (8, 8) for stack in ("encoder", "decoder") for half in (0, 1)}
    missed, dead = check(shapes, [[pattern, [None, "model"]]], match=match).findings
    assert (missed.code, missed.tensors) == ("unmatched", tuple(shapes)) and "Correct rule 1" in missed.message
    assert check(shapes, [advice(dead, "write")], match=match).findings == ()


def test_flaxs_rules_on_pytorchs_names_are_one_error_and_are_offered_transposed():
    shapes = {"table.weight": (16, 8), "attn.q.weight": (4, 8), "mlp.wi_0.weight": (8, 8), "conv.weight": (8, 4, 3, 3)}
    rules = [[["table", "embedding"], ["model"]], [["(q|k)", "kernel"], [None, "model"]], [["wi", "kernel"], ["model"]]]
    missed, *dead = check(shapes, [*rules, [["conv", "kernel"], [None, None, "model", None]]]).findings
    assert missed.tensors == tuple(shapes) and "PyTorch's names and the rules have Flax's" in missed.message
    fixed = check(shapes, [advice(finding, "write") for finding in dead])
    assert fixed.findings == () and [spec.index("model") for spec in fixed.specs.values()] == [0, 0, 1, 1]


def test_shadowed_rule():
    shapes, rules = LAYERS | {"w": (8,)}, [[["w"], None], [["mlp", "w"], [None, "model"]]]
    assert "move it before rule 1" in only("shadowed-rule", shapes, rules).message
    assert check(shapes, rules[::-1]).findings == ()


def test_an_idle_catch_all_is_no_fault():
    assert check(LAYERS, [[["w"], None], [[".*"], None]]).findings == ()


def test_unknown_axis_is_reported_once():
    shapes, rules = LAYERS | {"b": (8,)}, [[["w"], [None, "modl"]], [["b"], ["modl"]]]
    finding = only("unknown-axis", shapes, rules)
    assert len(finding.tensors) == 13 and "Did you mean model?" in finding.message and "modl=1" in finding.message
    assert check(shapes, rules, "model=4,modl=1").findings == ()


def test_repeated_axis():
    finding = only("repeated-axis", LAYERS, [[["w"], ["model", ["data", "model"]]]], "data=2,model=4")
    assert check(LAYERS, [[["w"], advice(finding, "Use")]], "data=2,model=4").findings == ()


def test_indivisible_offers_only_sizes_and_padding_that_work():
    shapes, rules = LAYERS | {"table": (8, 30)}, [[[".*"], [None, "model"]]]
    finding = only("indivisible", shapes, rules)
    assert finding.tensors == ("table",) and "model=1, 2, 3 or 6," in finding.message
    assert [size for size in range(1, 31) if check(shapes, rules, {"model": size}).ok] == [1, 2, 3, 6]
    assert "pad it to 32" in finding.message and check(shapes | {"table": (8, 32)}, rules).ok


@pytest.mark.parametrize(
    ("shape", "spec", "meant"),
    [
        ((1, 16, 64), [None, "model"], (None, None, "model")),
        ((3, 3, 4, 8), [None, "model"], (None, None, None, "model")),
        ((8,), [None, "model"], ("model",)),
    ],
)
def test_rank(shape, spec, meant):
    shapes, rules = dict.fromkeys(LAYERS, shape), [[["w"], spec]]
    finding = only("rank", shapes, rules)
    fixed = check(shapes, [advice(finding, "first:"), *rules])
    assert finding.severity == "error" and fixed.ok and set(fixed.specs.values()) == {meant}


def test_a_short_spec_that_jax_users_write_on_purpose_is_no_fault():
    assert check(LAYERS, [[["w"], ["model"]]]).findings == ()
    assert check({"query": (64, 4, 16)}, [[["query"], [None, "model"]]]).findings == ()


@pytest.mark.parametrize(
    ("shape", "spec"), [((4, 8, 8), ["model", None]), ((4, 8, 8), [None, "model"]), ((4, 4, 3, 8), [None, "model"])]
)
def test_a_matrix_spec_on_stacked_layers_or_a_convolution_is_a_warning(shape, spec):
    finding = only("rank", {"w": shape}, [[["w"], spec]])
    assert finding.severity == "warning"
    assert check({"w": shape}, [[["w"], advice(finding, "use")]]).findings == ()


def test_tied_names_with_different_specs():
    tree = ParamTree((Tensor("table", (8, 4)), Tensor("head", (8, 4), tied_to="table")))
    rules = [[["table"], ["model"]], [[".*"], [None, "model"]]]
    finding = only("tied-apart", tree, rules)
    assert finding.tensors == ("table", "head")
    assert check(tree, [advice(finding, "first:"), *rules]).findings == ()


def test_loose_window():
    shapes, rest = {"attn/q/w": (8, 8), "attn/query_norm/w": (8,)}, [[".*"], None]
    finding = only("loose-pattern", shapes, [[["q|k", "w"], [None, "model"]], rest])
    assert finding.tensors == ("attn/query_norm/w",) and re.match("q|k" + "$", "query_norm")
    tight = advice(finding, "Write")
    assert not re.match(tight + "$", "query_norm")
    assert check(shapes, [[[tight, "w"], [None, "model"]], rest]).findings == ()


def test_loose_search():
    shapes, rest = {"mlp/up/w": (8, 8), "mlp/group/w": (8, 8)}, [".*", None]
    finding = only("loose-pattern", shapes, [["up/w", [None, "model"]], rest], match="search")
    fixed = check(shapes, [[advice(finding, "write"), [None, "model"]], rest], match="search")
    assert (finding.tensors, fixed.findings, fixed.specs["mlp/group/w"]) == (("mlp/group/w",), (), (None, None))


@pytest.mark.parametrize("match", ["window", "search", "fullmatch"])
def test_large_replicated(match):
    shapes, rules = LAYERS | {"table": (50257, 64)}, [[".*", None]]
    finding = only("large-replicated", shapes, rules, match=match)
    fixed = check(shapes, [advice(finding, "first:"), *rules], match=match)
    assert (fixed.findings, fixed.specs["table"]) == ((), (None, "model"))
    assert check(shapes, rules, "data=4", match).findings == ()


def test_large_replicated_in_a_tp_plan():
    shapes, plan = {"layers.0.up.weight": (8, 8), "embed.weight": (4096, 128)}, {"layers.*.up": "colwise"}
    setting = only("large-replicated", shapes, plan, match="tp_plan").message.split("Set")[1].rstrip(".")
    assert check(shapes, plan | json.loads(f"{{{setting}}}"), match="tp_plan").findings == ()


def test_logical_rules_taken_for_regexes_are_pointed_out(tmp_path):
    (tmp_path / "shapes.json").write_text('{"w": ["float32", "embed=8"]}')
    errors = shardwright.check(tmp_path / "shapes.json", [("embed", ("data", "model"))], "data=2,model=2").findings
    assert "--match logical" in errors[0].message


def test_every_fault_comes_at_once_with_errors_first():
    shapes = {"a": (6,), "b": (8,), "c": (8, 8), "d": (8,), "e": (8,)}
    rules = [["a", ["model"]], ["b", ["mp"]], ["c", ["model"] * 2], ["d", [None] * 2], ["z", None], ["a", None]]
    codes = [finding.code for finding in check(shapes, rules).findings]
    assert codes == ["indivisible", "rank", "repeated-axis", "unknown-axis", "unmatched", "dead-rule", "shadowed-rule"]


SHAPES = st.lists(st.sampled_from([1, 3, 8, 12]), min_size=1, max_size=3).map(tuple)
NAMES = st.builds("h{}/{}".format, st.integers(0, 5), st.sampled_from("abc"))


@given(st.dictionaries(NAMES, SHAPES, min_size=1), st.sampled_from(["window", "search"]))
def test_the_offered_rules_clear_their_findings_where_layers_differ(shapes, match):
    rules = [["a", [None, None, None, "model"]]]
    for finding in check(shapes, rules, match=match).findings:
        if finding.code == "unmatched":
            rules.append(advice(finding, "Add the rule"))
        elif finding.code == "rank":
            rules.insert(0, advice(finding, "first:"))
    assert check(shapes, rules, match=match).ok


@pytest.mark.parametrize(
    ("optimizer", "state_values"), [("sgd", 0), ("adamw", 2 * (8 * 6 + 8)), ("adafactor", 8 + 6 + 8)]
)
def test_bytes_per_device(optimizer, state_values):
    arrays = {"w": np.ones((8, 24), "float16"), "b": np.ones(8, "float16"), "ids": np.ones(5, "int32")}
    result = check(arrays, [["w", [None, "model"]], [".*", None]], optimizer=optimizer)
    weight_bytes = 2 * (8 * 6 + 8)
    assert result.bytes_per_device == weight_bytes + 20
    assert result.training_bytes_per_device == 2 * weight_bytes + 2 * state_values + 20


@pytest.mark.parametrize(
    ("match", "rules"),
    [
        ("fullmatch", [("(value|query)/kernel", (None, "model"))]),
        ("fullmatch", [(".*/kernel/value", (None, "model"))]),
        ("search", [("kernel$", (None, "model")), (".*", None)]),
        ("window", [(("value",), (None, "model")), (("scale",), None)]),
        ("specs", {"value/kernel": (None, "model"), "norm/scale": None}),
        ("specs", {"value/kernel/value": (None, "model"), "norm/scale/value": None}),
    ],
)
def test_rules_see_through_the_value_that_flax_saves_a_box_under(match, rules):
    result = check({"value/kernel/value": (8, 8), "norm/scale/value": (8,)}, rules, match=match)
    assert (result.findings, result.specs) == ((), {"value/kernel/value": (None, "model"), "norm/scale/value": (None,)})


def test_findings_list_stored_names_and_a_value_with_siblings_is_no_box():
    shapes = {"attention/value": (8,), "attention/key": (8,), "norm/scale/value": (8,)}
    finding = only("unmatched", shapes, [("attention/.*", None)], match="search")
    assert finding.tensors == ("norm/scale/value",)


def test_a_tight_pattern_keeps_its_flags_in_front():
    shapes, rest = {"a/kernel": (8,), "a/kernel2": (8,)}, (".*", None)
    finding = only("loose-pattern", shapes, [("(?i)KERNEL", ["model"]), rest], match="search")
    result = check(shapes, [(advice(finding, "write"), ["model"]), rest], match="search")
    assert result.specs == {"a/kernel": ("model",), "a/kernel2": (None,)}


@pytest.mark.parametrize(
    ("match", "pattern", "name"),
    [
        ("search", r"(a|a)+$", "a" * 80 + "-"),
        ("fullmatch", r"(a|a)+$", "a" * 80 + "-"),
        ("window", [r"(a|a)+$"], "a" * 80 + "-"),
    ],
)
def test_a_rule_that_backtracks_is_stopped_on_any_thread(monkeypatch, match, pattern, name):
    monkeypatch.setattr(regex_timeout, "LIMIT_S", 0.02)
    harmless = ["b"] if match == "window" else "b"
    with ThreadPoolExecutor(1) as pool, pytest.raises(shardwright.InputError, match=r"^Rule 2 \(.*backtracks"):
        pool.submit(check, {name: (8,)}, [[harmless, None], [pattern, None]], match=match).result()


def test_a_rule_that_is_slow_on_each_of_many_names_is_stopped(monkeypatch):
    monkeypatch.setattr(regex_timeout, "LIMIT_S", 0.2)
    shapes = {f"{'a' * 13}-{layer}": (8,) for layer in range(5000)}
    with pytest.raises(shardwright.InputError, match=r"^Rule 1 .*stopped at 'a+-[1-9]"):
        check(shapes, [[r"(a|a)+\d", None]], match="search")


@pytest.mark.parametrize("match", ["search", "fullmatch"])
def test_nested_repeats_that_need_not_backtrack_are_matched(match):
    shapes = {f"params/encoder/layers_0/attention/query_projection/{leaf}": (8,) for leaf in ("kernel", "bias")}
    specs = check(shapes, [[r"(\w+/?)+kernel", ["model"]], [".*", None]], match=match).specs
    assert list(specs.values()) == [("model",), (None,)]


@pytest.mark.parametrize("pattern", ["a{1000000000}", "((a{1000}){1000}){1000}", "(" * 40 + "a" + ")+" * 40])
def test_repeats_that_would_fill_the_memory_are_refused(pattern):
    with pytest.raises(shardwright.InputError, match=r"^Rule 1 .*repeats are too many"):
        check({"a": (8,)}, [[pattern, None]], match="search")


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "pattern", ["h_{i}/w", "h{e<=1}", "[[:alpha:]]", r"[\:{]", "h{,2}_", "_1{2}", "_{}", r"\N{LOW LINE}1", r"(?i)\{I"]
)
def test_a_pattern_means_what_it_does_to_python(pattern):
    names = ["h_12/w", "h_{i}/w", "h_11", "a]", ":]", "x", "_{}", "\\"]
    expected = [at for at, name in enumerate(names) if re.search(pattern, name)]
    assert regex_timeout.Pattern(pattern, 0).matching("search", names) == expected
