"""Warm starts. A release's first start is watched, and a template then imports what it used."""

import asyncio
import logging
import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NoReturn

from carlos.base.clock import Clock
from carlos.base.layout import Layout
from carlos.base.process.interface import StartFailed
from carlos.base.process.launcher import AFTER_A_WAKE, Launch, Launcher
from carlos.base.process.server import Place
from carlos.base.process.template import Template
from carlos.base.sandbox.observer import NOTES
from carlos.base.tasks import Tasks, Wakeup, repeat
from carlos.model import warmth
from carlos.model.records import Release
from carlos.model.run_spec import RunSpec
from carlos.model.times import HOUR, MINUTE
from carlos.model.warmth import TemplateStatus

log = logging.getLogger(__name__)

UNUSED_FOR = 6 * HOUR
PACKAGE = "carlos_sandbox"  # what `carlos.base.sandbox` is called in an app's interpreter
_MOST_NOTES = 100 * 1024
_MOST_TEMPLATES_IN_AN_HOUR = 5  # of one release


@dataclass
class _Warmth:
    """What is known of one release."""

    release: Release
    used_at: float
    modules: list[str] | None = None
    varying: set[str] = field(default_factory=set)  # variables that a template must not read
    status: TemplateStatus = field(default_factory=TemplateStatus)
    template: Template | None = None
    environment: dict[str, str] = field(default_factory=dict)  # the template's,
    variables_read: set[str] = field(default_factory=set)  # and what its imports looked up
    last_launch: Launch | None = None  # for its limits
    started_at: list[float] = field(default_factory=list)

    def note(self, **changes: object) -> None:
        self.status = replace(self.status, **changes)  # type: ignore[arg-type]


