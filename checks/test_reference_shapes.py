"""`inspect` and `convert` on the reference shapes and TensorFlow checkpoints."""

import numpy as np
import pytest
from safetensors.torch import load_file

import shardwright
from shardwright.export.shapes import format_shapes
from shardwright.report.param_tree import render_tree


def shapes(source):
    return {tensor.name: tensor.shape for tensor in shardwright.inspect(source)}


@pytest.mark.parametrize(
    ("source", "tensors", "values"),
    [
        ("shapes/t5-base.flax.json", 257, 222_903_552),
        ("shapes/gpt2-1558m.listing.txt", 580, 1_557_611_200),
        ("shapes/clip-l-text.flax.json", 196, 123_060_480),
        ("shapes/openclip-bigg-text.flax.json", 517, 694_659_840),
        ("shapes/flan-t5-base.flax.json", 282, 247_577_856),
        ("shapes/flaxformer-named-axes.json", 11, 266_475),
        ("tensorflow/gpt2-1558m", 580, 1_557_611_200),
        ("tensorflow/tiny", 29, 8_721),
        ("tensorflow/partitioned", 2, 43),
        ("tensorflow/object", 3, 8),
    ],
)
def test_totals_also_after_writing_each_form(data, tmp_path, source, tensors, values):
    tree = shardwright.inspect(data / source)
    assert (len(tree), tree.values) == (tensors, values)
    assert not any("total" in note for note in tree.notes)
    for form in "nested", "flat", "listing":
        (tmp_path / form).write_text(format_shapes(tree, form))
        assert {t.path: t.shape for t in shardwright.inspect(tmp_path / form)} == {t.path: t.shape for t in tree}


@pytest.mark.parametrize(
    ("config", "values"),
    [("t5-3b", 2_851_598_336), ("llama-3.1-70b", 70_553_706_496), ("llama-3.1-405b", 405_853_388_800)],
)
def test_a_config_gives_its_parameters(data, config, values):
    assert shardwright.inspect(data / "models" / f"{config}.json").values == values


@pytest.mark.parametrize(
    ("bundle", "listing"),
    [
        ("gpt2-1558m/model.ckpt", "../shapes/gpt2-1558m.listing.txt"),
        ("tiny/model.ckpt.index", "tiny/inspect_checkpoint.txt"),
        ("tiny", "tiny/inspect_checkpoint.all_tensor_names.txt"),
        ("tiny", "tiny/inspect_checkpoint.all_tensors.txt"),
        ("partitioned", "partitioned/inspect_checkpoint.txt"),
        ("object/ckpt", "object/inspect_checkpoint.txt"),
    ],
)
def test_an_index_agrees_with_tensorflows_listing(data, bundle, listing):
    read, listed = (shardwright.inspect(data / "tensorflow" / name) for name in (bundle, listing))
    assert set(read) == set(listed)


def test_list_variables(data):
    assert shapes(data / "tensorflow/tiny/list_variables.txt") == shapes(data / "tensorflow/tiny")


def test_our_listing_has_tensorflows_lines(data):
    ours = format_shapes(shardwright.inspect(data / "tensorflow/tiny"), "listing")
    assert ours == (data / "tensorflow/tiny/inspect_checkpoint.txt").read_text()


def test_gpt2_folds_to_one_layer(data):
    text = render_tree(shardwright.inspect(data / "tensorflow/gpt2-1558m"))
    assert "h{0..47}" in text and text.count("c_attn") == 1


def test_tiny_converts_to_its_values(data, tmp_path):
    shardwright.convert(data / "tensorflow/tiny", tmp_path / "out")
    ours, theirs = load_file(tmp_path / "out"), np.load(data / "tensorflow/tiny/values.npz")
    assert {name: tensor.tolist() for name, tensor in ours.items()} == {n: a.tolist() for n, a in theirs.items()}


def test_a_hub_id_is_read_from_its_headers():
    tree = shardwright.inspect("google-t5/t5-small")
    assert len(tree) == 132 and shapes(tree)["shared.weight"] == (32128, 512)


def test_an_index_alone_does_not_convert(data, tmp_path):
    with pytest.raises(shardwright.InputError, match="only an index"):
        shardwright.convert(data / "tensorflow/gpt2-1558m", tmp_path / "out")
