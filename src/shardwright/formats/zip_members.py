"""The members of a zip file, read in place where they are not compressed."""

import io
import struct
from collections.abc import Callable
from functools import partial
from typing import IO, Any
from zipfile import ZIP_STORED, ZipFile, ZipInfo

from shardwright.formats.checkpoint import Checked, Contents

Opener = Callable[[], Any]  # returns a binary file


class BufferFile(io.RawIOBase):
    """A file over a buffer. `BytesIO` would copy it, and so read all of a mapped archive."""

    def __init__(self, buffer: memoryview) -> None:
        self.buffer, self.at = buffer, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        target = offset + (0, self.at, len(self.buffer))[whence]
        if target < 0:
            raise OSError("an offset lies before its start")
        self.at = target
        return target

    def readinto(self, target: Any) -> int:
        part = self.buffer[self.at : self.at + len(target)]
        target[: len(part)] = part
        self.at += len(part)
        return len(part)


def locate(file: IO[bytes], reopen: Opener, contents: Contents, member: ZipInfo, what: str) -> tuple[Contents, int]:
    """Some bytes that hold the member, and its offset in them. `contents` gives the whole archive's.

    Reading them checks the member's CRC, and names it `what` if it is damaged.
    """
    if member.compress_type != ZIP_STORED:
        return partial(_inflate, reopen, member), 0
    file.seek(member.header_offset)
    signature, name_bytes, extra_bytes = struct.unpack("<4s22xHH", file.read(30))
    offset = member.header_offset + 30 + name_bytes + extra_bytes
    if signature != b"PK\x03\x04" or offset + member.file_size > file.seek(0, 2):
        raise ValueError(f"the member {member.filename} is not where the directory says")
    return Checked(contents, offset, member.file_size, member.CRC, what), offset


def _inflate(reopen: Opener, member: ZipInfo) -> bytearray:
    data = bytearray()
    with reopen() as file, ZipFile(file) as archive, archive.open(member) as stream:
        while block := stream.read(2**24):
            data += block
    return data