class Templates:
    def __init__(self, layout: Layout, launcher: Launcher, clock: Clock, most: int) -> None:
        self._layout = layout
        self._launcher = launcher
        self._clock = clock
        self._most = most
        self._releases: dict[str, _Warmth] = {}
        self._retired: set[Template] = set()
        self._tasks = Tasks()
        self._wakeup = Wakeup()

    def choose_launch(self, spec: RunSpec, plain: Launch, for_template: Launch) -> Launch:
        """The launch to try first: a warm one, a watched one, or else `plain` itself."""
        release = spec.release
        assert release is not None
        known = self._releases.setdefault(release.id, _Warmth(release, 0))
        known.used_at, known.last_launch = self._clock.monotonic(), plain
        self._wakeup.set()
        if (line := self._line(known)) is None:
            return plain
        variables, at_start = plain.environment.variables, for_template.environment.variables
        if name := warmth.differing_at_start(variables, at_start):
            reason = f"{name} is a secret or an instance's own, and Python reads it as it starts"
            known.note(reason=f"{reason} (last on {spec.instance.host})")
            plain.output(f"carlos: a plain start, as {reason}")
            return plain
        known.varying |= {name for name in variables if variables[name] != at_start.get(name)}
        if known.modules is None:
            return replace(plain, command=self.command(release, "observer", line))

        is_stale = known.varying & known.variables_read or known.environment != dict(at_start)
        if known.template and (is_stale or known.template.process.exited.done()):
            self._retire(known)
        if known.template is None or known.status.state != "ready":
            return plain
        known.note(warm_starts=known.status.warm_starts + 1)
        return known.template.warm(plain, line)

    def note_ready(self, release: Release, place: Place, for_template: Launch) -> None:
        """Start a template or fork a spare, now that an instance has answered."""
        known = self._releases.get(release.id)
        if known is None or known.status.state == "unsuited":
            return
        if known.template:
            self._tasks.spawn(self._keep_spare(known), "forking ahead")
            return
        if known.modules is None:
            if not (notes := _read_notes(Path(f"{place.socket}.{NOTES}"))):
                return
            known.varying |= {note[1:] for note in notes if note.startswith("$")}
            known.modules = [note for note in notes if not note.startswith("$")]
        hour_ago = self._clock.monotonic() - HOUR
        known.started_at = [at for at in known.started_at if at > hour_ago]
        if why := warmth.why_unsuited(known.modules):
            self.give_up(release, why)
        elif len(known.started_at) >= _MOST_TEMPLATES_IN_AN_HOUR:
            known.note(reason="its template has had to be replaced too often this hour")
        elif self._make_room(known):
            self._start(known, for_template)

    def give_up(self, release: Release, reason: str) -> None:
        if known := self._releases.get(release.id):
            self._retire(known)
            known.status = TemplateStatus("unsuited", release.version, reason)
            log.warning("version %s starts plain: %s", release.version, reason)

    def discard(self, release: Release) -> None:
        if known := self._releases.get(release.id):
            self._retire(known)

    def forget(self, app_id: str) -> None:
        for known in list(self._releases.values()):
            if known.release.app_id == app_id:
                self._forget(known)

    async def status(self, release_id: str) -> TemplateStatus:
        if (known := self._releases.get(release_id)) is None:
            return TemplateStatus()
        if known.template and known.template.process.exited.done():
            self._retire(known)
        memory = (await self._launcher.memory({release_id})).get(release_id, 0)
        return replace(known.status, version=known.release.version, memory_bytes=memory)

    def command(self, release: Release, module: str, *arguments: str) -> list[str | Path]:
        code = (
            f"import sys; sys.path[0] = sys.argv[1]; from {PACKAGE}.{module} import main; "
            "main(*sys.argv[2:])"
        )
        python = self._programs(release) / "python"
        return [python, "-c", code, self._layout.library, *arguments]

    async def run(self) -> NoReturn:
        try:
            await repeat(self._tidy, self._wakeup, "ending unused templates")
        finally:
            await self._tasks.cancel()
            living = [known.template for known in self._releases.values() if known.template]
            await asyncio.gather(*(template.stop() for template in (*living, *self._retired)))

    async def _keep_spare(self, known: _Warmth) -> None:
        await asyncio.sleep(AFTER_A_WAKE)
        if known.template and known.last_launch and known.status.state == "ready":
            known.template.keep_spare(known.last_launch)

    async def _tidy(self) -> float | None:
        busy = self._launcher.busy_spawners()
        for known in list(self._releases.values()):
            if known.template in busy:
                known.used_at = self._clock.monotonic()
            elif self._clock.monotonic() - known.used_at >= UNUSED_FOR:
                self._forget(known)
        # A template reaps its children, so it stays until the last of them has gone.
        for template in [one for one in self._retired if one not in busy]:
            await template.stop()
            self._retired.discard(template)
        return 5 if self._retired else MINUTE if self._releases else None

    def _line(self, known: _Warmth) -> str | None:
        release = known.release
        command = warmth.one_command((release.procfile or {}).get("web", ""))
        if known.status.state == "unsuited":
            return None
        isolation = self._launcher.confinement.isolation
        if isolation and not isolation.has_own_mounts:
            self.give_up(release, "a template cannot be confined without user namespaces")
            return None
        if command and (known.modules or _is_python(self._programs(release) / command[0])):
            return command[1]
        expected = "one command, with no shell operator or leading variable"
        self.give_up(release, f"web: must be {expected}, that runs Python from its requirements")
        return None

    def _make_room(self, newcomer: _Warmth) -> bool:
        living = [known for known in self._releases.values() if known.template]
        for known in living:
            is_older = known.release.created_at < newcomer.release.created_at
            if is_older and known.release.app_id == newcomer.release.app_id:
                self._retire(known)
        living = [known for known in living if known.template]
        unused = [known for known in living if known.template not in self._launcher.busy_spawners()]
        if len(living) >= self._most and unused:
            self._retire(min(unused, key=lambda known: known.used_at))
        elif len(living) >= self._most:
            newcomer.note(reason=f"--max-templates is {self._most}, and none is free")
            return False
        return True

    def _start(self, known: _Warmth, launch: Launch) -> None:
        known.started_at.append(self._clock.monotonic())
        try:
            known.template = template = Template(self._launcher, launch)
        except (StartFailed, OSError) as error:
            return known.note(reason=str(error))
        known.environment = dict(launch.environment.variables)
        known.note(state="starting", reason=None)

        async def load() -> None:
            try:
                report = await template.load(known.modules or [], known.varying)
            except StartFailed as error:
                if known.template is template:
                    self._retire(known)
                    known.note(reason=error.message)
                    if len(known.started_at) >= _MOST_TEMPLATES_IN_AN_HOUR:
                        self.give_up(known.release, error.message)
            else:
                if known.template is template:
                    known.variables_read = report.variables_read
                    known.note(state="ready", modules=report.modules, left_out=report.left_out)
                    await self._keep_spare(known)

        self._tasks.spawn(load(), "loading a template")
        return None

    def _retire(self, known: _Warmth) -> None:
        if known.template:
            known.template.drop_spare()
            self._retired.add(known.template)
            self._wakeup.set()
        known.template, known.variables_read = None, set()
        known.note(state="none")

    def _forget(self, known: _Warmth) -> None:
        self._retire(known)
        del self._releases[known.release.id]

    def _programs(self, release: Release) -> Path:
        return self._layout.build(release.app_id, release.id).venv / "bin"


def _is_python(program: Path) -> bool:
    if program.name.startswith("python"):
        return program.exists()
    return b"/bin/python" in _read_start(program, 1024)


def _read_notes(path: Path) -> list[str]:
    lines = _read_start(path, _MOST_NOTES).decode(errors="replace").split("\n")[:-1]
    return [line for line in dict.fromkeys(lines) if re.fullmatch(r"[$!]?[\w.]+", line, re.ASCII)]


def _read_start(path: Path, size: int) -> bytes:
    """Read the start of a file that an app controls, without following a link or blocking."""
    try:
        with os.fdopen(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            return file.read(size) or b""
    except OSError:
        return b""
