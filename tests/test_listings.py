"""`inspect` on shapes as people paste them and on objects in memory, and what it prints and writes."""

import json

import numpy as np
import pytest
import torch
from checkpoints import described

import shardwright
from shardwright import InputError


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8"):
        (tmp_path / "shapes.txt").write_bytes(text.encode(encoding))
        return shardwright.inspect(tmp_path / "shapes.txt")

    return run


def paths(tree):
    return {tensor.path: tensor.shape for tensor in tree}


SHAPES = {("fc", "w"): (2, 3), ("fc", "b"): (3,), ("step",): ()}
LISTING = "fc/w (DT_FLOAT) [2,3]\nfc/b (DT_HALF) [3]\nstep (DT_INT64) []\n"


@pytest.mark.parametrize(
    "line",
    [
        "{name} (DT_FLOAT) {list}",
        "tensor: {name} (float32) {list}\n[[ 1.5 -2.  ...]\n [ 0.   3.1]]",
        "{name} \t torch.Size({list})",
        "{name}: {tuple} torch.float32",
        "{name} -> {tuple}",
        "torch.Size({list})\t{name}",
        "('{name}', torch.Size({list}))",
        "Layer: {name} | Size: torch.Size({list})",
        "name={name}, shape={tuple}, dtype=float32",
        "12 {name} {tuple}",
        "- `{name}`: {list}",
        "| {name} | {list} | 1,024 |",
        '{name},"{list}"',
        "[rank0]: {name} torch.Size({list})",
        "2024-01-02 10:11:12,123 INFO {name} {tuple}",
        "<tf.Variable '{name}' shape={tuple} dtype=float32>",
        "{keys}: float32{list}",
        "{path} {tuple}",
        "I0102 10:11:12.123456 1403 train.py:12] {name} {tuple}",
        "2024-01-02 10:11:12,123 - __main__ - INFO - {name} {tuple}",
        "{name}: ShapeDtypeStruct(shape={tuple}, dtype=float32)",
        "{name}: dtype=torch.float32, shape={tuple}",
        ".{name} {tuple}",
    ],
)
def test_a_line_for_each_tensor(read, line):
    lines = [
        line.format(
            name=".".join(path), path=path, keys="".join(f"[{key!r}]" for key in path), list=list(shape), tuple=shape
        )
        for path, shape in SHAPES.items()
    ]
    assert paths(read("\n".join(lines))) == SHAPES


@pytest.mark.parametrize(
    "text",
    [
        '{"fc": {"w": [2, 3], "b": [3]}, "step": []}',
        '{"fc.w": "(2, 3)", "fc.b": "f32[3]", "step": "()"}',
        '$ cat shapes.json\n{"fc/w": {"shape": [2, 3]},\n "fc/b": [3], "step": []}\n$ ',
        '[{"name": "fc.w", "shape": [2, 3]}, {"name": "fc.b", "shape": [3]}, {"name": "step", "shape": []}]',
        '{"__metadata__": {"format": "pt"}, "fc.w": {"dtype": "F16", "shape": [2, 3]}, "fc.b": [3], "step": []}',
        '{"fc.w": {"shape": [2, 3], "stride": [3, 1]}, "fc.b": {"shape": [3], "numel": 3}, "step": []}',
        "[('fc/w', [2, 3]), ('fc/b', [3]), ('step', [])]",
        "In [3]: shapes\nOut[3]: {'fc.w': torch.Size([2, 3]),\n 'fc.b': torch.Size([3]), 'step': torch.Size([])}",
        "FrozenDict({\n  fc: {\n    w: (2, 3),\n    b: (3,),\n  },\n  step: (),\n})",
        "{('fc', 'w'): (2, 3), ('fc', 'b'): (3,), ('step',): ()}",
        "{'fc': {'w': ShapedArray(float32[2,3]), 'b': ShapedArray(float32[3])}, 'step': ShapedArray(int32[])}",
        "State({'fc': {'w': Param( # 6\n value=(2, 3)), 'b': Param(value=(3,))}, 'step': Variable(value=())})",
        "fc:\n  w: [2, 3]\n\n  b: [3]\nstep: []\n",
        "Parameters:\n  fc.w [2, 3]\n  fc.b [3]\nstep []\n",
        str(torch.nn.ParameterDict().state_dict() | {".".join(k): torch.ones(s) for k, s in SHAPES.items()}),
        str({".".join(path): torch.nn.Parameter(torch.ones(shape)) for path, shape in SHAPES.items()}),
        str({".".join(path): torch.ones(shape, device="meta") for path, shape in SHAPES.items()}),
    ],
)
def test_a_tree_of_shapes(read, text):
    assert paths(read(text)) == SHAPES


