"""Gives an instance the files that its release brings for it. It runs confined, as the app does.

A seed is copied once, and only where the instance has nothing. What the build left in its $HOME
appears in the instance's: large files as links, and small ones as copies that the app may change.
"""

import json
import os
import shutil
import sys
from typing import TypedDict
from urllib.parse import quote

_LARGE = 256 * 1024
_UNCHANGED = 1  # the time of a copy that the app has not written, and a later release may replace


class Order(TypedDict):
    own: list[tuple[str, str, bool]]  # each path's seed, its place, and whether it is a folder
    data: str
    temporary: str
    builds_home: str
    home: str


def is_needed(order: Order) -> bool:
    return _lacks_downloads(order) or any(
        _lacks_seed(order, seed, place)
        or not os.path.lexists(place if is_folder else os.path.dirname(place))
        for seed, place, is_folder in order["own"]
    )


def seed(order: Order) -> None:
    for seed, place, is_folder in order["own"]:
        os.makedirs(os.path.dirname(place), exist_ok=True)
        if _lacks_seed(order, seed, place):
            if not os.path.lexists(place):
                _copy_whole(seed, place, order["temporary"])
            _touch(_mark(order, place))
        if is_folder and not os.path.lexists(place):
            os.mkdir(place)
    if _lacks_downloads(order):
        _give_downloads(order["builds_home"], order["home"])
        _touch(_downloads_mark(order))


def _lacks_seed(order: Order, seed: str, place: str) -> bool:
    return os.path.lexists(seed) and not os.path.lexists(_mark(order, place))


def _mark(order: Order, place: str) -> str:
    """The mark of a seeded path, by which what the app deletes stays deleted."""
    root = order["data"] if place.startswith(order["data"]) else order["temporary"]
    return f"{root}/.seeded/{quote(os.path.relpath(place, root), safe='')[-200:]}"


def _copy_whole(seed: str, place: str, temporary: str) -> None:
    """Copy under another name first, so that a crash leaves all of the seed or none."""
    partial = f"{temporary}/.seeding"
    shutil.rmtree(partial, ignore_errors=True)
    os.mkdir(partial)
    if os.path.isdir(seed):
        shutil.copytree(seed, f"{partial}/seed", symlinks=True)
    else:
        shutil.copy2(seed, f"{partial}/seed")
    os.rename(f"{partial}/seed", place)


def _lacks_downloads(order: Order) -> bool:
    return os.path.isdir(order["builds_home"]) and not os.path.lexists(_downloads_mark(order))


def _downloads_mark(order: Order) -> str:
    """It lies in ~/.cache, which is not saved, so a restored instance gets its downloads again."""
    release = os.path.basename(os.path.dirname(order["builds_home"]))
    return f"{order['home']}/.cache/.downloads/{release}"


def _give_downloads(builds_home: str, home: str) -> None:
    shutil.rmtree(f"{home}/.cache/.downloads", ignore_errors=True)
    for parent, folders, names in os.walk(builds_home):
        inside = home + parent.removeprefix(builds_home)
        os.makedirs(inside, exist_ok=True)
        links = [name for name in folders if os.path.islink(f"{parent}/{name}")]
        for source, place in ((f"{parent}/{name}", f"{inside}/{name}") for name in names + links):
            if os.path.lexists(place) and _is_from_a_build(place):
                os.unlink(place)
            if os.path.lexists(place):
                continue
            if os.path.islink(source) or os.path.getsize(source) >= _LARGE:
                os.symlink(source, place)
            else:
                shutil.copy(source, place)
                os.utime(place, (_UNCHANGED, _UNCHANGED))


def _is_from_a_build(place: str) -> bool:
    if os.path.islink(place):
        return "/builds/" in os.readlink(place)
    return os.path.getmtime(place) == _UNCHANGED


def _touch(path: str) -> None:
    os.makedirs(os.path.dirname(path), exist_ok=True)
    os.close(os.open(path, os.O_CREAT, 0o600))


if __name__ == "__main__":
    seed(json.loads(sys.argv[1]))
