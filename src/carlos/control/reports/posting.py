"""One POST to a member's URL, which must not become a way into the box's own network."""

import socket
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit

from carlos import __version__
from carlos.model.addresses import Network
from carlos.model.errors import BadInput, CarlosError, Unavailable

_LONGEST_URL = 2048
_PUBLIC_IPV6 = ip_network("2000::/3")  # the rest has ways to spell a private IPv4 address


def checked_url(url: str, allowed: Sequence[Network]) -> str:
    """Check a webhook's URL.

    A host name's addresses can change, so those are checked at each delivery instead.
    """
    try:
        parts = urlsplit(url)
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not (is_sound and len(url) <= _LONGEST_URL and all("!" <= char <= "~" for char in url)):
        raise BadInput("bad webhook", "expected an ASCII URL like https://example.com:8443/hook")
    try:
        literal = ip_address(parts.hostname or "")
    except ValueError:
        return url
    _require_allowed(literal, allowed)
    return url


def post(url: str, message: object, allowed: Sequence[Network]) -> None:
    """POST a message, and block until it is answered.

    Raises Unavailable if another try may succeed.
    """
    import httpx  # only a job needs it

    try:
        target = httpx.URL(url)
        found = socket.getaddrinfo(target.host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError, httpx.InvalidURL) as error:
        raise Unavailable(f"its host was not found: {error}") from None
    addresses = [str(address[0]) for *_, address in found]
    for address in addresses:
        _require_allowed(ip_address(address), allowed)

    headers = {"Host": target.netloc.decode(), "User-Agent": f"carlos-webhook/{__version__}"}
    failure = ""
    with httpx.Client(
        headers=headers, trust_env=False, timeout=httpx.Timeout(None, connect=4)
    ) as client:
        # To the addresses that were checked, and with no redirect: neither can lead elsewhere.
        for address in addresses:
            pinned, name = target.copy_with(host=address), {"sni_hostname": target.host}
            try:
                with client.stream("POST", pinned, json=message, extensions=name) as response:
                    return _require_success(response.status_code)
            except (httpx.ConnectError, httpx.ConnectTimeout) as error:
                failure = str(error)
            except httpx.TransportError as error:
                raise Unavailable(f"the connection broke: {error}") from None
    raise Unavailable(f"it could not be reached: {failure}")


def _require_success(status: int) -> None:
    if not 200 <= status < 300:
        raise (Unavailable if status >= 500 or status == 429 else CarlosError)(
            f"it answered {status}"
        )


def _require_allowed(address: IPv4Address | IPv6Address, allowed: Sequence[Network]) -> None:
    is_public = address.is_global and not address.is_multicast
    if isinstance(address, IPv6Address):
        is_public = is_public and address in _PUBLIC_IPV6 and address.sixtofour is None
    if not (is_public or any(address in network for network in allowed)):
        raise BadInput(
            f"the webhook's address {address} is private",
            "the operator can allow it with `serve --webhook-network`",
        )
