"""HTTP/1.1 on sockets, for visitors, ticks and probes. It knows nothing of instances."""

from carlos.wire.errors import UpstreamError
from carlos.wire.fetch import fetch
from carlos.wire.messages import Call, Reply
from carlos.wire.server import Listener, serve_unix
from carlos.wire.upstream import Upstream

__all__ = ["Call", "Listener", "Reply", "Upstream", "UpstreamError", "fetch", "serve_unix"]
