"""The ways in which a peer can let us down."""

from carlos.core.errors import CarlosError


class ProtocolError(Exception):
    """The peer sent a malformed or unfinished message. `status` is the answer due to a client."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class UpstreamError(CarlosError):
    """The app could not be reached, or did not answer in HTTP."""

    code = "upstream"
    http_status = 502
