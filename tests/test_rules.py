"""Each dialect of rules, the forms in which they are given and written, and folding specs into rules."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

import shardwright
from shardwright import InputError, Rules
from shardwright.sharding.specs_to_rules import fold_specs

MESH = "data=2,model=4"
SHAPES = {f"h/{layer}/{name}/kernel": (8, 16) for layer in range(2) for name in ("up", "down")} | {"norm/scale": (8,)}
COLUMNS, ROWS = (None, "model"), ("model", None)
SPECS = {name: COLUMNS if "up" in name else ROWS if "down" in name else (None,) for name in SHAPES}
WINDOWS = [(("up", "kernel"), P(None, "model")), ((r"\d+", "(down|out)"), P("model", None)), (("scale",), None)]
FORMS = {
    "window": Rules.from_windows(WINDOWS),
    "search": Rules.from_search([("up/kernel", "P(None, 'model')"), (re.compile("DOWN", re.I), ROWS), (".*", P())]),
    "fullmatch": Rules.from_fullmatch([(".*/up/kernel", COLUMNS), (".*/down/.*", ROWS), ("scale", "model")]),
    "tp_plan": Rules.from_tp_plan({"h.*.up": "colwise", "h.*.down": "rowwise"}),
    "specs": Rules.from_specs({name.replace("/", "."): str(spec) for name, spec in SPECS.items()}),
}


def specs(rules, shapes=SHAPES, mesh=MESH):
    check = shardwright.check(shapes, rules, mesh)
    check.require_ok()
    return check.specs


@pytest.mark.parametrize("dialect", FORMS)
def test_each_dialect_gives_the_specs(dialect):
    assert specs(FORMS[dialect]) == SPECS


def test_a_window_matches_whole_adjacent_components_and_the_first_rule_wins():
    rules = [(("u",), "data"), (("h", "up"), "data"), (("up",), COLUMNS), (("kernel",), ROWS), ((".*",), None)]
    assert specs(rules) == SPECS


def test_nested_specs_may_hold_lists_of_layers():
    layer = {"up": {"kernel": "(None,'model',)"}, "down": {"kernel": P("model")}}
    assert specs({"h": [layer, layer], "norm": {"scale": None}}) == SPECS


def test_a_tp_plan_on_torchs_layout():
    shapes = {
        f"model.layers.3.{name}": (8, 8) if "weight" in name else (8,)
        for name in ("q.weight", "q.bias", "o.weight", "o.bias")
    }
    plan = {"layers.*.q": "colwise", "layers.*.o": "rowwise"}
    assert list(specs(plan, shapes, "dp=2,tp=2").values()) == [("tp", None), ("tp",), (None, "tp"), (None,)]
    with pytest.raises(InputError, match="a or b"):
        specs(plan, shapes, "a=2,b=2")


def test_a_regex_for_dotted_names():
    rules = [(r"layers\.\d+\.q\.weight", ROWS)]
    assert specs(rules, {"layers.0.q.weight": (8, 8)}) == {"layers.0.q.weight": ROWS}


def test_big_visions_fsdp_splits_the_largest_dimension_of_large_tensors():
    rules = [(".*", 'fsdp(axis="data", min_size_to_shard_mb=1)')]
    assert specs(rules, {"large": (1025, 512), "small": (8, 8)}) == {"large": (None, "data"), "small": (None, None)}


LOGICAL = st.sampled_from(["embed", "mlp", "heads"])
MESH_AXES = st.sampled_from([None, "data", "model", ("data", "model")])


@given(st.lists(LOGICAL, min_size=1, unique=True), st.lists(st.tuples(LOGICAL, MESH_AXES), min_size=1, max_size=6))
def test_logical_axes_resolve_as_in_flax(axes, rules):
    from flax.linen import logical_to_mesh_axes

    tree = shardwright.ParamTree((shardwright.core.param_tree.Tensor("w", (8,) * len(axes), axes=tuple(axes)),))
    assert specs(Rules.from_logical(rules), tree)["w"] == tuple(logical_to_mesh_axes(tuple(axes), rules))


NAMES = st.lists(st.sampled_from(["a", "b", "ab", "0", "1", "h0", "h1", "a+b"]), min_size=1, max_size=4).map("/".join)


@given(st.dictionaries(NAMES, st.sampled_from([COLUMNS, ROWS, (None, None)]), min_size=1, max_size=25))
def test_folded_rules_give_the_same_specs(given_specs):
    assert specs(fold_specs(given_specs), dict.fromkeys(given_specs, (8, 8))) == given_specs


def test_many_layers_fold_into_a_few_rules():
    many = {name.replace("/0/", f"/{layer}/"): spec for layer in range(50) for name, spec in SPECS.items()}
    assert len(many) == 101 and len(fold_specs(many)) == 3


@pytest.fixture
def check(cli, tmp_path):
    (tmp_path / "shapes.json").write_text(json.dumps(SHAPES))
    return lambda rules, *flags: cli("check", tmp_path / "shapes.json", "--rules", rules, "--mesh", MESH, *flags)


@pytest.mark.parametrize("dialect", FORMS)
@pytest.mark.parametrize("form", ["rules", "flat", "nested", "python"])
def test_what_is_written_gives_the_same_specs(check, tmp_path, dialect, form):
    FORMS[dialect].save(tmp_path / "in.json")
    out = tmp_path / ("out.py" if form == "python" else "out.json")
    assert check(tmp_path / "in.json", "--to", form, "-o", out)[0] == 0
    code, text, _ = check(f"{out}:RULES" if form == "python" else out, "--json")
    assert (code, json.loads(text)["specs"]) == (0, json.loads(json.dumps(SPECS)))


def test_a_name_stays_text_in_written_python():
    from shardwright.export.rules import format_rules

    names = {}
    exec(format_rules(Rules.from_search([('\'\n"""', "('a\\'',)")]), {}, "python"), names)
    assert names["RULES"] == [('\'\n"""', P("a'"))]


