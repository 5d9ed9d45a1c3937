"""How a box is reached, which decides each instance's URL."""

from dataclasses import dataclass

LETS_ENCRYPT = "https://acme-v02.api.letsencrypt.org/directory"


@dataclass(frozen=True)
class Site:
    port: int
    domain: str = "localhost"
    region: str = "local"
    scheme: str = "http"

    @property
    def console_host(self) -> str:
        return f"console.{self.domain}"

    def zone_of(self, host: str) -> str | None:
        """LABEL.DOMAIN, for that name and all below it."""
        rest = host.removesuffix(f".{self.domain}")
        return None if rest == host else f"{rest.rpartition('.')[2]}.{self.domain}"

    def authority(self, host: str) -> str:
        default_port = 443 if self.scheme == "https" else 80
        return host if self.port == default_port else f"{host}:{self.port}"

    def url(self, host: str) -> str:
        return f"{self.scheme}://{self.authority(host)}"

    def headers(self, host: str) -> dict[str, str]:
        """For the box's own requests. Without them a production Django redirects."""
        authority = self.authority(host)
        return {"Host": authority, "X-Forwarded-Host": authority, "X-Forwarded-Proto": self.scheme}
