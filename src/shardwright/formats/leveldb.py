"""A LevelDB table, and the protobuf wire format: together they make a TensorFlow checkpoint's index."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

MAGIC = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_MAX_KEY_BYTES = 4096


class Cursor:
    def __init__(self, data: bytes) -> None:
        self.data, self.at = data, 0

    def __bool__(self) -> bool:
        return self.at < len(self.data)

    def take(self, count: int) -> bytes:
        if self.at + count > len(self.data):
            raise ValueError("a field runs past the end of its block")
        self.at += count
        return self.data[self.at - count : self.at]

    def varint(self) -> int:
        value = 0
        for shift in range(0, 70, 7):
            byte = self.data[self.at]
            self.at += 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("a number is too long")


def table_entries(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    if not data.endswith(MAGIC) or len(data) < _FOOTER_BYTES:
        raise ValueError("its footer is missing")
    footer = Cursor(data[-_FOOTER_BYTES:])
    footer.varint(), footer.varint()  # the meta index, which is empty
    end = 0
    for _, handle in _block_entries(_block(data, footer.varint(), footer.varint())):
        cursor = Cursor(handle)
        offset, size = cursor.varint(), cursor.varint()
        if offset < end:
            raise ValueError("its blocks overlap")
        end = offset + size
        yield from _block_entries(_block(data, offset, size))


def _block(data: bytes, offset: int, size: int) -> bytes:
    content, stored = data[offset : offset + size + 1], data[offset + size + 1 : offset + size + 5]
    if masked_crc32c(content).to_bytes(4, "little") != stored:
        raise ValueError(f"the block at byte {offset:,} fails its checksum")
    return _unsnappy(content[:-1]) if content[-1] else content[:-1]


def _block_entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """A block's keys and values. Each key says how much it shares with the last. Restart points end the block."""
    restarts = int.from_bytes(block[-4:], "little")
    cursor, key = Cursor(block[: -4 * (restarts + 1)]), b""
    while cursor:
        shared, own, value_bytes = cursor.varint(), cursor.varint(), cursor.varint()
        key = key[:shared] + cursor.take(own)
        if len(key) > _MAX_KEY_BYTES:
            raise ValueError("a name is too long")
        yield key, cursor.take(value_bytes)


def _unsnappy(data: bytes) -> bytes:
    """Decompresses Snappy, which early versions of TensorFlow used for the blocks."""
    cursor, result = Cursor(data), bytearray()
    expected = cursor.varint()
    while cursor:
        length, kind = divmod(cursor.take(1)[0], 4)
        if kind == 0:
            result += cursor.take(1 + (length if length < 60 else int.from_bytes(cursor.take(length - 59), "little")))
            continue
        distance = int.from_bytes(cursor.take(2 ** (kind - 1)), "little") + (length >> 3 << 8 if kind == 1 else 0)
        if not 0 < distance <= len(result):
            raise ValueError("a compressed block is damaged")
        for _ in range(4 + length % 8 if kind == 1 else 1 + length):
            result.append(result[-distance])
    if len(result) != expected:
        raise ValueError("a compressed block is damaged")
    return bytes(result)


@cache
def _crc_table() -> list[int]:
    table = list(range(256))
    for _ in range(8):
        table = [value >> 1 ^ (0x82F63B78 if value & 1 else 0) for value in table]
    return table


def masked_crc32c(data: bytes) -> int:
    table, crc = _crc_table(), 0xFFFFFFFF
    for byte in data:
        crc = table[(crc ^ byte) & 0xFF] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class Message:
    """A protobuf message without a schema: the values of each field number."""

    def __init__(self, data: bytes) -> None:
        self.fields: dict[int, list[Any]] = defaultdict(list)
        cursor = Cursor(data)
        while cursor:
            number, wire_type = divmod(cursor.varint(), 8)
            if wire_type == 0:
                self.fields[number].append(cursor.varint())
            else:
                self.fields[number].append(cursor.take(cursor.varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]))

    def number(self, field: int, default: int = 0) -> int:
        return self.fields[field][-1] + 0 if field in self.fields else default

    def messages(self, field: int) -> list["Message"]:
        return [Message(data) for data in self.fields.get(field, ())]
