"""From `--store` and the environment to a store."""

import re
from collections.abc import Mapping
from pathlib import Path

from carlos.blobs.directory import DirectoryStore
from carlos.blobs.interface import Store
from carlos.blobs.s3 import S3Store
from carlos.core.errors import BadInput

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
