"""Network addresses as an operator types them, and the URLs at which a box serves instances."""

import re
from dataclasses import dataclass
from ipaddress import IPv4Network, IPv6Network, ip_network
from typing import NamedTuple

from carlos.model.errors import BadInput

Network = IPv4Network | IPv6Network
LETS_ENCRYPT = "https://acme-v02.api.letsencrypt.org/directory"


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        match = re.fullmatch(r"(?a)(?:\[([0-9a-fA-F:.]+)\]|([\w.-]+)):(\d{1,5})", text)
        if not match or int(match[3]) > 65535:
            raise BadInput(
                f"bad address {text!r}", "expected HOST:PORT, like 127.0.0.1:8080 or [::1]:8080"
            )
        return cls(match[1] or match[2], int(match[3]))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def from_this_machine(self) -> "Address":
        return self._replace(host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host))


def parse_network(text: str, option: str) -> Network:
    try:
        return ip_network(text, strict=False)
    except ValueError:
        raise BadInput(
            f"bad {option} {text!r}", "expected an address or network, like 10.0.0.0/8"
        ) from None


@dataclass(frozen=True)
class Site:
    """How visitors reach a box, which decides each instance's URL."""

    port: int
    domain: str = "localhost"
    region: str = "local"
    scheme: str = "http"

    @property
    def console_host(self) -> str:
        return f"console.{self.domain}"

    def zone_of(self, host: str) -> str | None:
        """The name LABEL.DOMAIN at or above `host`, or None if it is not below the domain."""
        rest = host.removesuffix(f".{self.domain}")
        return None if rest == host else f"{rest.rpartition('.')[2]}.{self.domain}"

    def authority(self, host: str) -> str:
        default_port = 443 if self.scheme == "https" else 80
        return host if self.port == default_port else f"{host}:{self.port}"

    def url(self, host: str) -> str:
        return f"{self.scheme}://{self.authority(host)}"

    def headers(self, host: str) -> dict[str, str]:
        """The headers for the box's own requests to an app.

        Without them a production Django redirects.
        """
        authority = self.authority(host)
        return {"Host": authority, "X-Forwarded-Host": authority, "X-Forwarded-Proto": self.scheme}
