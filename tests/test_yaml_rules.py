"""Rules in YAML: our own forms, and MaxText's configs."""

import json

import pytest
import yaml

from shardwright import InputError, Rules, check

LOGICAL = Rules.from_logical([("embed", ("fsdp", "expert")), ("mlp", "tensor"), ("norm", None)])
BASE = """# A config
run_name: ""
model_name: "default"
learning_rate: 3.e-5
started: 2024-13-45
custom_mesh_and_rule: ""
logical_axis_rules: [
                      ['embed', ['fsdp', 'expert']],  # the weights
                      # and the rest
                      ["mlp", 'tensor'],
                      ['norm', []],
                    ]
"""


@pytest.fixture
def write(tmp_path):
    def write(text, name="rules.yml"):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return write


@pytest.mark.parametrize(
    "text",
    [
        BASE,
        BASE.replace("\n", "\r\n").encode("utf-8-sig"),
        BASE.encode("utf-16"),
        BASE.replace("[]]", "None]"),
        "---\nmatch: logical\nformat: 1\nrules:\n- [embed, [fsdp, expert]]\n- [mlp, tensor]\n- [norm, ~]\n...\n",
        "- embed: [fsdp, expert]\n- mlp: tensor\n- norm:\n",
        "weights: &both [fsdp, expert]\nlogical_axis_rules: [[embed, *both], [mlp, tensor], [norm, null]]",
        yaml.dump([("embed", ("fsdp", "expert")), ("mlp", "tensor"), ("norm", None)]),
    ],
)
def test_every_spelling_gives_the_same_rules(write, text):
    assert Rules.load(write(text, "RULES.YAML")) == LOGICAL


def test_names_stay_as_they_are_written(write):
    assert Rules.load(write("- [on, no]\n- [010, 1e3]\n- [true, 'None']"), "logical") == Rules.from_logical(
        [("on", "no"), ("010", "1e3"), ("true", "None")]
    )
    assert Rules.load(write("- [[layers, 0], [None, y]]")) == Rules.from_windows([(("layers", "0"), (None, "y"))])
    specs = Rules.load(write("0: &layer {null: [x], off: [y]}\n1: {<<: *layer, off: [z]}"))
    assert dict(specs.rules) == {"0/null": ("x",), "0/off": ("y",), "1/null": ("x",), "1/off": ("z",)}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (BASE + "logical_axis_rules: []", "line 13, column 1: the name 'logical_axis_rules' appears twice"),
        ("rules:\n\t- [a, b]", "line 2.*Indent with spaces"),
        ("match:\xa0search\nrules: []", "no-break space"),
        ("```yaml\nrules: []\n```", "Markdown fence"),
        ("*.kernel: [x]", "single quotes"),
        ('- ["layer\\d", [x]]', "single quotes"),
        ("[a, b]: [x]", "a key must be text"),
        (BASE[:-3], "Close each bracket"),
        ("a: [x]\n---\nb: [y]", "single document"),
        ("# caf\xe9\na: [x]".encode("latin-1"), "UTF-8"),
        ("# nothing", "Expected a list"),
        ("by_segment: yes\nrules: []", "by_segment must be true or false, not 'yes'"),
        ("a: !!python/name:builtins.print", "the tag !!python/name:builtins.print is not read"),
        ("[" * 100, "limit of 64 levels"),
        ("[" * 100_000, "nest"),
        ("- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(99)), "limit of 64 levels"),
        ("- &a0 x\n" + "".join(f"- &a{n + 1} [*a{n}, *a{n}]\n" for n in range(50)), "limit of 500,000 values"),
        ("&a [*a]", "no finished value"),
        ("#" * (8 * 2**20 + 1), "8 MiB limit"),
        ("base_emb_dim: 4096", "neither logical_axis_rules nor a base_config"),
        ("base_config: base.yml", "its base_config, 'base.yml', but there is no such YAML file"),
        ("base_config: rules.yml", "in a circle"),
        (BASE.replace('rule: ""', "rule: mine"), "custom_mesh_and_rule/mine.yml"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_file_names_its_cause(write, text, message):
    with pytest.raises(InputError, match=rf"rules\.yml.*{message}"):
        Rules.load(write(text))


def test_a_maxtext_config_takes_its_rules_from_where_maxtext_does(write):
    def load(text):
        return Rules.load(write(text, "configs/tuning/run.yml"))

    own = "logical_axis_rules: [[embed, data]]"
    write(BASE, "configs/base.yml")
    write("base_config: base.yml\nsteps: 3", "configs/tuning/sft.yml")
    write(own, "configs/models/small.yml")
    write(own + "\noverride_logical_axis_rules: True", "configs/models/large.yml")
    write(own, "configs/custom_mesh_and_rule/mine.yml")
    assert load("base_config: sft.yml") == load("base_config: ../base.yml") == LOGICAL
    assert load("base_config: sft.yml\nmodel_name: small").rules == (*LOGICAL.rules[1:], ("embed", "data"))
    for line in own, "model_name: large", "custom_mesh_and_rule: mine":
        assert load(f"base_config: sft.yml\n{line}").rules == (("embed", "data"),)


def test_a_maxtext_configs_other_axes_have_size_1(write):
    axes = write('{"up": {"shape": [64, 256], "partition_spec": ["embed", "mlp"]}}', "axes.json")
    result = check(axes, write(BASE + "mesh_axes: [fsdp, expert, tensor]"), "fsdp=4")
    assert result.ok and result.specs == {"up": ("fsdp", None)}
    assert not check(axes, write(BASE + "mesh_axes: [fsdp, expert]"), "fsdp=4").ok


def test_saved_rules_come_back(tmp_path):
    awkward = [("None", ("None", None)), (".*: #\\d", (("on", "0"), "none")), ("", ())]
    for rules in LOGICAL, Rules.from_search(awkward), Rules.from_tp_plan({"*.up": "colwise"}, "y"):
        rules.save(file := tmp_path / "rules.yaml")
        assert Rules.load(file) == rules == Rules.of(yaml.safe_load(file.read_text()))
        assert file.read_text().startswith("match: ")


@pytest.mark.parametrize("form", ["rules", "flat", "nested"])
def test_the_command_line_writes_and_reads_yaml(cli, write, tmp_path, form):
    shapes, rules = write('{"up": {"kernel": [64, 256]}}', "shapes.json"), tmp_path / "out.yaml"
    assert cli("shard", shapes, "--mesh", "fsdp=4", "--to", form, "-o", rules)[0] == 0
    code, out, _ = cli("check", shapes, "--mesh", "fsdp=4", "--rules", rules, "--json")
    assert (code, json.loads(out)["specs"]) == (0, {"up/kernel": [None, "fsdp"]}) and "{" not in rules.read_text()
