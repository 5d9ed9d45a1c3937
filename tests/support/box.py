"""A real `carlos serve`, driven as its users drive it."""

import http.client
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import httpx

from tests.support.pids import outer_pid, tell_pids_in
from tests.support.waiting import descendants, until

CARLOS = [sys.executable, "-m", "carlos"]
APP_SOURCE = Path(__file__).with_name("app.py")
_numbers = count(1)

preloaded = None  # set by conftest.py; benchmarks and soaks start each process afresh


def _can_fork(command, env):
    return preloaded is not None and command == CARLOS and preloaded().suits(env)


def run_cli(*arguments, env=None, command=CARLOS, **options):
    base = {name: value for name, value in os.environ.items() if not name.startswith("CARLOS_")}
    base["XDG_CONFIG_HOME"] = os.devnull  # a saved login would lead to somebody's real box
    arguments, env = [*map(str, arguments)], base | (env or {})
    if options.keys() <= {"cwd", "input"} and _can_fork(command, env):
        return preloaded().run(arguments, env, timeout=120, **options)
    return subprocess.run(
        [*command, *arguments], env=env, capture_output=True, text=True, timeout=120, **options
    )


def refusal(result):
    """The one line with which a command failed."""
    assert result.returncode in (1, 2)
    assert result.stderr.count("\n") == 1, result.stderr
    return result.stderr


@dataclass
class Response:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        assert self.status == 200, (self.status, self.body)
        return json.loads(self.body)


class Box:
    expects_traceback = False

    def __init__(
        self, directory, idle="15m", *options, env=None, command=CARLOS, shared=None, passed=()
    ):
        self._passed = passed  # descriptors
        self.directory = directory
        self.data = directory / "data"
        self.env = {"CARLOS_DATA": str(self.data), "PIP_CONFIG_FILE": os.devnull} | (env or {})
        self.command = command
        self.shared = shared or directory / "shared"  # for the test app's events and gates
        self.shared.mkdir(exist_ok=True)
        tell_pids_in(self.shared)
        self._options = ["--idle", idle, "--allow-write", *map(str, (self.shared, *options))]
        self._log = directory / f"box-{next(_numbers)}.log"
        self.process = None

    def start(self, timeout=60):
        addresses = ["--listen", "127.0.0.1:0", "--console-listen", "127.0.0.1:0"]
        arguments, env = ["serve", *addresses, *self._options], os.environ | self.env
        with self._log.open("w") as log, Path(os.devnull).open() as nothing:
            if _can_fork(self.command, env):
                streams = nothing, log, log
                self.process = preloaded().start(arguments, env, self.directory, streams)
            else:
                self.process = subprocess.Popen(
                    [*self.command, *arguments],
                    env=env,
                    cwd=self.directory,
                    stdout=log,
                    stderr=log,
                    pass_fds=self._passed,
                )

        def serving():
            assert self.process.poll() is None, self.log
            return re.search(r"serving apps on \S+:(\d+) and the API on (\S+),", self.log)

        port, self.console = until(serving, "the box to serve", timeout).groups()
        self.port = int(port)
        self.token = (self.data / "box" / "operator-token").read_text()
        self.api = httpx.Client(
            base_url=f"{self.console}/v1/accounts/operator",
            headers={"Authorization": f"Bearer {self.token}"},
            trust_env=False,
            verify=False,  # it is plain HTTP, and the authorities take long to load
            timeout=90,
        )
        return self

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(90)

    def kill(self):
        """Kills the box and all that it has started, at one moment."""
        doomed = [self.process.pid, *descendants(self.process.pid)]
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in doomed:
                with suppress(ProcessLookupError):
                    os.kill(pid, number)
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text()

    def pid_of(self, inner):
        """The id outside of a process that has told its own, or None if it has gone."""
        return outer_pid(inner, self.process.pid)

    def try_cli(self, *arguments, **options):
        return run_cli(
            *arguments, env=self.env, command=self.command, cwd=self.directory, **options
        )

    def start_cli(self, *arguments, **options):
        command = [*self.command, *map(str, arguments)]
        return subprocess.Popen(command, env=os.environ | self.env, text=True, **options)

    def cli(self, *arguments, **options):
        result = self.try_cli(*arguments, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, *arguments):
        return json.loads(self.cli(*arguments, "--json"))

    def call(self, method, path, **options):
        response = self.api.request(method, path, **options)
        assert response.is_success, response.text
        return response.json() if response.content else None

    def release(self, **config):
        """The test app as an executable, with `config` built in. See app.py."""
        config = {"events": str(self.shared / "events"), **config}
        path = self.directory / f"release-{next(_numbers)}"
        source = APP_SOURCE.read_text().replace("CONFIG = {}", f"CONFIG = {config!r}")
        path.write_text(f"#!{sys.executable} -S\n{source}")
        path.chmod(0o755)
        return path

    def project(self, *lines, web="./app", files=None, **config):
        """A directory release around the test app, with these lines added to its Procfile."""
        path = self.directory / f"project-{next(_numbers)}"
        path.mkdir()
        self.release(**config).rename(path / "app")
        (path / "Procfile").write_text("\n".join([f"web: {web}", *lines]))
        for name, content in (files or {}).items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_text(content)
        return path

    def deploy(self, app="app", version="v1", **config):
        content = self.release(version=version, **config).read_bytes()
        return self.call(
            "POST", f"/apps/{app}/deploy", params={"version": version}, content=content
        )

    def schedule(self, name="job", path="/tick", app="app", **when):
        return self.call("PUT", f"/apps/{app}/schedules/{name}", json={"path": path, **when})

    def instance(self, host="app.localhost"):
        return self.call("GET", f"/hosts/{host}")

    def why(self, host="app.localhost"):
        return self.call("GET", f"/hosts/{host}/why")

    def timers(self, app="app"):
        return self.call("GET", f"/apps/{app}/timers")["items"]

    def until_state(self, state, host="app.localhost"):
        until(lambda: self.instance(host)["state"] == state, f"{host} to be {state}")

    def events(self, kind, **matching):
        """What the test app has noted, in order."""
        path = self.shared / "events"
        noted = map(json.loads, path.read_text().split("\n")[:-1]) if path.exists() else ()
        return [e for e in noted if e["kind"] == kind and matching.items() <= e.items()]

    def until_events(self, kind, how_many=1, **matching):
        until(lambda: len(self.events(kind, **matching)) >= how_many, f"{how_many} of {kind}")
        return self.events(kind, **matching)

    def open_gate(self, name):
        (self.shared / f"gate-{name}").touch()

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def request(self, method, target, body=None, headers=None, host="app.localhost"):
        connection = self.connect()
        try:
            connection.request(method, target, body, {"Host": host, **(headers or {})})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read())
        finally:
            connection.close()

    def get(self, target="/", **options):
        return self.request("GET", target, **options)

    def sql(self, statement, host="app.localhost"):
        return self.request("POST", "/sql", statement, host=host).json()

    def until_parked(self, host="app.localhost"):
        """The newest snapshot, once it is in the store and holds all that a sleeper has."""
        awake = Path(self.instance(host)["data_dir"]).with_name("awake")
        until(lambda: not awake.exists(), f"{host} to be parked")
        self.until_uploaded(host)
        return self.call("GET", f"/hosts/{host}/snapshots")["items"][0]

    def until_uploaded(self, host="app.localhost"):
        until(lambda: self.instance(host)["upload_lag_seconds"] is None, "the upload", timeout=90)
