import socket

from carlos.base.http.messages import read_response
from carlos.base.http.upstream import Upstream
from tests.contract.http.peers import an_app, on_uvloop


@on_uvloop
async def test_an_answer_is_still_read_after_a_write_has_failed():
    async with an_app(listening=False) as app:
        with socket.create_server(app.path, family=socket.AF_UNIX) as listener:
            link = await Upstream(app.path).connect()
            with listener.accept()[0] as peer:
                peer.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
            link.write(b"more of the upload")  # before the loop has had a turn to read
            assert (await read_response(link)).status == 413
