"""How a box is reached, which decides each instance's URL."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Site:
    port: int
    domain: str = "localhost"
    region: str = "local"
    scheme: str = "http"

    def authority(self, host: str) -> str:
        default_port = 443 if self.scheme == "https" else 80
        return host if self.port == default_port else f"{host}:{self.port}"

    def url(self, host: str) -> str:
        return f"{self.scheme}://{self.authority(host)}"

    def headers(self, host: str) -> dict[str, str]:
        """For the box's own requests. Without them a production Django redirects."""
        authority = self.authority(host)
        return {"Host": authority, "X-Forwarded-Host": authority, "X-Forwarded-Proto": self.scheme}
