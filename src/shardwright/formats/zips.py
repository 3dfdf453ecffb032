"""The members of a zip file, read in place where they are not compressed."""

import mmap
import struct
from collections.abc import Callable
from functools import partial
from typing import IO
from zipfile import ZIP_STORED, ZipFile, ZipInfo

Contents = Callable[[], bytes | mmap.mmap]


def locate(
    file: IO[bytes], reopen: Callable[[], IO[bytes]], contents: Contents, member: ZipInfo
) -> tuple[Contents, int]:
    """Some bytes that hold the member, and its offset in them. `contents` gives the whole archive's."""
    if member.compress_type != ZIP_STORED:
        return partial(_inflate, reopen, member), 0
    file.seek(member.header_offset)
    signature, name_bytes, extra_bytes = struct.unpack("<4s22xHH", file.read(30))
    offset = member.header_offset + 30 + name_bytes + extra_bytes
    if signature != b"PK\x03\x04" or offset + member.file_size > file.seek(0, 2):
        raise ValueError(f"the member {member.filename} is not where the directory says")
    return contents, offset


def _inflate(reopen: Callable[[], IO[bytes]], member: ZipInfo) -> bytes:
    data = bytearray()
    with reopen() as file, ZipFile(file) as archive, archive.open(member) as stream:
        while block := stream.read(2**24):
            data += block
    return data  # type: ignore[return-value]
