"""Reads NumPy's zip of `.npy` files."""

from functools import partial
from itertools import accumulate
from operator import mul
from pathlib import Path
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.core.param_tree import Tensor, checked_tree
from shardwright.formats.checkpoint import Checkpoint, RawArray, Stored, Window, in_one_piece, left_out, mapped
from shardwright.formats.zip_members import locate


def read_npz(path: Path) -> Checkpoint:
    tensors, pieces, others, guessed = [], {}, [], []
    with path.open("rb") as file, ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name == member.filename:
                others.append(name)
                continue
            with archive.open(member) as stream:
                read = npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
                shape, fortran, dtype = read(stream)
                header_bytes = stream.tell()
            if dtype.hasobject:
                raise InputError(f"{path}: {name} is a pickled object, which we never load. Save it as plain arrays.")
            tensor = Tensor(name, shape, "string" if dtype.kind in "SU" else dtype.name)
            if dtype == np.dtype("V2"):
                guessed.append(name)
                tensor = tensor._replace(dtype="bfloat16")
            if member.file_size < header_bytes + tensor.values * dtype.itemsize:
                raise InputError(f"{path}: the values of {name} are truncated.")
            contents, offset = locate(file, partial(path.open, "rb"), partial(mapped, path), member, f"{path}: {name}")
            strides = tuple(accumulate((1, *shape), mul))[:-1] if fortran else None
            values = Stored(contents, offset + header_bytes, shape, dtype.itemsize, strides)
            pieces[name] = in_one_piece(tensor, partial(_swapped, values, dtype) if dtype.byteorder == ">" else values)
            tensors.append(tensor)
    notes = [f"Read as bfloat16, which NumPy saves as two untyped bytes: {abridge(guessed)}."] if guessed else []
    return Checkpoint(checked_tree(str(path), tensors, notes + left_out(others)), pieces)


def _swapped(values: Stored, dtype: np.dtype, window: Window) -> RawArray:
    raw = values(window)
    return raw.view(dtype).byteswap().view(raw.dtype)
