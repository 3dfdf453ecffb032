"""`inspect` and `convert` on every checkpoint format."""

import argparse
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import checkpoints
import numpy as np
import pytest
import torch
from checkpoints import ARRAYS, WRITERS, converted, described, expected, field, table
from local_hub import LocalHub
from safetensors import safe_open

import shardwright
from shardwright import InputError
from shardwright.formats.format_detection import open_source, open_values

SHAPES = {name: (array.shape, array.dtype.name) for name, array in ARRAYS.items()}


@pytest.fixture(scope="module", params=WRITERS, ids=lambda writer: writer.__name__)
def source(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("checkpoint"), ARRAYS)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with LocalHub(tmp_path, monkeypatch) as server:
        yield server


def refusal(cli, *arguments):
    code, out, err = cli(*arguments)
    assert (code, out, err.count("\n")) == (2, "", 1)
    return err


def test_inspect_gives_names_shapes_and_dtypes(cli, source):
    code, out, _ = cli("inspect", source, "--json")
    document = json.loads(out)
    assert code == 0
    assert {t["name"]: (tuple(t["shape"]), t["dtype"]) for t in document["tensors"]} == SHAPES
    assert document["values"] == sum(array.size for array in ARRAYS.values())


def test_a_folder_or_a_relative_path_will_do(source, monkeypatch):
    monkeypatch.chdir(source.parent)
    assert described(shardwright.inspect(source.name)) == SHAPES
    assert described(shardwright.inspect(source if source.is_dir() else ".")) == SHAPES


def test_convert_keeps_every_bit(cli, source, tmp_path):
    assert cli("convert", source, tmp_path / "out.safetensors")[0] == 0
    assert converted(tmp_path / "out.safetensors") == expected(ARRAYS)


