"""Renders the console's templates.

Every value is escaped, and a page may load only the box's own files.
"""

import re
from datetime import UTC, datetime
from typing import Any

from fastapi import Request
from jinja2 import Environment, PackageLoader, StrictUndefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup, escape
from starlette.responses import HTMLResponse, Response

from carlos.control.console import charts
from carlos.control.console.addresses import lasting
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


def _sentence(text: str) -> Markup:
    """A message as a sentence, with its `commands` set as code."""
    starts_with_a_name = re.match(r"[\w-]+\.\w", text)  # of a host or a file
    text = f"{text}." if starts_with_a_name else f"{text[:1].upper()}{text[1:]}."
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(text))))


@pass_context
def _relative(context: Context, moment: str | None) -> str:
    return relative(moment, context["now"])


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
    "relative": _relative,
    "about": lambda number: f"{float(f'{number:.2g}'):,.{0 if number >= 10 else 2}f}",
    "roughly": roughly,
    "sentence": _sentence,
    "size": format_size,
}


def is_refresh(request: Request) -> bool:
    """Whether an open page asks for itself again, to update its live parts."""
    return "x-carlos-refresh" in request.headers


def page(request: Request, template: str, status: int = 200, /, **values: Any) -> Response:
    session, done = getattr(request.state, "session", None), None
    if session and status == 200 and not is_refresh(request):
        done, session.done = session.done, None
    below = request.scope["path"].split("/", 3)[3:]
    query = request.scope["query_string"].decode(errors="replace")
    common = {
        "base": getattr(request.state, "base", None),
        "caller": session and session.caller,
        "done": done,
        "is_still": False,
        "back": lasting(f"{''.join(below)}?{query}"),  # where its forms return to
        "now": request.app.state.box.clock.utc(),
    }
    html = _templates.get_template(f"{template}.html").render(common | values)
    return HTMLResponse(html, status, _HEADERS)
