"""Secrets at rest, sealed with the box's key."""

import hmac
from base64 import b64decode, b64encode
from contextlib import suppress
from pathlib import Path

from nacl.exceptions import CryptoError
from nacl.secret import SecretBox
from nacl.utils import random

from carlos.base import files
from carlos.model.errors import CarlosError


class Vault:
    """Seals secrets with the first key. Any other key is an older one, found after a recovery."""

    def __init__(self, key: bytes, *older: bytes) -> None:
        self._key = key
        self._boxes = [SecretBox(each) for each in (key, *older)]

    @classmethod
    def open(cls, path: Path, *, create: bool) -> "Vault":
        """Read the key file.

        Only a new box may `create` it, because a new key would not open what the old one sealed.
        """
        if create and not path.exists():
            files.write(path, random(SecretBox.KEY_SIZE).hex().encode() + b"\n")
        try:
            key, *older = map(bytes.fromhex, path.read_text("utf-8-sig").split())
            return cls(key, *older)
        except (FileNotFoundError, ValueError):
            raise CarlosError(
                f"the box's key {path} is missing or damaged", "put your copy of it back"
            ) from None

    def seal(self, secret: str) -> str:
        return b64encode(self._boxes[0].encrypt(secret.encode())).decode()

    def reseal(self, secret: str, sealed: str | None) -> str:
        """Seal a secret, but keep `sealed` if it holds the same.

        Sealing is random, and a new value would restart the app.
        """
        return sealed if sealed and self._try(sealed) == secret else self.seal(secret)

    def seals_like(self, sealed: str) -> bool:
        return Vault(self._key).opens(sealed)

    def derive(self, purpose: str) -> bytes:
        return hmac.digest(self._key, f"derived for {purpose}".encode(), "sha256")

    def size_of(self, sealed: str) -> int:
        return len(b64decode(sealed)) - SecretBox.NONCE_SIZE - SecretBox.MACBYTES

    def opens(self, sealed: str) -> bool:
        return self._try(sealed) is not None

    def unseal(self, sealed: str, *, or_stand_in: bool = False) -> str:
        """Decrypt a secret.

        With `or_stand_in`, one whose key is lost gives a substitute that is the same every time,
        which suits a random token.
        """
        if (secret := self._try(sealed)) is not None:
            return secret
        if or_stand_in:
            return hmac.new(self._key, sealed.encode(), "sha256").hexdigest()
        raise CarlosError(
            "the box's secret.key does not open this instance's secrets",
            "add the original key to that file as a second line, or set them again",
        )

    def _try(self, sealed: str) -> str | None:
        for box in self._boxes:
            with suppress(CryptoError):
                return box.decrypt(b64decode(sealed)).decode()
        return None
