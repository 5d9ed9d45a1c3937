from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carlos.base.http.messages import Chunked, ProtocolError


@settings(derandomize=True, deadline=None)
@given(st.lists(st.binary(min_size=1)), st.integers(1, 40), st.sampled_from([b"", b"Sum: 1\r\n"]))
def test_chunks_decode_however_they_are_split(chunks, step, trailers):
    encoded = b"".join(b"%X;a=b\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks)
    encoded += b"0\r\n%b\r\nNEXT" % trailers
    body, source, decoded = Chunked(), SimpleNamespace(buffer=b""), b""
    for at in range(0, len(encoded), step):
        source.buffer += encoded[at : at + step]
        decoded += body.take(source)
    assert (body.done, decoded, source.buffer) == (True, b"".join(chunks), b"NEXT")
    assert body.trailers == trailers


@pytest.mark.parametrize(
    "encoded",
    [
        b"\r\n",
        b"\n",
        b"-1\r\n",
        b"0x1\r\n",
        b"1_0\r\n",
        b" 1\r\n",
        b"11\nx",
        b"1;a\rb\r\n",
        b"1\r\nxyz\r\n",
        b"f" * 17 + b"\r\n",
        b"1;" + b"x" * 5000,
        b"0\r\nno colon\r\n\r\n",
        b"0\r\nA: " + b"x" * 70_000,
    ],
    ids=lambda encoded: repr(encoded[:12]),
)
def test_malformed_chunks_are_refused(encoded):
    with pytest.raises(ProtocolError):
        Chunked().take(SimpleNamespace(buffer=encoded))
