"""A piece of a file: named by the SHA-256 of its content, and stored as Zstandard."""

import hashlib
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

import xxhash
import zstandard

SIZE = 4 * 1024 * 1024
PIECE = 64 * 1024  # the unit in which the log compares and stores changes
PIECE_HASH = 16  # bytes

# A frame that `zstd -d` skips. Its CRC also covers the bits that decompression ignores.
_TRAILER = struct.Struct("<III")
_SKIPPABLE = 0x184D2A50


def split(file: BinaryIO) -> Iterator[tuple[str, bytes]]:
    while content := file.read(SIZE):
        yield hashlib.sha256(content).hexdigest(), content


def piece_hashes(content: bytes | memoryview) -> bytes:
    if 0 < len(content) <= PIECE:
        return xxhash.xxh3_128_digest(content)
    view = memoryview(content)
    return b"".join(
        [xxhash.xxh3_128_digest(view[at : at + PIECE]) for at in range(0, len(view), PIECE)]
    )


def encode(content: bytes) -> bytes:
    frame = zstandard.compress(content, 1)
    return frame + _trailer(frame)


def decode(name: str, stored: bytes) -> bytes | None:
    """A chunk's content, or None if it is damaged in any way."""
    content = decompress(stored, SIZE)
    return content if content is not None and hashlib.sha256(content).hexdigest() == name else None


def decompress(stored: bytes, most: int) -> bytes | None:
    frame, trailer = stored[: -_TRAILER.size], stored[-_TRAILER.size :]
    if trailer != _trailer(frame):
        return None
    try:
        return zstandard.ZstdDecompressor().stream_reader(frame).read(most)
    except zstandard.ZstdError:
        return None


def _trailer(frame: bytes) -> bytes:
    return _TRAILER.pack(_SKIPPABLE, 4, zlib.crc32(frame))
