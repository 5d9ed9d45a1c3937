"""Renders the console's templates.

Every value is escaped, and a page may load only the box's own files.
"""

import re
import time
from datetime import UTC, datetime
from typing import Any

from fastapi import Request
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.responses import HTMLResponse, Response

from carlos.control.console import charts
from carlos.model import usage
from carlos.model.forecast import percent
from carlos.model.names import plain
from carlos.model.sizes import format_size
from carlos.model.times import DAY, format_duration, relative, roughly

_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; style-src 'self'; script-src 'self'; "
    "connect-src 'self'; img-src 'self'; form-action 'self'; frame-ancestors 'none'; "
    "base-uri 'none'",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def _on_an_axis(at: float, length: float) -> str:
    form = "%-d %b" if length > 3 * DAY else "%a %H:%M" if length > 600 else "%H:%M:%S"
    return datetime.fromtimestamp(at, UTC).strftime(form)


def _sentence(text: str) -> str:
    starts_with_a_name = re.match(r"[\w-]+\.\w", text)  # of a host or a file
    return f"{text}." if starts_with_a_name else f"{text[:1].upper()}{text[1:]}."


_templates = Environment(
    loader=PackageLoader("carlos.control.console"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_templates.globals["charts"] = charts
_templates.filters |= {
    "colour": lambda cause: re.sub("[^a-z]+", "-", usage.without_timer(cause)),
    "duration": format_duration,
    "figure": lambda number, places=0: f"{number:,.{places}f}",
    "moment": _on_an_axis,
    "percent": percent,
    "plain": plain,
    "relative": lambda moment: relative(moment, time.time()),
    "roughly": roughly,
    "sentence": _sentence,
    "size": format_size,
}


def page(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    session = {name: getattr(request.state, name, None) for name in ("base", "caller")}
    html = _templates.get_template(f"{template}.html").render(**session, **values)
    return HTMLResponse(html, status, _HEADERS)
