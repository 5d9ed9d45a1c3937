"""The store: named bytes in a directory or an S3 bucket. Every call blocks."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from carlos.base import files
from carlos.model.errors import BadInput, StoreDown, StoreRefused

MARKER = "store.json"


class Store(Protocol):
    """Bytes by key. A store can be pickled, prints as its address, and raises StoreDown."""

    def put(self, key: str, content: bytes) -> None:
        """Store the bytes, whole or not at all. They are durable on return."""

    def get(self, key: str) -> bytes | None: ...

    def keys(self, directory: str) -> list[str]:
        """The keys of everything below `directory`, relative to it."""

    def delete(self, keys: Collection[str]) -> None: ...


@dataclass(frozen=True)
class DirectoryStore:
    """A store in a local directory. obstore has one too, but that does not fsync."""

    root: Path
    may_be_unmounted: bool = False  # then without its marker it is down, not empty

    def __str__(self) -> str:
        return str(self.root)

    def put(self, key: str, content: bytes) -> None:
        with self._reached(by_marker=key != MARKER):
            files.write(self.root / key, content)

    def get(self, key: str) -> bytes | None:
        with self._reached(), suppress(FileNotFoundError):
            return (self.root / key).read_bytes()
        with self._reached(by_marker=key != MARKER):
            return None

    def keys(self, directory: str) -> list[str]:
        top = self.root / directory
        with self._reached():
            found = [
                os.path.relpath(Path(parent, name), top)
                for parent, _, names in os.walk(top, onerror=_unless_missing)
                for name in names
            ]
        with self._reached(by_marker=not found):
            return found

    def delete(self, keys: Collection[str]) -> None:
        with self._reached(by_marker=True):
            for key in keys:
                (self.root / key).unlink(missing_ok=True)
            # The top level stays, as another writer may be about to use it.
            emptied = {parent for key in keys for parent in Path(key).parents[:-2]}
            for directory in sorted(emptied, reverse=True):
                files.remove_if_empty(self.root / directory)

    @contextmanager
    def _reached(self, *, by_marker: bool = False) -> Iterator[None]:
        """A root that has vanished is a store that is down, not one that is empty."""
        try:
            self.root.stat()
            if by_marker and self.may_be_unmounted and not (self.root / MARKER).exists():
                raise StoreDown(f"the store {self} has lost its {MARKER}", "is it mounted?")
            yield
        except OSError as error:
            raise StoreDown(f"cannot use the store {self}: {error.strerror}") from error


def is_elsewhere(store: Store, directory: Path) -> bool:
    """Whether the store would outlive the disk that holds `directory`."""
    if not isinstance(store, DirectoryStore):
        return True
    nearest = next(path for path in (store.root, *store.root.parents) if path.exists())
    return nearest.stat().st_dev != directory.stat().st_dev


def _unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


if TYPE_CHECKING:
    import obstore.store

_REFUSALS = {
    "InvalidAccessKeyId": "check AWS_ACCESS_KEY_ID",
    "SignatureDoesNotMatch": "check AWS_SECRET_ACCESS_KEY",
    "AccessDenied": "the keys need to list, get, put and delete there",
    "NoSuchBucket": "create the bucket",
    "AuthorizationHeaderMalformed": "check AWS_REGION",
}


@dataclass(frozen=True)
class S3Store:
    bucket: str
    prefix: str
    settings: tuple[tuple[str, str], ...] = field(repr=False)

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".removesuffix("/")

    def put(self, key: str, content: bytes) -> None:
        with self._reached() as client:
            client.put(key, content, use_multipart=False)

    def get(self, key: str) -> bytes | None:
        with self._reached() as client, _unless_no_such_key():
            return bytes(client.get(key).bytes())
        return None

    def get_range(self, key: str, start: int, end: int) -> bytes:
        with self._reached() as client:
            return bytes(client.get_range(key, start=start, end=end))

    def keys(self, directory: str) -> list[str]:
        return list(self.sizes(directory))

    def sizes(self, directory: str) -> dict[str, int]:
        with self._reached() as client:
            return {
                item["path"].removeprefix(directory).removeprefix("/"): item["size"]
                for page in client.list(directory)
                for item in page
            }

    def delete(self, keys: Collection[str]) -> None:
        with self._reached() as client, _unless_no_such_key():
            client.delete(list(keys))

    @contextmanager
    def _reached(self) -> Iterator["obstore.store.S3Store"]:
        from obstore.exceptions import BaseError

        try:
            yield _client(self)
        except (BaseError, OSError, ValueError) as error:
            raise self._in_words(str(error)) from None

    def _in_words(self, error: str) -> StoreDown:
        """An S3 error in short. obstore's own message runs to a page, with the server's XML."""
        if code := re.search(r"<Code>(\w+)</Code>", error):
            if hint := _REFUSALS.get(code[1]):
                return StoreRefused(f"the store {self} answered {code[1]}", hint)
            return StoreDown(f"the store {self} answered {code[1]}")
        endpoint = dict(self.settings).get("endpoint", "AWS")
        if "404 Not Found" in error:
            return StoreDown(
                f"cannot reach the store {self} at {endpoint}: a 404 came that is not S3's",
                "check the endpoint, and any proxy in front of it",
            )
        cause = re.search(r'message: "([^"]+)"|(TimedOut)', error)
        reason = cause[1] or "timed out" if cause else error.splitlines()[0][-200:]
        return StoreDown(f"cannot reach the store {self} at {endpoint}: {reason}")


@contextmanager
def _unless_no_such_key() -> Iterator[None]:
    """Only S3's own code proves that a key is absent. A proxy may answer 404 for anything."""
    try:
        yield
    except FileNotFoundError as error:
        if "<Code>NoSuchKey</Code>" not in str(error):
            raise


