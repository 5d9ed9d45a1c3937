"""How much room a disk counts as having."""

import os
from types import SimpleNamespace

import pytest

from carlos.base.disk import Room

MB = 2**20


@pytest.mark.parametrize(
    ("inodes", "free_inodes", "free", "taken_by_a_mb"),
    [
        (1000, 0, 0, 4096),
        (1000, 100, 100 * MB, 4096),
        (1000, 900, 500 * MB, MB),
        (0, 0, 500 * MB, MB),
    ],
    ids=["none left", "few inodes", "enough inodes", "it counts none"],
)
def test_a_lack_of_inodes_counts_in_files(monkeypatch, inodes, free_inodes, free, taken_by_a_mb):
    disk = SimpleNamespace(
        f_frsize=MB, f_blocks=1000, f_bavail=500, f_files=inodes, f_favail=free_inodes
    )
    monkeypatch.setattr(os, "statvfs", lambda _: disk)
    room = Room.at("/")
    assert (room.free, room.as_space_taken(MB)) == (free, taken_by_a_mb)