def test_a_window_is_that_slice_of_the_tensor(source):
    checkpoint = open_values(str(source))
    tensor = next(tensor for tensor in checkpoint.tree if tensor.name == "h0_w")
    window = np.s_[1:2, 2:7, 4:12]
    assert checkpoint.read(tensor, window).tobytes() == ARRAYS["h0_w"][window].tobytes()


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_truncated_file_is_refused(cli, tmp_path, writer, share):
    (tmp_path / "in").mkdir()
    source = writer(tmp_path / "in", ARRAYS)
    files = [file for file in (tmp_path / "in").rglob("*") if file.is_file() and file.name != "checkpoint"]
    for file in [file for file in files if "/d/" in str(file)] or [max(files, key=lambda file: file.stat().st_size)]:
        os.truncate(file, int(share * file.stat().st_size))
    assert str(tmp_path) in refusal(cli, "inspect", source)
    assert str(tmp_path) in refusal(cli, "convert", source, tmp_path / "out.safetensors")
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_inspect_imports_no_framework(tmp_path):
    sources = []
    for writer in WRITERS:
        (tmp_path / writer.__name__).mkdir()
        sources.append(writer(tmp_path / writer.__name__, ARRAYS))
    script = (
        "import sys, shardwright.cli\n"
        "print({len(shardwright.inspect(source)) for source in sys.argv[1:]})\n"
        "print({'torch', 'jax', 'flax', 'orbax', 'tensorflow', 'transformers'} & sys.modules.keys())"
    )
    out = subprocess.check_output([sys.executable, "-c", script, *sources], text=True)
    assert out.split() == [f"{{{len(ARRAYS)}}}", "set()"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", b"", "is empty"),
        ("model.safetensors", b"<html>Not found</html>", "does not begin like one"),
        ("model.bin", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n", "git lfs pull"),
        ("model.h5", b"\x89HDF\r\n\x1a\n", "HDF5"),
        ("photo.jpg", b"\xff\xd8\xff\xe0\0\x10JFIF", "neither a checkpoint"),
        ("model.pkl", pickle.dumps({"a": 1}), "plain pickle"),
        ("model.ckpt.index", b"some text", "TensorFlow index"),
        ("notes.txt", b"Remember the milk.\n", "lists no tensor"),
        ("model.msgpack", b"\x82\xa1a\x01\xa1a\x02", "'a' appears twice"),
        ("model.msgpack", b"\x81\xa1a" * 100 + b"\x01", "limit of 64 levels"),
        ("model.safetensors", (17).to_bytes(8, "little") + b'{"a": 1, "a": 22}', "'a' appears twice"),
        ("model.safetensors", (2**31).to_bytes(8, "little") + b"{", "limit of 128 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_of_the_wrong_kind_is_named(cli, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    err = refusal(cli, "inspect", tmp_path / name)
    assert message in err and name in err


def test_a_missing_path_or_an_empty_folder_is_named(cli, tmp_path):
    assert "no such file" in refusal(cli, "inspect", tmp_path / "absent.safetensors")
    assert "neither a checkpoint" in refusal(cli, "inspect", tmp_path)


def test_a_missing_shard_is_named_with_or_without_the_index(cli, tmp_path):
    checkpoints.safetensors_shards(tmp_path, ARRAYS)
    (tmp_path / "model-00002-of-00002.safetensors").unlink()
    assert "model-00002-of-00002.safetensors" in refusal(cli, "inspect", tmp_path)
    (tmp_path / "model.safetensors.index.json").unlink()
    assert "model-00002-of-00002.safetensors" in refusal(cli, "inspect", tmp_path)


def test_an_index_must_agree_with_its_shards(cli, tmp_path):
    index = checkpoints.safetensors_shards(tmp_path, ARRAYS) / "model.safetensors.index.json"
    files = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": files | {"ghost": files["embed"]}}))
    assert "ghost" in refusal(cli, "inspect", index)
    index.write_text(json.dumps({"weight_map": {"embed": "../model.safetensors"}}))
    assert "not inside its folder" in refusal(cli, "inspect", index)
    index.write_text(json.dumps({"weight_map": files}))
    shutil.copy(tmp_path / files["embed"], tmp_path / files["h0_w"])
    assert "appears twice" in refusal(cli, "inspect", index)


def test_one_file_wins_over_the_index_that_transformers_leaves_behind(tmp_path):
    shardwright.convert(checkpoints.npz(tmp_path, ARRAYS), tmp_path / "model.safetensors")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"embed": "gone.safetensors"}}')
    assert described(shardwright.inspect(tmp_path)) == SHAPES


def test_a_folder_of_several_checkpoints_is_not_guessed_at(cli, tmp_path):
    for name in "first.npz", "second.npz":
        np.savez(tmp_path / name, a=np.ones(2))
    assert "first.npz, second.npz" in refusal(cli, "inspect", tmp_path)


def test_convert_overwrites_only_when_told(cli, tmp_path):
    source, destination = checkpoints.npz(tmp_path, ARRAYS), tmp_path / "out.safetensors"
    destination.write_text("precious")
    assert "--overwrite" in refusal(cli, "convert", source, destination)
    assert destination.read_text() == "precious"
    destination.chmod(0o600)
    assert cli("convert", source, destination, "--overwrite")[0] == 0
    assert converted(destination) == expected(ARRAYS)
    assert destination.stat().st_mode & 0o777 == 0o600


def test_convert_writes_no_empty_metadata(tmp_path):
    """transformers 4 takes a file without metadata, but not one whose metadata lacks `format`."""
    shardwright.convert(checkpoints.npz(tmp_path, ARRAYS), tmp_path / "out")
    with safe_open(tmp_path / "out", "numpy") as file:
        assert file.metadata() is None


def test_convert_refuses_what_safetensors_cannot_hold(cli, tmp_path):
    source = checkpoints.npz(tmp_path, {"z": np.ones(2, "complex128")})
    assert "z, a complex128" in refusal(cli, "convert", source, tmp_path / "out.safetensors")


def test_a_listing_has_no_values_to_convert(cli, tmp_path):
    (tmp_path / "shapes.json").write_text('{"a": [2]}')
    assert "no values" in refusal(cli, "convert", tmp_path / "shapes.json", tmp_path / "out.safetensors")


@pytest.mark.parametrize("zipped", [True, False])
def test_a_training_checkpoint_keeps_views_and_ties_and_names_the_rest(tmp_path, zipped):
    base = torch.arange(24.0).reshape(4, 6)
    model = {"w": base, "tied": base, "t": base.T, "part": base[1:, ::2], "wide": base[0].expand(3, 6)}
    model |= {"none": base[:0], "p": torch.nn.Parameter(base + 1)}
    saved = {"model": model, "args": argparse.Namespace(lr=0.1, make=partial(max, 1)), "epoch": 3}
    torch.save(saved, tmp_path / "in.pt", _use_new_zipfile_serialization=zipped)
    tree = shardwright.inspect(tmp_path / "in.pt")
    assert {tensor.name: tensor.tied_to for tensor in tree if tensor.tied_to} == {"model.tied": "model.w"}
    assert tree.values == sum(tensor.numel() for tensor in model.values()) - 24
    assert "args, epoch" in tree.notes[0]
    shardwright.convert(tmp_path / "in.pt", tmp_path / "out")
    assert converted(tmp_path / "out") == expected({f"model.{k}": v.detach().numpy() for k, v in model.items()})


def test_a_large_transposed_tensor_is_written_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwright.export.safetensors._BLOCK_BYTES", 16)
    tensor = torch.arange(105.0).reshape(3, 5, 7).permute(2, 0, 1)
    torch.save({"t": tensor}, tmp_path / "in.pt")
    shardwright.convert(tmp_path / "in.pt", tmp_path / "out")
    assert converted(tmp_path / "out") == expected({"t": tensor.numpy()})


def test_a_whole_saved_module_and_newer_dtypes(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3))
    module.register_buffer("small", torch.ones(4, dtype=torch.float8_e4m3fn))
    torch.save(module, tmp_path / "module.pt")
    assert described(shardwright.inspect(tmp_path / "module.pt")) == described(shardwright.inspect(module.state_dict()))


