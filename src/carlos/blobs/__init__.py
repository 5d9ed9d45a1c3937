"""The store: named bytes in a directory or an S3 bucket. Every call blocks."""

from carlos.blobs.address import parse_store
from carlos.blobs.directory import DirectoryStore
from carlos.blobs.interface import MARKER, Store
from carlos.blobs.s3 import S3Store

__all__ = [
    "MARKER",
    "DirectoryStore",
    "S3Store",
    "Store",
    "parse_store",
]