@cache
def _client(store: S3Store) -> "obstore.store.S3Store":
    # Imported here, so that a box on a directory store never pays for it.
    import obstore.store

    settings: Any = dict(store.settings)
    return obstore.store.S3Store(
        store.bucket,
        prefix=store.prefix or None,
        config=settings,
        client_options={"allow_http": True, "connect_timeout": "2s", "timeout": "60s"},
        retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=3)},
    )


_VARIABLES = {
    "AWS_ACCESS_KEY_ID": "access_key_id",
    "AWS_SECRET_ACCESS_KEY": "secret_access_key",
    "AWS_SESSION_TOKEN": "session_token",
    "AWS_DEFAULT_REGION": "region",
    "AWS_REGION": "region",
    "AWS_ENDPOINT": "endpoint",
    "AWS_ENDPOINT_URL": "endpoint",
    "AWS_ENDPOINT_URL_S3": "endpoint",
}


def parse_store(address: str, environment: Mapping[str, str]) -> Store:
    if address and "://" not in address:
        return DirectoryStore(Path(address).expanduser().absolute(), may_be_unmounted=True)
    match = re.fullmatch(r"s3://([a-z0-9][a-z0-9._-]+)((?:/\w[\w.-]*)*)/?", address, re.ASCII)
    if match is None:
        raise BadInput(f"bad store {address!r}", "expected a directory, or s3://BUCKET/PREFIX")
    settings = {
        setting: value
        for name, setting in _VARIABLES.items()
        if (value := environment.get(name, "").strip())
    }
    _check(settings, may_use_role=environment.get("CARLOS_STORE_ROLE") == "1")
    return S3Store(match[1], match[2].removeprefix("/"), tuple(settings.items()))


def _check(settings: Mapping[str, str], *, may_use_role: bool) -> None:
    # Without keys obstore asks the cloud's metadata address, whatever the endpoint.
    if not (may_use_role or {"access_key_id", "secret_access_key"} <= settings.keys()):
        raise BadInput(
            "an S3 store needs keys",
            "set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or CARLOS_STORE_ROLE=1 to use this machine's cloud role",
        )
    endpoint = settings.get("endpoint")
    if endpoint and not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", endpoint, re.ASCII):
        raise BadInput(f"bad store endpoint {endpoint!r}", "expected a URL like https://HOST:PORT")
    for setting, value in settings.items():
        if not re.fullmatch("[!-~]+", value):
            raise BadInput(f"the store's {setting} has a space or a character that is not ASCII")
