"""Real etcd members on loopback."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.support.ports import free_port
from tests.support.waiting import until


def require(program):
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed; `make tools` does that")


class Cluster:
    def __init__(self, directory, size=1, *options, tls=None):
        """`tls` is a client's context, for members whose `options` give them a certificate."""
        require("etcd")
        directory.mkdir(parents=True, exist_ok=True)
        self.directory, self._options = directory, options
        self.urls = [f"http{'s' * bool(tls)}://127.0.0.1:{free_port()}" for _ in range(size)]
        self._peers = [f"http://127.0.0.1:{free_port()}" for _ in range(size)]
        self._http = httpx.Client(verify=tls or False, trust_env=False)
        self.processes = [self._launch(number) for number in range(size)]

    def until_ready(self):
        for url in self.urls:
            until(lambda: "header" in self.call("kv/range", url, key="AA=="), "etcd", timeout=60)  # noqa: B023
        return self

    def call(self, path, url=None, **request):
        try:
            return self._http.post(f"{url or self.urls[0]}/v3/{path}", json=request).json()
        except httpx.TransportError:
            return {}

    def leader(self):
        statuses = [self.call("maintenance/status", url) for url in self.urls]
        return [status["leader"] == status["header"]["member_id"] for status in statuses].index(
            True
        )

    def stop(self):
        for process in self.processes:
            process.kill()
            process.wait()

    @contextmanager
    def stopped(self):
        """Its files may be copied or replaced inside the block."""
        self.stop()
        yield self.directory
        self.processes = [self._launch(number) for number in range(len(self.urls))]
        self.until_ready()

    def _launch(self, number):
        url, peer = self.urls[number], self._peers[number]
        members = ",".join(f"m{each}={address}" for each, address in enumerate(self._peers))
        command = ["etcd", "--name", f"m{number}", "--data-dir", self.directory / f"m{number}"]
        command += ["--listen-client-urls", url, "--advertise-client-urls", url]
        command += ["--listen-peer-urls", peer, "--initial-advertise-peer-urls", peer]
        command += ["--initial-cluster", members, *self._options]
        with (self.directory / f"m{number}.log").open("w") as log:
            return subprocess.Popen(command, env={"PATH": os.environ["PATH"]}, stderr=log)
