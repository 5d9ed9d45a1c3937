"""A real MinIO on loopback, with one bucket."""

import os
import shutil
import subprocess

import httpx
import pytest

from tests.support.ports import free_port
from tests.support.waiting import until


class Minio:
    def __init__(self, directory):
        if not shutil.which("minio"):
            pytest.skip("minio is not installed; `make tools` does that")
        self.directory = directory
        (directory / "bucket").mkdir(parents=True)
        self.address = f"127.0.0.1:{free_port()}"
        self.env = {
            "AWS_ENDPOINT_URL": f"http://{self.address}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": "only-for-tests",
            "AWS_REGION": "us-east-1",
        }

    def start(self):
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.directory.parent),
            "MINIO_ROOT_USER": self.env["AWS_ACCESS_KEY_ID"],
            "MINIO_ROOT_PASSWORD": self.env["AWS_SECRET_ACCESS_KEY"],
            "MINIO_UPDATE": "off",
            "MINIO_BROWSER": "off",
            "MINIO_CALLHOME_ENABLE": "off",
        }
        command = ["minio", "server", "--quiet", "--address", self.address, self.directory]
        self.process = subprocess.Popen(command, env=env)
        until(self._is_ready, "MinIO", timeout=60)
        return self

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _is_ready(self):
        assert self.process.poll() is None
        try:
            url = f"http://{self.address}/minio/health/cluster"
            return httpx.get(url, trust_env=False, verify=False).is_success
        except httpx.TransportError:
            return False
