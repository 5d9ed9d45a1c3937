"""Finds the box and speaks to its API."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from carlos.cli.login import Login, find
from carlos.cli.projects import projects_here
from carlos.model import names
from carlos.model.errors import BadInput, CarlosError

if TYPE_CHECKING:
    import ssl

    import httpx

_EXPECTED = "expected https://console.DOMAIN, or the box's --console-listen address"
_PLAIN = "it seems to speak plain HTTP, so try http://{address}"
_HINTS = {
    "WRONG_VERSION_NUMBER": _PLAIN,
    "record layer failure": _PLAIN,  # the same, from a newer OpenSSL
    "CERTIFICATE_VERIFY_FAILED": "if its authority is a private one, name that in SSL_CERT_FILE",
    "SSL": f"it has no certificate for that name; {_EXPECTED}",
}


class Refused(CarlosError):
    """The box's own error, as the API gave it."""

    def __init__(self, body: dict[str, str]) -> None:
        super().__init__(body["message"], body["hint"])
        self.code = body["code"]
        self.output = body.get("output", "")


class Client:
    def __init__(self, account: str | None = None, login: Login | None = None) -> None:
        self.url, self._token = login or find()
        account = account or os.environ.get("CARLOS_ACCOUNT")
        self._base = f"/v1/accounts/{names.account_name(account) if account else names.OWN_ACCOUNT}"

    @contextmanager
    def stream(
        self,
        method: str,
        path: str,
        *,
        query: Any = None,
        accept: str = "*/*",
        timeout: float | None = None,
        **body: Any,
    ) -> Iterator["httpx.Response"]:
        """Yield a successful response, unread.

        `path` is below the account, unless it starts with /v1/.
        """
        import httpx

        params = {name: value for name, value in (query or {}).items() if value is not None}
        try:
            with httpx.stream(
                method,
                self.url + (path if path.startswith("/v1/") else self._base + path),
                params=params,
                headers={"Authorization": f"Bearer {self._token}", "Accept": accept},
                timeout=httpx.Timeout(timeout, connect=10),
                verify=_trusted_authorities(self.url),
                trust_env=False,
                **body,
            ) as response:
                if not response.is_success:
                    with self._expecting_a_box(response):
                        raise Refused(json.loads(response.read()))
                yield response
        except (httpx.TransportError, httpx.InvalidURL) as error:
            # Once TLS is up, the same words mean a broken line, and no reason to leave HTTPS.
            signs = _HINTS if isinstance(error, httpx.ConnectError) else {}
            hints = (hint for sign, hint in signs.items() if sign in str(error))
            hint = next(hints, "is `carlos serve` running?")
            hint = hint.format(address=self.url.partition("://")[2])
            raise CarlosError(f"no answer from the box at {self.url}: {error}", hint) from None
        except UnicodeError as error:
            raise BadInput(f"an argument is not valid text: {error}") from None

    def connection(self) -> "httpx.Client":
        """A client that keeps its connection, for many small requests below the account."""
        import httpx

        return httpx.Client(
            base_url=self.url + self._base,
            headers={"Authorization": f"Bearer {self._token}"},
            timeout=httpx.Timeout(None, connect=10),
            limits=httpx.Limits(keepalive_expiry=2),  # before the box closes it under a request
            verify=_trusted_authorities(self.url),
            trust_env=False,
        )

    def send(self, method: str, path: str, **request: Any) -> Any:
        with self.stream(method, path, **request) as response, self._expecting_a_box(response):
            return None if response.status_code == 204 else json.loads(response.read())

    def follow(
        self, method: str, path: str, hear: Callable[[dict[str, Any]], None], **request: Any
    ) -> Any:
        """The result of a long operation. `hear` is given its news meanwhile."""
        with self.stream(method, path, accept="application/x-ndjson", **request) as response:
            for line in response.iter_lines():
                with self._expecting_a_box(response):
                    news = json.loads(line)
                if "error" in news:
                    raise Refused(news["error"])
                if "result" in news:
                    return news["result"]
                hear(news)
        raise CarlosError("the box stopped answering before this was finished")

    def items(self, path: str) -> list[Any]:
        page = self.send("GET", path)
        items: list[Any] = page["items"]
        while page["next"]:
            page = self.send("GET", path, query={"after": page["next"]})
            items += page["items"]
        return items

    def app(self, given: str | None) -> str:
        """The app that was named, or that of the project here, or the only one."""
        candidates = self.apps(given)
        if given is None and (own := self.app_here(candidates)):
            return own
        if len(candidates) != 1:
            known = f"this box has {', '.join(candidates)}" if candidates else "there is none yet"
            raise BadInput("name the app with --app", known)
        return candidates[0]

    def app_here(self, existing: list[str]) -> str | None:
        """The app of the project that we are in. One that carlos.toml names need not exist."""
        for project in projects_here():
            if project.app in existing or (project.is_named and not self.tokens_app()):
                return project.app
        return None

    def tokens_app(self) -> str | None:
        """The app to which the token is limited, if it is."""
        token = self.send("GET", "/v1/whoami")
        return str(token["app"]) if token["scope"] == "app" else None

    def apps(self, given: str | None) -> list[str]:
        """The app that was named, or all."""
        if given is not None:
            return [names.app_name(given)]
        return [app["name"] for app in self.items("/apps")]

    def app_at(self, host: str, given: str | None) -> str:
        """The app that was named, or the one that has this host."""
        return self.app(given if given is not None else self.send("GET", f"/hosts/{host}")["app"])

    def app_for(self, host: str | None, given: str | None) -> str:
        return self.app(given) if host is None else self.app_at(names.host_name(host), given)

    def instances(self, app: str | None) -> list[Any]:
        """The instances of the app that was named, or of all apps."""
        rows = [row for name in self.apps(app) for row in self.items(f"/apps/{name}/instances")]
        return sorted(rows, key=lambda row: (row["app"], row["host"]))

    def host(self, given: str | None, app: str | None) -> str:
        """The host that was named, or the only one of the app or of the project here."""
        if given is not None:
            row = self.send("GET", f"/hosts/{names.host_name(given)}")
            if app not in (None, row["app"]):
                raise BadInput(f"{row['host']} belongs to {row['app']}, not to {app!r}")
            return str(row["host"])
        rows = self.instances(self.app_here(self.apps(None)) if app is None else app)
        if len(rows) != 1:
            raise BadInput("name the instance with --host", "see `carlos instances list`")
        return str(rows[0]["host"])

    @contextmanager
    def _expecting_a_box(self, response: "httpx.Response") -> Iterator[None]:
        try:
            yield
        except (ValueError, KeyError, TypeError):
            raise CarlosError(
                f"{self.url} answered {response.status_code}, and not as a box's API does",
                "the box behind it is down"
                if response.status_code in (502, 503, 504)
                else _EXPECTED,
            ) from None


def _trusted_authorities(url: str) -> "ssl.SSLContext | bool":
    """The system's authorities, or SSL_CERT_FILE's. Plain HTTP skips them, as they load slowly."""
    import ssl

    return url.lower().startswith("https:") and ssl.create_default_context()
