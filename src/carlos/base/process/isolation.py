"""What a member's code may reach on this machine."""

import os
import re
import stat
import subprocess
import sys
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from subprocess import DEVNULL, PIPE

from carlos.base.process.programs import command_for
from carlos.base.sandbox import landlock, seccomp
from carlos.base.sandbox.spawner import Sandbox
from carlos.model.errors import CarlosError

_SYSTEM = "/usr /bin /sbin /lib /lib32 /lib64 /etc /opt /proc /sys /nix/store /snap"
_DEVICES = "/dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty"
_BUSES = ("/run/user", "/run/dbus")  # on which a service manager would run anything
_BESIDE_PROGRAMS = ("lib", "lib64", "libexec", "include", "ssl", "pyvenv.cfg")
NEEDS_USER_NAMESPACES = (
    "allow unprivileged user namespaces, on Ubuntu with "
    "`sysctl kernel.apparmor_restrict_unprivileged_userns=0`"
)
NEEDS_WHOLE_PROC = "run the box where no part of /proc is masked, as it is in a container"
_NOT_REACHED = re.compile(
    "connection refused|ECONNREFUSED|connect.{0,200}(EACCES|Permission denied)", re.IGNORECASE
)
_REFUSED = re.compile(
    "Permission denied|Read-only file system|EACCES|EROFS|unable to open database", re.IGNORECASE
)


@dataclass(frozen=True)
class Access:
    """What one launch has besides the system."""

    read: Sequence[Path] = ()
    write: Sequence[Path] = ()
    # Directories that hold all of `write`. A rename works only within one of them.
    areas: Sequence[Path] = ()
    ports: Sequence[int] | None = ()  # to listen on; None: any
    read_only: Sequence[Path] = ()  # until the mount helper makes parts of them writable
    # Among apps' directories, only these, `areas` and `read_only` are in sight, but for `hidden`.
    shown: Sequence[Path] = ()
    hidden: Sequence[Path] = ()


@dataclass(frozen=True)
class Isolation:
    readable: Sequence[str]
    writable: Sequence[str]
    private: Sequence[Path]
    covered: Sequence[str]
    has_own_mounts: bool
    has_own_processes: bool
    within_a_template: Sequence[str]  # fewer rules, as the template's own hide the rest

    @classmethod
    def on_this_machine(
        cls,
        private: Iterable[Path],
        covered: Sequence[Path],
        read: Iterable[Path] = (),
        write: Iterable[Path] = (),
    ) -> "Isolation":
        """The rules for this machine. Nothing in `private` is opened, even below a path that is.

        `covered` is private too, and looks empty, because apps have unix sockets there.
        """
        if landlock.abi() < landlock.OLDEST_ABI:
            raise CarlosError(
                "apps cannot be isolated, as this kernel has no usable Landlock",
                "run Linux 5.19 or newer with landlock in its lsm= list, "
                "or pass --no-isolation if you trust every app",
            )
        trial = subprocess.Popen(command_for("processes"), stdout=PIPE, stderr=DEVNULL)
        boxes_own = [path.resolve() for path in (*private, *covered)]
        hidden = [*boxes_own, *(path.resolve() for path in _roots_secrets())]
        system = [*map(Path, _SYSTEM.split()), *_programs(), *_name_servers(), *read]
        readable = list(_around(system, hidden))
        writable = [*_DEVICES.split(), *_around(write, hidden)]
        covers = [*map(str, covered), *filter(os.path.isdir, _BUSES)]
        coarse = list(_around(system, boxes_own))
        own = trial.communicate()[0].split()
        return cls(
            readable, writable, hidden, covers, b"mounts" in own, b"processes" in own, coarse
        )

    def gaps(self) -> dict[str, str]:
        """What is not enforced, each with what would enforce it."""
        hides = self.has_own_processes
        enforced = {
            "file modes": self.has_own_mounts,
            "command lines": hides,
            "signals": hides or landlock.abi() >= 6,
            "unix sockets": self.has_own_mounts or landlock.abi() >= 9,
        }
        needs = NEEDS_WHOLE_PROC if self.has_own_mounts else NEEDS_USER_NAMESPACES
        gaps = {name: needs for name, is_enforced in enforced.items() if not is_enforced}
        return gaps | ({} if seccomp.program() else {"resource limits": "use x86-64 or arm64"})

    def also(self, paths: Iterable[Path]) -> list[Path]:
        """These paths, without what is private."""
        return list(map(Path, _around(paths, self.private)))

    def uncovered(self, access: Access) -> list[str]:
        """The instances' directories that a template sees, and each of its children must not."""
        return [os.path.realpath(path) for path in access.read_only]

    def sandbox(self, access: Access, *, may_mount: bool, is_offline: bool) -> Sandbox:
        remounted = [*self.writable, *map(str, access.areas)]
        # A rule on one of those directories is lost to a child for which it is covered.
        covers = self.covered if access.read_only else ()
        return Sandbox(
            read=[
                *(self.readable if may_mount else self.within_a_template),
                *map(str, access.read),
            ],
            write=[*self.writable, *map(str, (*access.write, *access.read_only)), *covers],
            ports=None if access.ports is None else [0, *access.ports],  # 0: the kernel picks
            covered=list(self.covered),
            shown=list(map(str, (*access.shown, *access.read_only))),
            hidden=list(map(str, access.hidden)),
            is_offline=is_offline,
            remounted=remounted if self.has_own_mounts and may_mount else None,
        )


