"""Calls etcd's JSON gateway, on whichever etcd member answers.

Its JSON omits fields that are zero or false.
"""

import asyncio
import json
import re
import ssl
from base64 import b64encode
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from carlos.model.errors import BadInput, CarlosError, Unavailable

Json = dict[str, Any]

ROOT = "/carlos/"
REPEATED = "repeated"  # in an answer: an earlier attempt, whose outcome is unknown, came first
_ONE_ATTEMPT = 2.5
_TIMEOUT = 10
_TRY_ANOTHER = {1, 2, 4, 14}  # gRPC's codes: cancelled, unknown, too late, unavailable
_UNAUTHENTICATED = 16


class EtcdDown(Unavailable):
    code = "etcd_down"


class EtcdRefused(CarlosError):
    code = "etcd_refused"
    is_repeat = False  # an earlier attempt, whose outcome is unknown, came first


@dataclass(frozen=True)
class Etcd:
    urls: Sequence[str]
    authority: Path | None = None
    certificate: Path | None = None  # with its key
    user: str = ""
    password: str = field(default="", repr=False)

    @classmethod
    def parse(
        cls,
        urls: str,
        authority: Path | None,
        certificate: Path | None,
        environment: Mapping[str, str],
    ) -> "Etcd":
        each = [url.strip().removesuffix("/") for url in urls.split(",")]
        for url in each:
            match = re.fullmatch(r"(?a)https?://(?:[\w.-]+|\[[0-9a-fA-F:]+\]):(\d{1,5})", url)
            if not match or int(match[1]) > 65535:
                shown = url.rpartition("@")[2]
                raise BadInput(
                    f"bad etcd URL {shown!r}", "expected http(s)://HOST:PORT, with no user"
                )
        user, password = (
            environment.get(f"CARLOS_ETCD_{name}", "") for name in ("USER", "PASSWORD")
        )
        return cls(each, authority, certificate, user, password)

    def __str__(self) -> str:
        return f"etcd at {','.join(self.urls)}"

    def tls(self) -> ssl.SSLContext:
        try:
            context = ssl.create_default_context(cafile=self.authority)
            if self.certificate:
                context.load_cert_chain(self.certificate, password="")
        except OSError as error:
            hint = "expected PEM, and in --etcd-cert the certificate followed by its key"
            raise BadInput(f"cannot use --etcd-ca or --etcd-cert: {error}", hint) from None
        return context


class Gateway:
    def __init__(self, etcd: Etcd) -> None:
        import httpx  # here, so that a single box never pays for it

        self.etcd = etcd
        self._urls = list(etcd.urls)  # the first is in use
        # Otherwise an etcd member that is cut off would keep a watch open, but send nothing.
        headers = {"Grpc-Metadata-Hasleader": "true"}
        self._http = httpx.AsyncClient(verify=etcd.tls(), trust_env=False, headers=headers)
        self._http.timeout = httpx.Timeout(_ONE_ATTEMPT, read=None)
        self._no_answer = httpx.TransportError, OSError
        self.turned_away = asyncio.Event()  # set, and replaced, on a change of etcd member
        self.barred: CarlosError | None = None

    async def call(self, path: str, request: Json) -> Json:
        """Make one call, trying each etcd member in order.

        Raises EtcdRefused, or EtcdDown, after which the call may still take effect.
        """
        loop, repeated = asyncio.get_running_loop(), False
        give_up_at = loop.time() + _TIMEOUT
        while not self.barred:
            url = self._urls[0]
            try:
                async with asyncio.timeout(_ONE_ATTEMPT):
                    return await self._signed_in(url, path, request) | {REPEATED: repeated}
            except EtcdRefused as refusal:
                refusal.is_repeat = repeated
                raise
            except (*self._no_answer, EtcdDown) as error:
                self._turn_from(url)
                if loop.time() > give_up_at:
                    reason = str(error) or "no answer"
                    raise EtcdDown(f"cannot reach {self.etcd}: {reason}") from None
            repeated = True
            await asyncio.sleep(0.1)
        raise self.barred.with_traceback(None)

    async def stream(self, path: str, request: Json) -> AsyncIterator[Json]:
        """Yield the messages of a streaming call. Raises EtcdDown or EtcdRefused."""
        url = f"{self._urls[0]}/v3/{path}"
        try:
            async with self._http.stream("POST", url, json=request) as response:
                async for line in response.aiter_lines():
                    yield self._checked(line)
        except self._no_answer as error:
            raise EtcdDown(str(error)) from None

    async def version(self) -> str:
        """The version of the etcd member in use, or an empty string if it does not say."""
        with suppress(*self._no_answer, ValueError, KeyError):
            answer = await self._http.get(f"{self._urls[0]}/version", timeout=_ONE_ATTEMPT)
            return str(answer.json()["etcdserver"])
        return ""

    async def close(self) -> None:
        await self._http.aclose()

    async def _signed_in(self, url: str, path: str, request: Json) -> Json:
        if self.etcd.user and "Authorization" not in self._http.headers:
            user = {"name": self.etcd.user, "password": self.etcd.password}
            answer = await self._post(url, "auth/authenticate", user)
            self._http.headers["Authorization"] = answer["token"]
        return await self._post(url, path, request)

    async def _post(self, url: str, path: str, request: Json) -> Json:
        return self._checked((await self._http.post(f"{url}/v3/{path}", json=request)).text)

    def _checked(self, text: str) -> Json:
        try:
            answer: Json = {**json.loads(text)}
        except (ValueError, TypeError):
            raise self._not_json(text) from None
        if (error := answer.get("error")) is None and "code" not in answer:
            return dict(answer.get("result", answer))
        failure = error if isinstance(error, dict) else answer
        code, message = failure.get("grpc_code", failure.get("code")), failure.get("message", "")
        if code == _UNAUTHENTICATED or "revision of auth store is old" in message:
            self._http.headers.pop("Authorization", None)
        elif code not in _TRY_ANOTHER or "permission denied" in message:
            raise EtcdRefused(f"{self.etcd} answered: {message}", _hint_at(message))
        raise EtcdDown(message)

    def _not_json(self, text: str) -> CarlosError:
        if text.startswith("CommonName of client"):
            return EtcdRefused(
                f"{self.etcd} refuses the certificate in --etcd-cert, as it has a common name (CN)",
                "with authentication on, etcd's JSON gateway takes only one without; "
                "name the user in CARLOS_ETCD_USER and CARLOS_ETCD_PASSWORD",
            )
        is_off = text.startswith("404 page not found")
        hint = "is etcd running with enable-grpc-gateway?" if is_off else ""
        return EtcdDown(f"it answered {text[:100]!r}, which is not etcd's JSON", hint)

    def _turn_from(self, url: str) -> None:
        if self._urls[0] == url:
            self._urls.append(self._urls.pop(0))
            self.turned_away.set()
            self.turned_away = asyncio.Event()


def _hint_at(message: str) -> str:
    if "space exceeded" in message:
        return "raise its quota or defragment it, and disarm its alarm"
    is_about_access = any(word in message for word in ("user", "auth", "permission"))
    return "check CARLOS_ETCD_USER and CARLOS_ETCD_PASSWORD" if is_about_access else ""


async def until_etcd_answers(etcd: Etcd) -> None:
    gateway = Gateway(etcd)
    try:
        while True:
            with suppress(EtcdDown):
                await gateway.call("kv/range", {"key": b64encode(ROOT.encode()).decode()})
                return
    finally:
        await gateway.close()