def test_rules_come_from_a_function_and_never_replace_its_file(check, tmp_path):
    code = f"from jax.sharding import PartitionSpec as P\ndef get():\n    print('hello')\n    return {WINDOWS}\n"
    (tmp_path / "mine.py").write_text(code)
    assert json.loads(check(f"{tmp_path}/mine.py:get", "--json")[1])["findings"] == []
    assert "Did you mean get?" in check(f"{tmp_path}/mine.py:gett")[2]
    assert check(f"{tmp_path}/mine.py:get", "-o", tmp_path / "mine.py")[0] == 2
    assert (tmp_path / "mine.py").read_text() == code


def test_faulty_rules_exit_1_and_are_not_written(check, tmp_path):
    Rules.from_windows(WINDOWS[:2]).save(tmp_path / "rules.json")
    code, out, err = check(tmp_path / "rules.json", "-o", tmp_path / "out.json")
    assert code == 1 and "error: unmatched" in out and "not written" in err
    assert not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ('{"match": "window",\n "rules": [', "line 2"),
        ('{"match": "window", "rules": [[["a"], null], [["(q|k"], null]]}', "Rule 2"),
        ('{"match": "glob", "rules": []}', "window, search"),
        ('{"match": "search", "rules": [["a"]]}', "Rule 1 is not a"),
        ('{"match": "search", "rules": [["a", [1]]]}', "not a mesh axis"),
        ('{"a.b": null, "a/b": null}', "both for"),
        ("{\"a\": \"open('made', 'w').close()\"}", "not a spec"),
        ('{"a": "colwise", "b": "rowise"}', "Did you mean rowwise?"),
    ],
)
def test_a_bad_rule_file_exits_2(check, tmp_path, text, message):
    (tmp_path / "rules.json").write_text(text)
    code, out, err = check(tmp_path / "rules.json")
    assert (code, out) == (2, "") and "rules.json" in err and message in err


@pytest.mark.parametrize("mesh", ["4", "model=0", "model=2,model=2", "model=-1", {"model": 1.5}])
def test_a_bad_mesh_is_refused(mesh):
    with pytest.raises(InputError, match="data=2,model=4"):
        specs(WINDOWS, mesh=mesh)


def test_a_dialect_under_the_wrong_key_is_refused():
    with pytest.raises(InputError, match='is "match", not'):
        Rules.of({"dialect": "fullmatch", "rules": [["kernel", [None, "model"]]]})


def test_a_tp_plan_written_as_python_keeps_its_axis(cli, tmp_path):
    (tmp_path / "shapes.json").write_text(json.dumps(SHAPES))
    Rules.from_tp_plan({"h.*.up": "colwise"}, "tp").save(tmp_path / "rules.json")
    mesh, written = "ep=2,tp=4", tmp_path / "written.py"
    cli("check", tmp_path / "shapes.json", "--rules", tmp_path / "rules.json", "--mesh", mesh, "-o", written)
    assert shardwright.check(SHAPES, f"{written}:RULES", mesh).specs["h/0/up/kernel"] == (None, "tp")


def test_the_specs_of_saved_boxes_fold():
    specs = {"up/value": COLUMNS, "value/value": ROWS}
    assert shardwright.check(dict.fromkeys(specs, (8, 8)), fold_specs(specs), MESH).specs == specs


@pytest.mark.parametrize("rules", [{"up.weight": ["model", None]}, {"layers.*.up": "colwise"}])
def test_a_rule_file_that_holds_a_dict_needs_no_match(rules):
    assert Rules.of({"rules": rules}) == Rules.of({"match": None, "rules": rules}) == Rules.of(rules)
