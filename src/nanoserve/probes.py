"""HTTP health probes for a scheduler or for workers.

Their parent process answers the probes, so that a long step cannot delay a reply.
"""

import asyncio
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http import HTTPStatus

from nanoserve.common.cluster.addresses import join_address
from nanoserve.common.cluster.connection_table import (
    HANDSHAKE_TIMEOUT_SECONDS,
    MAX_HEADER_BYTES,
    ConnectionTable,
)
from nanoserve.common.cluster.listeners import open_listener

_MAX_CONNECTIONS = 64
_READ_BYTES = 16 << 10


@contextmanager
def serve_probes(host: str, port: int, is_ready: Callable[[], bool]) -> Iterator[str]:
    """Serves probes on a thread while the block runs, and gives the address that it listens on."""
    with open_listener(join_address(host, port), "probe_port") as listener:
        loop = asyncio.new_event_loop()
        connections = ConnectionTable("probe", _MAX_CONNECTIONS)
        stop = asyncio.Event()

        def run() -> None:
            # When the runner closes, it cancels the accepting and each connection.
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                serving = connections.accept_forever(listener, partial(_answer, is_ready))
                accepting = loop.create_task(serving)
                runner.run(stop.wait())
                accepting.cancel()

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        try:
            yield join_address(host, listener.getsockname()[1])
        finally:
            loop.call_soon_threadsafe(stop.set)
            thread.join()


async def _answer(is_ready: Callable[[], bool], client: socket.socket) -> None:
    """Answers one request: /health with the readiness, and /health/live with 200."""
    loop = asyncio.get_running_loop()
    with suppress(OSError):  # the client has left, or has let the time limit pass
        async with asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS):
            status = _status_for(await _read_headers(client), is_ready)
            reply = f"HTTP/1.0 {status.value} {status.phrase}\r\ncontent-length: 0\r\n\r\n"
            await loop.sock_sendall(client, reply.encode())
            # To close a socket with unread data resets it, and the client could miss the reply.
            client.shutdown(socket.SHUT_WR)
            while await loop.sock_recv(client, _READ_BYTES):
                await asyncio.sleep(0)


async def _read_headers(client: socket.socket) -> bytes:
    """Reads up to the empty line that ends the headers, or until they are over their limit."""
    received = b""
    while b"\n\r\n" not in received and b"\n\n" not in received:
        if len(received) > MAX_HEADER_BYTES:
            break
        part = await asyncio.get_running_loop().sock_recv(client, _READ_BYTES)
        if not part:
            raise ConnectionResetError
        received += part
    return received


def _status_for(headers: bytes, is_ready: Callable[[], bool]) -> HTTPStatus:
    if len(headers) > MAX_HEADER_BYTES:
        return HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE
    method, _, rest = headers.partition(b" ")
    path = rest.partition(b" ")[0].partition(b"?")[0]
    if method != b"GET":
        return HTTPStatus.NOT_IMPLEMENTED
    if path == b"/health":
        return HTTPStatus.OK if is_ready() else HTTPStatus.SERVICE_UNAVAILABLE
    return HTTPStatus.OK if path == b"/health/live" else HTTPStatus.NOT_FOUND
