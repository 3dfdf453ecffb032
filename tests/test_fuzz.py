"""Whatever a parser of ours is given, it returns a result or raises `InputError`."""

import json
import pickle
import zipfile
from contextlib import suppress

import checkpoints
import numpy as np
import pytest
from checkpoints import ARRAYS, converted, described, field, table
from hypothesis import given, settings
from hypothesis import strategies as st

import shardwright
from shardwright import InputError, Rules
from shardwright.export.shapes import format_shapes
from shardwright.formats.leveldb import table_entries
from shardwright.formats.pickle_parser import DICT, Object, read_pickle
from shardwright.formats.shape_listings import read_listing
from shardwright.report.check import render_check
from shardwright.report.param_tree import render_tree

# Where to edit, as a share of the length; how many bytes to drop; and what to put there.
EDITS = st.lists(st.tuples(st.integers(0, 9999), st.integers(0, 2), st.binary(max_size=2)), min_size=1, max_size=3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def edited(data, edits):
    for share, dropped, inserted in edits:
        at = share * len(data) // 10_000
        data = data[:at] + inserted + data[at + (dropped or len(inserted)) :]
    return data


def require_result_or_refusal(source, out):
    """What converts must be a valid file with the shapes that `inspect` gave."""
    with suppress(InputError):
        tree = shardwright.inspect(source)
        render_tree(tree)
        shardwright.convert(source, out, overwrite=True)
        shapes = {tensor.name: tensor.shape for tensor in tree if tensor.dtype != "string"}
        assert {name: shape for name, (_, shape, _) in converted(out).items()} == shapes


@pytest.mark.parametrize(
    ("writer", "name"),
    [
        (checkpoints.safetensors_file, "model.safetensors"),
        (checkpoints.torch_zip, "model.pt"),
        (checkpoints.torch_legacy, "model.pt"),
        (checkpoints.torch_distributed, ".metadata"),
        (checkpoints.torch_distributed, "__0_0.distcp"),
        (checkpoints.chunked_msgpack, "flax_model.msgpack"),
        (checkpoints.npz, "model.npz"),
    ],
)
def test_a_damaged_checkpoint(tmp_path, folder, writer, name):
    source = writer(tmp_path, {name: ARRAYS[name] for name in ("h1_w", "step")})
    original = (tmp_path / name).read_bytes()

    @given(EDITS)
    def damage(edits):
        (tmp_path / name).write_bytes(edited(original, edits))
        require_result_or_refusal(source, folder / "out")

    damage()


def test_damage_that_passes_a_zips_checksum(tmp_path, folder):
    source = checkpoints.torch_zip(tmp_path, ARRAYS)
    with zipfile.ZipFile(source) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}

    @given(EDITS)
    def damage(edits):
        with zipfile.ZipFile(source, "w") as archive:
            for name, data in members.items():
                archive.writestr(name, edited(data, edits) if name.endswith(".pkl") else data)
        require_result_or_refusal(source, folder / "out")

    damage()


@given(EDITS)
def test_damage_that_passes_a_tensorflow_indexs_checksum(folder, edits):
    entry = field(1, 1) + field(2, field(2, field(1, 2)) * 2) + field(4, 0) + field(5, 16)
    (folder / "a.index").write_bytes(table([(b"", field(1, 1)), (b"w", edited(entry, edits))]))
    (folder / "a.data-00000-of-00001").write_bytes(bytes(16))
    require_result_or_refusal(folder / "a", folder / "out")


@given(st.dictionaries(st.binary(max_size=200), st.binary(max_size=200)))
def test_a_table_reads_back(entries):
    assert dict(table_entries(table(entries.items()))) == entries


SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5)


@given(
    st.recursive(SCALARS, lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(SCALARS, inner)),
    st.integers(2, 5),
)
def test_our_pickle_reader_agrees_with_pythons(value, protocol):
    def plain(node):
        if isinstance(node, Object):
            return (
                {key: plain(item) for key, item in node.items} if node.maker == DICT else [*map(plain, node.elements)]
            )
        return tuple(map(plain, node)) if isinstance(node, tuple) else node

    assert plain(read_pickle(pickle.dumps(value, protocol), "test")[0]) == value


@given(st.integers(-(2**63), 2**64 - 1) | st.floats(allow_nan=False), st.lists(st.integers(0, 40), max_size=3))
def test_our_msgpack_reader_agrees_with_flaxs_writer(folder, number, shape):
    from shardwright.formats.flax_msgpack import read_msgpack

    checkpoint = read_msgpack(checkpoints.flax_msgpack(folder, {"n": number, "w": np.ones(shape, "int8")}))
    assert (checkpoint.numbers, described(checkpoint.tree)) == ({"n": number}, {"w": (tuple(shape), "int8")})


TOKENS = [
    *"[](){},:'\"\n \0.-/|=",
    "a/w",
    "b.c",
    "12",
    "(DT_FLOAT)",
    "torch.Size(",
    "tensor(",
    "shape=",
    "Total: ",
    "...",
]
TEXTS = [
    b"$ ls\na/w (DT_FLOAT) [2,3]\ntensor: b (int64) []\n# Total number of params: 7\n",
    b"OrderedDict([('a.w', tensor([[1., 2.]])), ('b', torch.Size([3]))])",
    b'{"a": {"w": ["float32", "embed=2"]}, "b": {"shape": [3], "axes": ["mlp"]}}',
]


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from(TOKENS), max_size=20).map("".join).map(str.encode)
    | st.builds(edited, st.sampled_from(TEXTS), EDITS)
)
def test_any_text(text):
    with suppress(InputError):
        tree = read_listing(text, "text")
        render_tree(tree)
        assert {t.name: t.shape for t in read_listing(format_shapes(tree, "flat").encode(), "text")} == {
            t.name: t.shape for t in tree
        }


WORDS = st.sampled_from(
    ["match", "rules", "axis", "partition_spec", "logical_axis_rules", "window", "logical", "tp_plan", "fullmatch"]
) | st.sampled_from(["w", "a|w", "(", "", "model", "(None,'model')", "colwise", "fsdp(axis='model')", "embed", "P(1)"])
DOCUMENTS = st.recursive(
    WORDS | st.none() | st.integers(0, 2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=300)
@given(
    DOCUMENTS | st.lists(st.tuples(DOCUMENTS, DOCUMENTS), max_size=2),
    st.sampled_from([None, "window", "search", "fullmatch", "logical", "tp_plan", "specs"]),
)
def test_any_rule_file(folder, document, match):
    (folder / "rules.json").write_text(json.dumps(document))
    tree = read_listing(b'{"a": {"w": ["embed=4", "mlp=6"]}, "w": []}', "text")
    with suppress(InputError):
        rules = Rules.load(folder / "rules.json", match)
        render_check(shardwright.check(tree, rules, "model=4"))
        assert Rules.of(json.loads(rules.to_json())) == rules
