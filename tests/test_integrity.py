"""What is read is what was saved last: damage is found, and a folder with two saves gives the later."""

import copy
import os

import numpy as np
import pytest
import torch
from oracle import assert_close
from safetensors.torch import load_file, save_file
from test_storage import plan_by_modules
from torch import nn

import shardwright
import shardwright.torch as swt
from shardwright import InputError
from shardwright.formats.format_detection import open_values


def split_of(model, **options):
    return swt.parallelize(model, plan_by_modules(model, devices=1), device="cpu", **options)


def layers():
    return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64))


def damage(folder, values, size_bytes=4096):
    """Zeroes bytes of the file that holds these values, from where they start."""
    wanted = values.detach().numpy().tobytes()
    [file] = [file for file in folder.rglob("*") if file.is_file() and wanted in file.read_bytes()]
    data = file.read_bytes()
    at = data.index(wanted)
    file.write_bytes(data[:at] + bytes(size_bytes) + data[at + size_bytes :])


SAVES = {
    "checkpoint": lambda split, path: split.save_checkpoint(path),
    "pretrained": lambda split, path: split.save_pretrained(path),
    "torch": lambda split, path: torch.save(split.model.state_dict(), path / "model.pt"),
    "npz": lambda split, path: np.savez(path / "model.npz", **split.model.state_dict()),
}


@pytest.mark.parametrize("kind", SAVES)
def test_zeros_inside_a_tensor_are_found_when_it_is_read(tmp_path, kind):
    SAVES[kind](split := split_of(layers()), tmp_path)
    assert_close(split_of(layers(), weights=tmp_path).model.state_dict(), split.model.state_dict())
    damage(tmp_path, split.model[1].weight[20])
    assert shardwright.inspect(tmp_path).values == 2 * 65 * 64
    with pytest.raises(InputError, match=r"1\.weight.* is damaged"):
        split_of(layers(), weights=tmp_path)
    with pytest.raises(InputError, match="is damaged"):
        shardwright.convert(tmp_path, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("where", ["weight", "optimizer", "metadata", "manifest"])
def test_a_damaged_checkpoint_changes_nothing(tmp_path, where):
    split = split_of(model := layers())
    optimizer = torch.optim.AdamW(split.parameters())
    model(torch.randn(3, 64)).square().sum().backward()
    optimizer.step()
    split.save_checkpoint(tmp_path, optimizer, {"step": 1000})
    if where == "manifest":
        (file := tmp_path / "checkpoint.json").write_text(file.read_text().replace('"step", 1000', '"step", 1001'))
    elif where == "metadata":
        (file := next(tmp_path.glob("*/model/.metadata"))).write_bytes(file.read_bytes().replace(b"1.bias", b"1.bibs"))
    else:
        damage(tmp_path, (model[1].weight if where == "weight" else optimizer.state[model[1].weight]["exp_avg"])[20])
    optimizer.step()
    before = copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))
    with pytest.raises(InputError, match="is damaged"):
        split.load_checkpoint(tmp_path, optimizer)
    assert_close((model.state_dict(), optimizer.state_dict()["state"]), before)


def test_a_window_reads_only_the_chunks_under_it(tmp_path, monkeypatch):
    monkeypatch.setattr("shardwright.torch.storage.distributed_writer.CHUNK_BYTES", 4096)
    torch.serialization.set_crc32_options(False)
    try:
        (split := split_of(layers())).save_checkpoint(tmp_path)
    finally:
        torch.serialization.set_crc32_options(True)
    damage(tmp_path, (weight := split.model[0].weight.detach())[40], 4)
    checkpoint = open_values(str(tmp_path))
    tensor = next(tensor for tensor in checkpoint.tree if tensor.name == "0.weight")
    assert checkpoint.read(tensor, (slice(0, 32), slice(0, 64))).tobytes() == weight[:32].numpy().tobytes()
    with pytest.raises(InputError, match="is damaged"):
        checkpoint.read(tensor, (slice(32, 64), slice(0, 64)))


def test_a_folder_gives_its_latest_weights_whatever_the_files_times(tmp_path):
    split, folder = split_of(layers()), tmp_path / "run"
    for number, kind in enumerate(["pretrained", "checkpoint", "pretrained", "pretrained", "checkpoint"]):
        nn.init.constant_(split.model[0].bias, number)
        SAVES[kind](split, folder)
        os.utime(next(folder.glob("checkpoint.json" if kind == "checkpoint" else "*.index.json")), (0, 0))
        shardwright.convert(folder, tmp_path / "out", overwrite=True)
        assert_close(load_file(tmp_path / "out"), dict(split.model.state_dict()))
        assert split_of(layers(), weights=folder).model[0].bias[0] == number
    save_file({"other": torch.ones(1)}, folder / "model.safetensors")  # another tool's, which only its time dates
    assert [tensor.name for tensor in shardwright.inspect(folder)] == ["other"]
    os.utime(folder / "model.safetensors", (1, 1))
    split.save_checkpoint(folder)
    assert len(shardwright.inspect(folder).tensors) == 4