def test_noise_is_passed_over_and_its_lines_are_named(read):
    noise = (
        "[1] 4242\ntotal 12\nfc.ckpt.index\nLayers (3)\n\x1b[33mWARNING\x1b[0m:tensorflow:From fc/x.py:1: f (from x)\n"
    )
    tree = read(f"{noise}{LISTING}(venv) me@box:~$ ".replace("\n", "\r\n"), "utf-8-sig")
    assert described(tree) == {"fc/w": ((2, 3), "float32"), "fc/b": ((3,), "float16"), "step": ((), "int64")}
    assert tree.notes == ("Lines that list no tensor were passed over: 1..5,9.",)


@pytest.mark.parametrize(
    "line",
    [
        "# Total number of params: {}",
        "Total: {}",
        "Total: {} parameters",
        "Number of parameters: {}",
        "Total params: {} (40.00 B)",
    ],
)
def test_a_stated_total_is_checked(read, line):
    assert read(LISTING + line.format(10)).notes == ()
    assert "total of 1,200 values, but the tensors listed have 10" in read(LISTING + line.format("1,200")).notes[0]


@pytest.mark.parametrize(
    "line",
    [
        "x/w (DT_FLOAT) [2,",
        "x (DT_WOBBLE) [2]",
        "x.w torch.Size([2, a])",
        "bias [3,x]",
        "bias (3,",
        "x/w 3x4",
        "fc/",
        "x.w float33 [3]",
        "x float33 [3]",
        "x.w shape=(3, 4",
        "Embed (50, 7",
        "x.w (1,024, 768)",
        "x.w (2, 3) y.w (3, 4)",
        'float16,"[2, 3]",weight',
    ],
)
def test_a_line_that_only_looks_like_a_tensor_is_refused(cli, tmp_path, line):
    (tmp_path / "shapes.txt").write_text(f"{LISTING}{line}\n")
    code, _, err = cli("inspect", tmp_path / "shapes.txt")
    assert code == 2 and "shapes.txt, line 4" in err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (LISTING * 2, "line 4: fc/w is already on line 1"),
        ('{"a": [1], "a": [2]}', "'a' appears twice"),
        ("{'a': (1,), 'a': (2,)}", "'a' appears twice"),
        ('{"a/b": [1], "a": {"b": [2]}}', "'a/b' appears twice"),
        ('{"a": [1],\n "b": [2', "line 2"),
        ('{"a": {"b": [2, -1]}}', "a/b"),
        ('{"a": {"shape": [2], "dtype": "wobble"}}', "wobble"),
        ("fc.w torch.Size([2, 3]) torch.qint8", "fc.w has the dtype torch.qint8"),
        ("fc.w (2, 3) dtype=wobble", "fc.w has the dtype wobble"),
        ('// mine\n{"model_type": "gpt2"}', "line 1, column 1: not JSON"),
        ('{"model_type": "gpt2", "vocab_size": 10.0}', "vocab_size.*expected int"),
        ('{"a": {"shape": [2], "tied_to": "b"}}', "tied to b"),
        (str({"w": torch.ones(2000)}), "does not show a shape"),
        (json.dumps({"a": [1] * 33}), "up to 32 sizes"),
        (json.dumps({"a" * 1025: [1]}), "1024 characters"),
        ('{"a":' * 100 + "[1]" + "}" * 100, "64 levels"),
        ("{'a':" * 100 + "[1]" + "}" * 100, "64 levels"),
        ("    shape  dtype  values  size\nw  [2]  float32  2  8 B", "--to flat"),
    ],
    ids=lambda text: text[:24],
)
def test_bad_text_is_refused_with_its_place(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_a_trailing_dtype_is_told_from_other_words(read):
    tree = read("a.w [2] torch.cuda.HalfTensor\nb.w [2] cuda:0 requires_grad=True\nc.w [2] trainable fp64\n")
    assert [tensor.dtype for tensor in tree] == ["float16", None, "float64"]


def test_another_encoding_is_named(read):
    with pytest.raises(InputError, match="save it as UTF-8"):
        read(LISTING, "utf-16")


def test_layers_fold_in_numeric_order(cli, tmp_path):
    shapes = {f"h{layer}/w": [4, 8 if layer < 11 else 2] for layer in sorted(range(12), key=str)}
    (tmp_path / "shapes.json").write_text(json.dumps(shapes))
    rows = [line.split() for line in cli("inspect", tmp_path / "shapes.json")[1].splitlines()]
    assert rows[1:3] == [["h{0..10}/w", "[4,", "8]", "352", "1.38", "KiB"], ["h11/w", "[4,", "2]", "8", "32", "B"]]
    assert rows[-1][:4] == ["12", "tensors,", "360", "values,"]


def test_a_name_stays_text_in_the_terminal(cli, tmp_path):
    (tmp_path / "shapes.json").write_text(json.dumps({"a\x1b]0;title\x07": [2]}))
    assert "a\\x1b" in (out := cli("inspect", tmp_path / "shapes.json")[1]) and "\x1b" not in out


@pytest.mark.parametrize("flags", [["--to", "nested"], ["--to", "flat"], ["--to", "listing"], ["--json"]])
def test_what_is_written_reads_back(cli, read, tmp_path, flags):
    (tmp_path / "in.txt").write_text(LISTING)
    tree = read(cli("inspect", tmp_path / "in.txt", *flags)[1])
    assert (paths(tree), tree.notes) == (SHAPES, ())


def test_axis_names_are_read_and_written(cli, tmp_path):
    document = {"mlp": {"kernel": ["bfloat16", "embed=4", "mlp=8"]}}
    (tmp_path / "in.json").write_text(json.dumps(document))
    assert cli("inspect", tmp_path / "in.json", "-o", tmp_path / "out.json")[0] == 0
    assert json.loads((tmp_path / "out.json").read_text()) == document
    assert shardwright.inspect(tmp_path / "in.json").tensors[0].axes == ("embed", "mlp")
    assert "would replace" in cli("inspect", tmp_path / "in.json", "-o", tmp_path / "in.json")[2]


def test_a_module_and_its_state_dict_count_a_tie_once():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 2), torch.nn.Linear(2, 5))
    model[1].weight = model[0].weight
    assert list(described(shardwright.inspect(model))) == ["0.weight", "1.bias"]
    tree = shardwright.inspect(model.state_dict())
    assert (len(tree), tree.values, tree.tensors[1].tied_to) == (3, 15, "0.weight")


def test_a_pytree_names_what_is_not_a_tensor():
    tree = shardwright.inspect({"layers": [{"w": np.ones((2, 3), "float16")}], "lr": 0.1})
    assert described(tree) == {"layers/0/w": ((2, 3), "float16")} and "lr" in tree.notes[0]


def test_a_config_gives_the_models_parameters(tmp_path):
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 2, "n_positions": 4, "vocab_size": 10}
    (tmp_path / "config.json").write_text(json.dumps(config | {"architectures": ["GPT2LMHeadModel"]}))
    assert shardwright.inspect(tmp_path).values == (10 + 4 + 2) * 8 + 2 * (12 * 8 * 8 + 13 * 8)
