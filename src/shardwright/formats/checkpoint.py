"""The `Checkpoint` that every reader returns: shapes at once, and values only when they are asked for."""

import mmap
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from shardwright.core.errors import InputError, ShardwrightError, summary
from shardwright.core.names import abridge
from shardwright.core.param_tree import ParamTree, Tensor

if TYPE_CHECKING:  # reading shapes must not wait for NumPy to load
    from numpy.typing import NDArray

RawArray: TypeAlias = "NDArray"  # of `raw_dtype`
Window = tuple[slice, ...]
Bounds = list[tuple[int, int]]  # a start and a stop in each dimension
Contents = Callable[[], bytes | bytearray | memoryview | mmap.mmap]


class Piece(NamedTuple):
    """A box of a tensor. `read(window)` returns that part of the box, as raw bytes of the tensor's item size."""

    start: tuple[int, ...]
    shape: tuple[int, ...]
    read: Callable[[Window], RawArray]


@dataclass(frozen=True)
class Checkpoint:
    tree: ParamTree
    pieces: Mapping[str, Sequence[Piece]] = field(default_factory=dict)
    no_values: str | None = None  # why the values cannot be read, if they cannot
    metadata: Mapping[str, str] = field(default_factory=dict)
    numbers: Mapping[str, int | float] = field(default_factory=dict)  # plain ones beside the tensors, such as a step

    def read(self, tensor: Tensor, window: Window | None = None) -> RawArray:
        """Reads only the pieces that the window overlaps. The result may be a read-only view of the file."""
        import numpy as np

        bounds = _bounds(tensor, window)
        shape = tuple(stop - start for start, stop in bounds)
        result = np.empty(shape, raw_dtype(tensor.item_bytes))  # pages are not touched unless we fill them
        for overlap, values in self._parts(tensor, bounds):
            if overlap == bounds:
                return values
            result[tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(overlap, bounds, strict=True))] = values
        return result

    def check(self, tensor: Tensor, window: Window | None = None) -> None:
        """Raises whatever reading the window would, and copies nothing."""
        for _ in self._parts(tensor, _bounds(tensor, window)):
            pass

    def _parts(self, tensor: Tensor, bounds: Bounds) -> Iterator[tuple[Bounds, RawArray]]:
        for piece in self.pieces[tensor.name] if all(start < stop for start, stop in bounds) else ():
            overlap = [
                (max(a, at), min(b, at + n)) for (a, b), at, n in zip(bounds, piece.start, piece.shape, strict=True)
            ]
            if all(a < b for a, b in overlap):
                with reading(tensor.name, "tensor"):
                    values = piece.read(
                        tuple(slice(a - at, b - at) for (a, b), at in zip(overlap, piece.start, strict=True))
                    )
                yield overlap, values


def _bounds(tensor: Tensor, window: Window | None) -> Bounds:
    if not window:
        return [(0, size) for size in tensor.shape]
    return [part.indices(size)[:2] for part, size in zip(window, tensor.shape, strict=True)]


def raw_dtype(item_bytes: int) -> str:
    """The dtype of plain bits in which values travel: NumPy has no bfloat16, and a copy must not touch a NaN."""
    return f"<u{item_bytes}" if item_bytes <= 8 else f"V{item_bytes}"


def in_one_piece(tensor: Tensor, read: Callable[[Window], RawArray]) -> list[Piece]:
    return [Piece((0,) * len(tensor.shape), tensor.shape, read)]


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor's values inside some bytes. Calling it reads a window."""

    open: Contents
    offset: int
    shape: tuple[int, ...]
    item_bytes: int
    strides: tuple[int, ...] | None = None  # in items; row-major if None

    def __call__(self, window: Window) -> RawArray:
        import numpy as np

        strides = self.strides and tuple(stride * self.item_bytes for stride in self.strides)
        values: Any = np.ndarray(self.shape, raw_dtype(self.item_bytes), self.open(), self.offset, strides)
        return values[*window, ...]


@dataclass(slots=True)
class Checked:
    """`Contents` of which one span is compared with its CRC-32 when first read. What is never read is not checked."""

    open: Contents
    offset: int
    size_bytes: int
    crc32: int
    what: str
    passed: bool = False

    def __call__(self) -> Any:
        data = self.open()
        if not self.passed:
            require_checksum(memoryview(data)[self.offset : self.offset + self.size_bytes], self.crc32, self.what)
            self.passed = True
        return data


def require_checksum(data: bytes | memoryview, crc32: int, what: object) -> None:
    if zlib.crc32(data) != crc32:
        raise InputError(
            f"{what} is damaged: its bytes do not match the checksum that was saved with them. Use another copy."
        )


def mapped(path: Path) -> mmap.mmap:
    """Maps a file. Only the pages that are touched are read, and they leave memory with their last view."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def require_length(path: Path, needed_bytes: int, what: str) -> None:
    if not path.is_file():
        raise InputError(f"{path} is missing. It should hold {what}.")
    if path.stat().st_size < needed_bytes:
        raise InputError(
            f"{path} is truncated: it has {path.stat().st_size:,} bytes, but {what} ends at {needed_bytes:,}."
        )


def require_tiling(tensor: Tensor, pieces: Sequence[Piece], where: object) -> None:
    """Refuses pieces that lie outside the tensor, or that have another number of values in all."""
    inside = all(
        0 <= at <= size - n
        for piece in pieces
        for at, n, size in zip(piece.start, piece.shape, tensor.shape, strict=True)
    )
    boxes = {piece.start: prod(piece.shape) for piece in pieces if prod(piece.shape)}
    if not inside or sum(boxes.values()) != tensor.values:
        raise InputError(f"{where}: the stored parts of {tensor.name} do not add up to its shape {list(tensor.shape)}.")


def beside(index: Path, name: object) -> Path:
    """A file that an index names. It must not lead out of the checkpoint's folder."""
    if not isinstance(name, str) or Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{index} names the file {name!r:.80}, which is not inside its folder.")
    return index.parent / name


def left_out(names: Sequence[str]) -> list[str]:
    return [f"Left out, as they are not tensors: {abridge(names, 6)}."] if names else []


@contextmanager
def reading(where: object, kind: str) -> Iterator[None]:
    """Turns any failure of a parser, which a damaged file can trip anywhere, into one line with the file's name."""
    try:
        yield
    except ShardwrightError:
        raise
    except OSError as error:
        raise InputError(f"{error.filename or where}: {error.strerror or error}.") from error
    except Exception as error:
        raise InputError(
            f"{where} is not a readable {kind}; it may be truncated or damaged. {summary(error)}"
        ) from error
