"""The moment that a reload chooses, and what its command says."""

import asyncio
import socket
import threading
from types import SimpleNamespace

import pytest

from carlos.cli import serve
from carlos.cli.client import Client, Refused
from carlos.model.errors import CarlosError
from carlos.server import reload


class NeverQuiet:
    """One request never ends. Another has always just begun when the box pauses."""

    def __init__(self):
        self.open = {"endless"}

    def busy(self):
        return set(self.open)

    def pause(self):
        self.open.add("recent")
        asyncio.get_running_loop().call_later(0.05, self.open.remove, "recent")


def test_the_last_pause_waits_for_recent_requests_and_not_for_the_oldest(monkeypatch, tmp_path):
    async def passes(*_):
        return None

    async def run():
        reloads = reload.Reloads(tmp_path, passes)
        await reloads.ask()
        await asyncio.wait_for(reloads.until_paused(front), 30)

    times = {"_OPEN_WORK_GETS": 0, "_PAUSED_FOR": 0, "_LAST_PAUSE": 60}
    for name, value in (times | {"_run_trial": passes}).items():
        monkeypatch.setattr(reload, name, value)
    front = NeverQuiet()
    asyncio.run(run())
    assert front.open == {"endless"}


def test_behind_a_balancer_the_command_waits_for_the_box_that_it_asked(monkeypatch, capsys):
    answers = (
        {"box": box, "started": started, "version": version}
        for box, started, version in [("a", 1, "1"), ("b", 2, "1"), ("a", 3, "2")]
    )
    monkeypatch.setattr(
        serve, "Client", lambda: SimpleNamespace(send=lambda *_, **__: next(answers))
    )
    serve.reload()
    assert capsys.readouterr().out == "Reloaded. Box a runs carlos 2.\n"


def test_a_box_without_the_route_is_to_be_restarted(monkeypatch):
    def send(*_, **__):
        raise Refused({"code": "not_found", "message": "Not Found", "hint": ""})

    monkeypatch.setattr(serve, "Client", lambda: SimpleNamespace(send=send))
    with pytest.raises(CarlosError, match="too old to reload"):
        serve.reload()


def test_the_command_gives_up_on_a_socket_that_no_box_serves_again(monkeypatch):
    def accept_the_reload():
        with held.accept()[0] as caller:
            caller.recv(65536)
            caller.sendall(b'HTTP/1.0 202 OK\r\n\r\n{"box": null, "started": 1}')

    with socket.create_server(("127.0.0.1", 0)) as held:
        threading.Thread(target=accept_the_reload, daemon=True).start()
        login = f"http://127.0.0.1:{held.getsockname()[1]}", "token"
        monkeypatch.setattr(serve, "Client", lambda: Client(login=login))
        monkeypatch.setattr(serve, "_ANSWERS_WITHIN", 0.05)
        with pytest.raises(CarlosError, match=r"has not come back: .*timed out"):
            serve.reload()
