"""The addresses of the console's pages, without the session's part, so that they outlast it."""

import re
from urllib.parse import parse_qsl, urlencode

_PAGE = re.compile(r"(hosts|apps)/[\w][\w.-]*(/(log|requests|variables)\b)?|capacity|", re.ASCII)
_CHOICES = {"last", "q", "show", "version", "start", "lines", "idle"}


def lasting(address: str) -> str:
    """The page that an address is or lies below, with the choices of what it shows.

    Any site can link to such an address, so it never leads to a form that is filled in.
    """
    path, _, query = address.partition("?")
    page = _PAGE.match(path)
    assert page is not None
    choices = urlencode([pair for pair in parse_qsl(query) if pair[0] in _CHOICES])
    return f"{page[0]}?{choices}" if choices else page[0]
