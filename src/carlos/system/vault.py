"""Secrets at rest, sealed with the box's key."""

from base64 import b64decode, b64encode
from pathlib import Path

from nacl.exceptions import CryptoError
from nacl.secret import SecretBox
from nacl.utils import random

from carlos.core.errors import CarlosError
from carlos.system import files


class Vault:
    def __init__(self, key: bytes) -> None:
        self._box = SecretBox(key)

    @classmethod
    def open(cls, path: Path, *, create: bool) -> "Vault":
        """Only a new box may `create`: a new key would not open what the old one sealed."""
        if create and not path.exists():
            files.write(path, random(SecretBox.KEY_SIZE).hex().encode() + b"\n")
        try:
            return cls(bytes.fromhex(path.read_text()))
        except (FileNotFoundError, ValueError):
            raise CarlosError(
                f"the box's key {path} is missing or damaged", "put your copy of it back"
            ) from None

    def seal(self, secret: str) -> str:
        return b64encode(self._box.encrypt(secret.encode())).decode()

    def unseal(self, sealed: str) -> str:
        try:
            return self._box.decrypt(b64decode(sealed)).decode()
        except CryptoError:
            raise CarlosError(
                "the box's secret.key does not open this instance's secrets",
                "put the original key back",
            ) from None
