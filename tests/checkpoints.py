"""Small checkpoints in every format, written by the format's own library where we depend on it."""

import json
import struct
import warnings

import ml_dtypes
import numpy as np

from shardwright.core.dtypes import DTYPES
from shardwright.formats.leveldb import MAGIC, masked_crc32c


def random_bits(shape, dtype, seed=0):
    """Any bit pattern, so that NaNs with payloads, infinities and denormals all occur."""
    dtype = np.dtype(dtype)
    data = np.random.default_rng(seed).bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


ARRAYS = {
    "embed": random_bits((24, 8), "float32", 1),
    "h0_w": random_bits((2, 8, 16), ml_dtypes.bfloat16, 2),
    "h1_w": random_bits((8, 4), "float16", 3),
    "ids": random_bits((3,), "int32", 4),
    "mask": np.array([True, False, True]),
    "step": np.array(7, "int32"),
}


def to_torch(arrays):
    import torch

    return {
        name: torch.frombuffer(bytearray(a.tobytes()), dtype=getattr(torch, a.dtype.name)).reshape(a.shape)
        for name, a in arrays.items()
    }


def safetensors_file(folder, arrays):
    from safetensors.numpy import save_file

    save_file(arrays, folder / "model.safetensors")
    return folder / "model.safetensors"


def safetensors_shards(folder, arrays):
    from safetensors.numpy import save_file

    files = {name: f"model-{1 + index % 2:05}-of-00002.safetensors" for index, name in enumerate(arrays)}
    for file in set(files.values()):
        save_file({name: arrays[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def torch_zip(folder, arrays, **options):
    import torch

    torch.save(to_torch(arrays), folder / "model.pt", **options)
    return folder / "model.pt"


def torch_legacy(folder, arrays):
    return torch_zip(folder, arrays, _use_new_zipfile_serialization=False)


def torch_distributed(folder, arrays):
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings(action="ignore"):
        dcp.save(to_torch(arrays), checkpoint_id=folder, no_dist=True)
    return folder


def flax_msgpack(folder, arrays):
    from flax.serialization import msgpack_serialize

    (folder / "flax_model.msgpack").write_bytes(msgpack_serialize(dict(arrays)))
    return folder / "flax_model.msgpack"


def chunked_msgpack(folder, arrays):
    from unittest.mock import patch

    with patch("flax.serialization.MAX_CHUNK_SIZE", 52):
        return flax_msgpack(folder, arrays)


def orbax(folder, arrays):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", arrays)
    return folder / "orbax"


def npz(folder, arrays):
    np.savez(folder / "model.npz", **arrays)
    return folder / "model.npz"


def compressed_npz(folder, arrays):
    np.savez_compressed(folder / "model.npz", **arrays)
    return folder / "model.npz"


def tensorflow(folder, arrays):
    """checks/ reads bundles that TensorFlow itself wrote."""
    entries, data = [(b"", field(1, 1))], b""
    for name, array in sorted(arrays.items()):
        shape = b"".join(field(2, field(1, size)) for size in array.shape)
        entry = field(1, DTYPES[array.dtype.name].tensorflow_code) + field(2, shape)
        entries.append((name.encode(), entry + field(4, len(data)) + field(5, array.nbytes)))
        data += array.tobytes()
    (folder / "model.ckpt.index").write_bytes(table(entries))
    (folder / "model.ckpt.data-00000-of-00001").write_bytes(data)
    (folder / "checkpoint").write_text('model_checkpoint_path: "/elsewhere/model.ckpt"\n')
    return folder / "model.ckpt"


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(8 * number) + varint(value)
    return varint(8 * number + 2) + varint(len(value)) + value


def table(entries):
    def block(pairs):
        rows = b"".join(b"\0" + varint(len(key)) + varint(len(value)) + key + value for key, value in pairs)
        content = rows + struct.pack("<IIB", 0, 1, 0)
        return content + struct.pack("<I", masked_crc32c(content))

    data = block(entries)
    index = block([(b"\xff", varint(0) + varint(len(data) - 5))])
    return data + index + (b"\0\0" + varint(len(data)) + varint(len(index) - 5)).ljust(40, b"\0") + MAGIC


WRITERS = (
    safetensors_file,
    safetensors_shards,
    torch_zip,
    torch_legacy,
    torch_distributed,
    flax_msgpack,
    chunked_msgpack,
    orbax,
    npz,
    compressed_npz,
    tensorflow,
)


def converted(path):
    """Each tensor's dtype, shape and bytes, as the safetensors library reads them."""
    from safetensors import deserialize

    return {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in deserialize(path.read_bytes())}


def expected(arrays):
    return {name: (DTYPES[a.dtype.name].safetensors, a.shape, a.tobytes()) for name, a in arrays.items()}


def described(tree):
    return {tensor.name: (tensor.shape, tensor.dtype) for tensor in tree}