def test_tensors_without_plain_values_are_refused(cli, tmp_path):
    torch.save({"m": torch.empty(3, device="meta")}, tmp_path / "meta.pt")
    assert described(shardwright.inspect(tmp_path / "meta.pt")) == {"m": ((3,), "float32")}
    assert "meta device" in refusal(cli, "convert", tmp_path / "meta.pt", tmp_path / "out")
    torch.save({"s": torch.eye(3).to_sparse()}, tmp_path / "sparse.pt")
    assert "s is not a dense tensor" in refusal(cli, "inspect", tmp_path / "sparse.pt")
    torch.save({"c": torch.ones(3, dtype=torch.complex64).conj()}, tmp_path / "lazy.pt")
    assert "c was saved as a lazy" in refusal(cli, "inspect", tmp_path / "lazy.pt")


class MakesFolder:
    def __init__(self, path, maker=os.mkdir):
        self.call = maker, (str(path),)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("kind", ["zip", "legacy", "distributed", "npz"])
def test_no_pickle_is_run(cli, tmp_path, kind):
    payload, source = MakesFolder(tmp_path / "ran"), tmp_path / "in"
    if kind == "distributed":
        source.mkdir()
        (source / ".metadata").write_bytes(pickle.dumps(payload))
    elif kind == "npz":
        source = checkpoints.npz(tmp_path, {"a": np.array([payload])})
    else:
        torch.save({"w": torch.ones(2), "x": payload}, source, _use_new_zipfile_serialization=kind == "zip")
    assert "pickle" in refusal(cli, "inspect", source)
    assert "pickle" in refusal(cli, "convert", source, tmp_path / "out")
    assert not (tmp_path / "ran").exists()


class Loud:
    def __init__(self, path):
        Path(path).touch()


def test_not_even_a_constructor_is_run(tmp_path):
    torch.save({"w": torch.ones(2), "x": MakesFolder(tmp_path / "ran", Loud)}, tmp_path / "in.pt")
    assert [tensor.name for tensor in shardwright.inspect(tmp_path / "in.pt")] == ["w"]
    assert not (tmp_path / "ran").exists()


def test_a_pickle_that_repeats_itself_is_refused(tmp_path):
    bomb = []
    for _ in range(50):
        bomb = [bomb, bomb]
    with zipfile.ZipFile(tmp_path / "in.pt", "w") as archive:
        archive.writestr("in/data.pkl", pickle.dumps(bomb))
    with pytest.raises(InputError, match="repeats itself"):
        shardwright.inspect(tmp_path / "in.pt")


SAVE_AS_A_RANK = """
import os, sys, torch, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

folder, rank = sys.argv[1], int(sys.argv[2])
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
mesh, whole = init_device_mesh("cpu", (2,)), torch.arange(35.0).reshape(5, 7)
model = {"rows": distribute_tensor(whole, mesh, [Shard(0)]), "columns": distribute_tensor(whole, mesh, [Shard(1)])}
model |= {"one_row": distribute_tensor(whole[:1], mesh, [Shard(0)]), f"only_{rank}": whole + rank}
dcp.save({"model": model, "epoch": 3}, checkpoint_id=f"{folder}/saved")
torch.distributed.barrier()
os._exit(0)  # a thread of gloo can abort the process while Python shuts down
"""


