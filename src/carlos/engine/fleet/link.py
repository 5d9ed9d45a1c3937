"""The keys for the link between boxes.

All are derived from the fleet's secret key, so whoever has that key counts as a box.
"""

import ssl
from datetime import UTC, datetime
from pathlib import Path

from carlos.base import files
from carlos.base.vault import Vault

BOX_ITSELF = "_box"  # the host of a box's API on its link, which no instance can have


class LinkKeys:
    def __init__(self, vault: Vault, path: Path, disk: str) -> None:
        files.write(path, _key_and_certificate(vault.derive("link")))
        self.server = _context(ssl.PROTOCOL_TLS_SERVER, path)
        self.client = _context(ssl.PROTOCOL_TLS_CLIENT, path)
        self.password = vault.derive("calls").hex()

        def only_if_meant(_socket: object, name: str | None, _context: object) -> int | None:
            """Refuse a connection that was meant for another box.

            Otherwise a wrong --advertise could make a box forward to itself for ever.
            """
            return None if name == link_name(disk) else ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME

        self.server.sni_callback = only_if_meant


def link_name(disk: str) -> str:
    return f"{disk}.box"


def _context(side: ssl._SSLMethod, path: Path) -> ssl.SSLContext:
    context = ssl.SSLContext(side)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname = False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_cert_chain(path)
    context.load_verify_locations(path)
    return context


def _key_and_certificate(seed: bytes) -> bytes:
    # Imported here, so that a single box never pays for it.
    from cryptography import x509
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
    from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

    key = Ed25519PrivateKey.from_private_bytes(seed)
    name = x509.Name.from_rfc4514_string("CN=carlos fleet")
    always = datetime(2000, 1, 1, tzinfo=UTC), datetime(9999, 1, 1, tzinfo=UTC)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *always).sign(key, None)
    secret = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    return secret + certificate.public_bytes(Encoding.PEM)
