"""A store in an S3 bucket."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cache
from typing import TYPE_CHECKING, Any

from carlos.core.errors import StoreDown, StoreRefused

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

    def keys(self, directory: str) -> list[str]:
        with self._reached() as client:
            found = (item["path"] for page in client.list(directory) for item in page)
            return [path.removeprefix(directory).removeprefix("/") for path in found]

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
        """obstore's message runs to a page, with the server's XML in it."""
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
    # Imported here, in the helper that uses it: a box on a directory store never pays for it.
    import obstore.store

    settings: Any = dict(store.settings)
    return obstore.store.S3Store(
        store.bucket,
        prefix=store.prefix or None,
        config=settings,
        client_options={"allow_http": True, "connect_timeout": "2s", "timeout": "60s"},
        retry_config={"max_retries": 2, "retry_timeout": timedelta(seconds=3)},
    )
