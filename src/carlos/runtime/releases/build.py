"""One build of a directory release: unpack, plan, install, `build:`, find its paths, compile.

A release's first build settles its plan. A later one, on another box or after a recovery, follows
that plan.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from tempfile import TemporaryDirectory

from carlos.base import files, progress
from carlos.base.jobs import Jobs, Priority
from carlos.base.layout import Layout
from carlos.base.process.isolation import Access
from carlos.base.process.launcher import Launcher, in_shell
from carlos.base.process.server import Place
from carlos.base.tasks import in_thread
from carlos.model.names import MAX_RELEASE_ENTRIES
from carlos.model.own_paths import inside, main_database, with_own_paths
from carlos.model.records import App, Plan, Release
from carlos.model.timeouts import Timeouts
from carlos.runtime.detection import built_site
from carlos.runtime.detection.planning import Planned, plan_for
from carlos.runtime.detection.summary import of_dropped, of_paths, of_processes
from carlos.runtime.environment import Environments
from carlos.runtime.ports import Ports
from carlos.runtime.releases import finding, installers, interpreters, tree
from carlos.runtime.releases.finding import Found
from carlos.runtime.releases.steps import BuildFailed, Steps
from carlos.runtime.releases.virtualenvs import Virtualenvs


@dataclass(frozen=True)
class BuildTools:
    layout: Layout
    sockets: Path
    launcher: Launcher
    jobs: Jobs
    environments: Environments
    virtualenvs: Virtualenvs
    ports: Ports
    timeouts: Timeouts


class Build:
    def __init__(
        self, tools: BuildTools, app: App, release: Release, earlier: Sequence[Plan]
    ) -> None:
        """`earlier` holds the plans of the app's other releases, the newest first."""
        self._tools = tools
        self._app = app
        self._release = release
        self._earlier = earlier
        self._has_credentials = tools.environments.gives_credentials_to(app)
        self._paths = tools.layout.build(app.id, release.id)

    async def run(self) -> Release:
        """Build the release, and return it with its plan."""
        paths, run = self._paths, self._tools.jobs.run
        archive = self._tools.layout.source(self._app.id, self._release.id)
        # A release from before the limit has no `built_with`, and must still be rebuilt.
        most_entries = MAX_RELEASE_ENTRIES if self._release.built_with else inf
        await run(Priority.URGENT, tree.unpack, archive, paths, most_entries)
        planned = None if self._release.is_planned else await self._plan()

        # Links keep $HOME and $TMPDIR short, as a unix socket's path may have only 107 bytes.
        with TemporaryDirectory(dir=self._tools.sockets) as directory:
            links = Path(directory)
            (links / "home").symlink_to(paths.home)
            (links / "tmp").symlink_to(paths.stand_in.temporary)
            await self._install(links, is_first=planned is not None)
            steps = await self._steps(links)
            await self._run_lines(steps)
            steps = steps.with_variables({"HOME": str(links / "tmp")})
            found = await self._find(planned, steps, links)
            if planned:
                await self._settle(planned, found)
            await self._compile(steps)

        await run(Priority.URGENT, tree.finish, paths, self._release.plan)
        return self._release

    async def _plan(self) -> Planned:
        code, is_new = self._paths.code, self._app.contract > 1
        planned = await self._tools.jobs.run(Priority.URGENT, plan_for, code, is_new_app=is_new)
        python = planned.file.python
        if planned.is_python:
            python = python or await in_thread(interpreters.named_by, code)
        self._release = self._release.but(procfile=planned.processes, plan=planned.plan)
        self._amend(python=python)
        _tell(of_processes(planned))
        return planned

    async def _install(self, links: Path, *, is_first: bool) -> None:
        steps, virtualenvs = await self._steps(links), self._tools.virtualenvs
        if is_first and not self._release.plan.python:
            self._amend(python=await virtualenvs.choose(self._release, steps, self._earlier))
        else:
            await virtualenvs.provide(self._release, steps)

    async def _run_lines(self, steps: Steps) -> None:
        plan = self._release.plan
        cache = self._tools.layout.package_cache(self._app.id) / "npm"
        await in_thread(files.make_directory, cache)
        steps = steps.allowing(write=[cache, *[self._paths.venv] * plan.installs_in_build])
        steps = steps.with_variables({"npm_config_cache": str(cache)})
        if plan.node_install:
            installers.require_node()
            _tell([f"installing package.json: {plan.node_install}"])
            await steps.run("installing package.json", in_shell(plan.node_install))
        if line := (self._release.procfile or {}).get("build"):
            _tell([f"build: {line}"])
            await steps.run("the build: line", in_shell(line))

    async def _find(self, planned: Planned | None, steps: Steps, links: Path) -> Found:
        release, tools = self._release, self._tools
        if release.plan.manage_py:
            _tell(["collecting Django's static files"])
            return await finding.by_django(release, self._paths, steps)
        if not (planned and planned.finds_paths):
            return Found()
        _tell(["starting it once without secrets, to see what it writes"])
        place = Place(links / "web.sock", tools.ports.borrow())
        try:
            environment = tools.environments.of_trial(self._app, release, links, place)
            access = self._access(links, may_build=False)
            steps = replace(
                steps, environment=environment, access=access, timeout=tools.timeouts.ready
            )
            headers = tools.environments.stand_in_headers(self._app)
            return await finding.by_trial(release, self._paths, steps, place, headers)
        finally:
            tools.ports.give_back(place.port)

    async def _settle(self, planned: Planned, found: Found) -> None:
        """Put what was found into the plan."""
        plan, code = self._release.plan, self._paths.code
        static = {prefix: path for prefix, path in found.static.items() if inside(path)}
        static |= plan.static
        if self._release.is_static and "build" in planned.processes and not planned.file.static:
            static["/"] = await in_thread(built_site.output_of, code, static["/"])
        keep = list(filter(inside, found.keep))
        # Once an instance may have used $CARLOS_DB, or a path its own file, neither can change.
        is_unused = self._app.contract > 1 and not self._earlier
        plan = plan.but(
            static=static,
            cache=[*plan.cache, *filter(inside, found.cache)],
            database=main_database(plan, found.database, keep) if is_unused else None,
        )
        file = await in_thread(tree.with_folders_marked, code, planned.file)
        plan = with_own_paths(plan, file, keep, self._earlier)
        self._release = self._release.but(plan=plan)
        seeds = await in_thread(finding.unasked_seeds, code, plan)
        _tell(of_paths(plan, await in_thread(tree.databases, code), seeds))
        _tell(of_dropped(plan, self._earlier[0]) if self._earlier else [])

    async def _compile(self, steps: Steps) -> None:
        if self._paths.venv.exists():
            python = self._paths.venv / "bin/python"
            with suppress(BuildFailed):  # a file that does not compile may never be imported
                await steps.run(
                    "compiling", (python, "-Im", "compileall", "-qqx", "node_modules", ".")
                )

    async def _steps(self, links: Path) -> Steps:
        tools = self._tools
        environment = tools.environments.of_build(self._app, self._release, links)
        access = await in_thread(self._access, links, may_build=True)
        return Steps(
            tools.launcher,
            self._paths.code,
            environment,
            access,
            tools.timeouts.build,
            tools.environments.account_of(self._app),
            self._has_credentials,
        )

    def _access(self, links: Path, *, may_build: bool) -> Access:
        """What a build may read and write.

        It can never write to a directory's parent, because the box trusts these names not to become
        links.
        """
        paths, layout = self._paths, self._tools.layout
        read = [*paths.readable, layout.library]
        write = [paths.stand_in.data, paths.stand_in.temporary]
        if may_build:
            isolation = self._tools.launcher.confinement.isolation
            read += installers.settings(with_credentials=self._has_credentials)
            named = installers.named_paths(with_credentials=self._has_credentials)
            read += isolation.also(named) if isolation else []
            write += [paths.code, paths.home, paths.tools]
        else:
            write.append(links)
        areas = [layout.app(self._app.id), links]
        return Access(read, write, areas, hidden=[layout.instances(self._app.id)])

    def _amend(self, **changes: object) -> None:
        self._release = self._release.but(plan=self._release.plan.but(**changes))


def _tell(lines: list[str]) -> None:
    for line in lines:
        progress.tell({"step": line})