def test_a_distributed_checkpoint_from_two_ranks(cli, tmp_path):
    ranks = [subprocess.Popen([sys.executable, "-c", SAVE_AS_A_RANK, tmp_path, str(rank)]) for rank in range(2)]
    assert [rank.wait(120) for rank in ranks] == [0, 0]
    saved, whole = tmp_path / "saved", np.arange(35, dtype="float32").reshape(5, 7)
    model = {"rows": whole, "columns": whole, "one_row": whole[:1], "only_0": whole, "only_1": whole + 1}
    assert "epoch" in shardwright.convert(saved, tmp_path / "out").notes[0]
    assert converted(tmp_path / "out") == expected({f"model.{name}": array for name, array in model.items()})

    checkpoint = open_values(str(saved))
    rows = next(tensor for tensor in checkpoint.tree if tensor.name == "model.rows")
    assert checkpoint.read(rows, np.s_[2:4, 1:3]).tobytes() == whole[2:4, 1:3].tobytes()
    (saved / "__1_0.distcp").unlink()
    assert checkpoint.read(rows, np.s_[:3, :]).tobytes() == whole[:3].tobytes()  # the first rank's own part
    assert "__1_0.distcp is missing" in refusal(cli, "inspect", saved)
    (saved / ".metadata").unlink()
    assert "never finished" in refusal(cli, "inspect", saved)


def test_a_distributed_checkpoint_whose_chunks_are_safetensors(tmp_path):
    from torch.distributed.checkpoint import FileSystemWriter, filesystem, save

    writer = FileSystemWriter(tmp_path / "in", serialization_format=filesystem.SerializationFormat.SAFETENSORS)
    with pytest.warns(UserWarning, match="single process"):
        save(checkpoints.to_torch(ARRAYS) | {"epoch": 3}, storage_writer=writer, no_dist=True)
    shardwright.convert(tmp_path / "in", tmp_path / "out")
    assert converted(tmp_path / "out") == expected(ARRAYS)


def test_npz_in_fortran_order_big_endian_and_with_strings(tmp_path):
    matrix = np.arange(6, dtype="float32").reshape(2, 3)
    arrays = {"f": np.asfortranarray(matrix), "big": matrix.astype(">f4"), "label": np.array("text")}
    written = shardwright.convert(checkpoints.npz(tmp_path, arrays), tmp_path / "out")
    assert converted(tmp_path / "out") == expected({"f": matrix, "big": matrix})
    assert "label" in written.notes[0]


def test_msgpack_keeps_nested_names_and_notes_plain_values(tmp_path):
    state = {"params": {"dense": {"kernel": np.ones((2, 3), "float32")}}, "count": np.int32(4), "lr": 0.1, "no": -300}
    tree = shardwright.inspect(checkpoints.flax_msgpack(tmp_path, state))
    assert described(tree) == {"params/dense/kernel": ((2, 3), "float32"), "count": ((), "int32")}
    assert "lr, no" in tree.notes[0]


@pytest.mark.parametrize("options", [{}, {"use_ocdbt": False}, {"use_zarr3": True}])
def test_orbax_by_manager_step_or_item(tmp_path, options):
    import orbax.checkpoint as ocp

    with ocp.CheckpointManager(tmp_path, item_handlers=ocp.PyTreeCheckpointHandler(**options)) as manager:
        for step in 9, 10:
            manager.save(step, args=ocp.args.PyTreeSave({"layers": [{"w": np.full((2, 3), step, "float32")}]}))
    for source in tmp_path, tmp_path / "10", tmp_path / "10" / "default":
        shardwright.convert(source, tmp_path / "out", overwrite=True)
        assert converted(tmp_path / "out") == expected({"layers/0/w": np.full((2, 3), 10, "float32")})


def test_a_missing_orbax_chunk_is_not_read_as_zeros(cli, tmp_path):
    import orbax.checkpoint as ocp

    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=False)).save(tmp_path / "in", {"w": np.ones(4)})
    (tmp_path / "in" / "w" / "0").unlink()
    assert "w" in refusal(cli, "convert", tmp_path / "in", tmp_path / "out")


def test_a_tensorflow_index_alone_has_shapes_but_no_values(cli, tmp_path):
    prefix = checkpoints.tensorflow(tmp_path, ARRAYS)
    assert described(shardwright.inspect(f"{prefix}.data-00000-of-00001")) == SHAPES
    Path(f"{prefix}.data-00000-of-00001").unlink()
    for source in tmp_path, prefix, f"{prefix}.index":
        assert described(shardwright.inspect(source)) == SHAPES
        assert "model.ckpt.data-00000-of-00001" in refusal(cli, "convert", source, tmp_path / "out")


