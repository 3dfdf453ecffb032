"""NumPy's zip of `.npy` files."""

from functools import partial
from itertools import accumulate
from operator import mul
from pathlib import Path
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from shardwright.core.errors import InputError
from shardwright.core.names import abridge
from shardwright.core.param_tree import Tensor, checked_tree
from shardwright.formats.checkpoint import Checkpoint, Stored, Window, in_one_piece, left_out, mapped
from shardwright.formats.zips import locate


def read_npz(path: Path) -> Checkpoint:
    tensors, pieces, others, guessed = [], {}, [], []
    with path.open("rb") as file, ZipFile(file) as archive:
        for member in archive.infolist():
            name = member.filename.removesuffix(".npy")
            if name == member.filename:
                others.append(name)
                continue
            with archive.open(member) as stream:
                read_header: Any = (
                    npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
                )
                shape, fortran, dtype = read_header(stream)
                header_bytes = stream.tell()
            if dtype.hasobject:
                raise InputError(f"{path}: {name} is a pickled object, which we never load. Save it as plain arrays.")
            if dtype == np.dtype("V2"):
                guessed.append(name)
            tensor = Tensor(
                name, shape, "string" if dtype.kind in "SU" else "bfloat16" if name in guessed[-1:] else dtype.name
            )
            if member.file_size < header_bytes + tensor.values * dtype.itemsize:
                raise InputError(f"{path}: the values of {name} are truncated.")
            contents, offset = locate(file, partial(path.open, "rb"), partial(mapped, path), member, f"{path}: {name}")
            strides = tuple(accumulate((1, *shape), mul))[:-1] if fortran else None
            values = Stored(contents, offset + header_bytes, shape, dtype.itemsize, strides)
            pieces[name] = in_one_piece(tensor, partial(_swapped, values, dtype) if dtype.byteorder == ">" else values)
            tensors.append(tensor)
    notes = [f"Read as bfloat16, which NumPy saves as two untyped bytes: {abridge(guessed)}."] * bool(guessed)
    return Checkpoint(checked_tree(str(path), tensors, notes + left_out(others)), pieces)


def _swapped(values: Stored, dtype: np.dtype, window: Window) -> NDArray:
    raw = values(window)
    return raw.view(dtype).byteswap().view(raw.dtype)