def hint_at_refusal(output: str) -> str:
    if _NOT_REACHED.search(output):
        return (
            "a member's app reaches the box's loopback and private addresses only if the operator "
            "names them in --allow-connect"
        )
    if not _REFUSED.search(output):
        return ""
    return (
        "an app should listen on $PORT or $CARLOS_SOCKET, and may write only to $CARLOS_DATA_DIR, "
        "$TMPDIR and its kept paths, so add the path to `keep` in carlos.toml, or keep the "
        "database at $CARLOS_DB"
    )


def _programs() -> Iterator[Path]:
    """The directories of interpreters, which often lie outside the system's, even in a home."""
    yield from map(Path, (sys.base_prefix, sys.prefix))
    for directory in filter(Path.is_absolute, map(Path, os.get_exec_path())):
        if directory.name == "shims":  # of pyenv and its like, which lead into their parent
            yield directory.parent
        yield directory
        yield from (directory.parent / name for name in _BESIDE_PROGRAMS)


def _name_servers() -> list[Path]:
    """The resolver's settings. They are often a link into /run, to a file that gets replaced."""
    directory = Path("/etc/resolv.conf").resolve().parent
    return [directory if len(directory.parts) > 2 else Path("/etc/resolv.conf")]


def _roots_secrets() -> Iterator[Path]:
    """The private files in /etc, such as shadow, which the apps of a root box would own."""
    for parent, directories, names in os.walk("/etc") if os.geteuid() == 0 else ():
        paths = (Path(parent, name) for name in (*directories, *names))
        yield from (path for path in paths if not path.lstat().st_mode & stat.S_IROTH)


def _around(paths: Iterable[Path], hidden: Collection[Path]) -> Iterator[str]:
    """These paths without the hidden ones.

    Landlock has no exceptions, so a directory above a hidden path is replaced by its entries.
    """
    real = {Path(os.path.realpath(path)) for path in paths if os.access(path, os.F_OK)}
    above = {parent for path in hidden for parent in path.parents}
    for path in sorted(real):
        if not real.isdisjoint(path.parents) or {path, *path.parents} & {*hidden}:
            continue
        if path in above:
            yield from _around((one for one in path.iterdir() if not one.is_symlink()), hidden)
        else:
            yield str(path)
