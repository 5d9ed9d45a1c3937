"""The edge's limits and timeouts. Times are in seconds."""

from dataclasses import dataclass

from carlos.base.http.messages import MAX_HEAD


@dataclass(frozen=True)
class EdgeLimits:
    head_bytes: int = MAX_HEAD
    head_timeout: float = 30.0  # from a request's first byte to the end of its headers
    idle_timeout: float = 150.0  # between requests on one connection
    stall_timeout: float = 60.0  # how far an upload or a download may fall behind `min_rate`
    min_rate: float = 500.0  # bytes a second
    continue_after: float = 0.5  # wait for the app's 100 Continue before sending our own
    goodbye_timeout: float = 1.0  # silence after which a client that closed mid-response is gone
    linger_timeout: float = 10.0  # discarding input, so that a last reply is not lost to a reset
    flush_timeout: float = 2.0  # for finished responses, when the edge closes
    stream_after: float = 3.0  # a response without a length counts as a stream from then on
    crossing_time: float = 0.3  # in a pause, for a request that another box has just sent
    keepalive_idle: int = 60  # TCP keepalive: the silence before the first probe,
    keepalive_interval: int = 15  # the time between probes,
    keepalive_probes: int = 4  # and how many may go unanswered
    check_interval: float = 0.25  # how often the times above are checked