def test_a_partitioned_tensorflow_variable_is_joined(tmp_path):
    whole = np.arange(12, dtype="float32").reshape(3, 4)

    def entry(*shape):
        return field(1, 1) + field(2, b"".join(field(2, field(1, size)) for size in shape))

    parts, slices, data = [], b"", b""
    for start, length in (0, 1), (1, 3):
        key = b"\0w\0\1\1\2\x80\x7f" + bytes([0x80 + start, 0x80 + length])
        parts.append((key, entry(3, length) + field(4, len(data)) + field(5, 12 * length)))
        slices += field(7, field(1, b"") + field(1, field(1, start) + field(2, length)))
        data += whole[:, start : start + length].tobytes()
    (tmp_path / "a.index").write_bytes(table([(b"", field(1, 1)), *parts, (b"w", entry(3, 4) + slices)]))
    (tmp_path / "a.data-00000-of-00001").write_bytes(data)
    shardwright.convert(tmp_path / "a", tmp_path / "out")
    assert converted(tmp_path / "out") == expected({"w": whole})


def test_a_flipped_bit_in_a_tensorflow_index_is_noticed(cli, tmp_path):
    index = Path(f"{checkpoints.tensorflow(tmp_path, ARRAYS)}.index")
    index.write_bytes(index.read_bytes().replace(b"embed", b"embec"))
    assert "checksum" in refusal(cli, "inspect", index)


def test_a_hub_id_is_read_from_its_headers(hub):
    hub.publish(checkpoints.safetensors_shards)
    assert described(shardwright.inspect("someone/model")) == SHAPES
    assert not list(hub.cache.rglob("*.safetensors"))
    hub.gated = True  # the index is in the cache by now, but no shard is
    with pytest.raises(InputError, match="is gated"):
        shardwright.inspect("someone/model")


def test_what_was_downloaded_serves_offline(hub, tmp_path, monkeypatch):
    hub.publish(checkpoints.safetensors_shards)
    shardwright.convert("someone/model", tmp_path / "online")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    hub.requests.clear()
    shardwright.convert("someone/model", tmp_path / "offline")
    assert converted(tmp_path / "online") == converted(tmp_path / "offline") == expected(ARRAYS)
    assert described(shardwright.inspect("someone/model")) == SHAPES
    with pytest.raises(InputError, match="offline mode"):
        shardwright.inspect("someone/other")
    assert not hub.requests


def test_convert_takes_whatever_weights_a_hub_repository_has(hub, tmp_path):
    (hub.folder / "training_args.bin").write_text("not weights")
    with pytest.raises(InputError, match="no weights"):
        shardwright.convert("someone/model", tmp_path / "out")
    hub.publish(checkpoints.torch_legacy).rename(hub.folder / "pytorch_model.bin")
    (hub.folder / "flax_model.msgpack").write_text("not fetched")
    shardwright.convert("someone/model", tmp_path / "out")
    assert converted(tmp_path / "out") == expected(ARRAYS)
    assert [file.name for file in hub.cache.glob("*/snapshots/*/*")] == ["pytorch_model.bin"]


@pytest.mark.parametrize("read", [open_source, open_values])
def test_a_gated_or_unknown_hub_id_is_named_before_any_model_is_built(hub, read):
    hub.publish(checkpoints.safetensors_shards)
    with pytest.raises(InputError, match="neither a path here nor a model"):
        read("someone/absent")
    hub.gated = True
    with pytest.raises(InputError, match="is gated"):
        read("someone/model")
    hub.gated = "by a mirror"  # which gives no reason
    with pytest.raises(InputError, match="may be gated"):
        read("someone/model")


def test_a_saved_module_has_a_shared_part_under_each_name(tmp_path):
    shared = torch.nn.Embedding(4, 2)
    model = torch.nn.Sequential(shared, torch.nn.Sequential(shared))
    torch.save(model, tmp_path / "model.pt")
    tree = shardwright.inspect(tmp_path / "model.pt")
    assert ([tensor.name for tensor in tree], tree.values, tree.notes) == (list(model.state_dict()), 8, ())


def test_keys_of_any_plain_kind_name_their_tensors(tmp_path):
    keys = [("fc", "w"), 0.999, "_metadata"]
    torch.save({key: torch.ones(2) for key in keys}, tmp_path / "state.pt")
    assert [tensor.name for tensor in shardwright.inspect(tmp_path / "state.pt")] == ["fc.w", "0.999", "_metadata"]
