"""A piece of a file: named by the SHA-256 of its content, and stored as Zstandard."""

import hashlib
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import zstandard

SIZE = 4 * 1024 * 1024

# A frame that `zstd -d` skips. Its CRC also covers the bits that decompression ignores.
_TRAILER = struct.Struct("<III")
_SKIPPABLE = 0x184D2A50


def split(file: BinaryIO) -> Iterator[tuple[str, bytes]]:
    while content := file.read(SIZE):
        yield hashlib.sha256(content).hexdigest(), content


def encode(content: bytes) -> bytes:
    frame = zstandard.compress(content, 1)
    return frame + _trailer(frame)


def decode(name: str, stored: bytes) -> bytes | None:
    """None if it is damaged in any way."""
    frame, trailer = stored[: -_TRAILER.size], stored[-_TRAILER.size :]
    if trailer != _trailer(frame):
        return None
    try:
        content = zstandard.ZstdDecompressor().stream_reader(frame).read(SIZE)
    except zstandard.ZstdError:
        return None
    return content if hashlib.sha256(content).hexdigest() == name else None


def _trailer(frame: bytes) -> bytes:
    return _TRAILER.pack(_SKIPPABLE, 4, zlib.crc32(frame))
