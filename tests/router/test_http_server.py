"""Tests how the HTTP server ends the connection of a client that reads slowly, or not at all."""

import asyncio
import socket
import ssl
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from starlette.responses import Response

from nanoserve.common.cluster.listeners import open_listener
from nanoserve.common.config.settings import Settings
from nanoserve.router.api.ports import http_connection
from nanoserve.router.api.ports.certificates import Certificates
from nanoserve.router.api.ports.http_server import HttpServer
from tests.support.certificates import save_certificate

REPLY = b"a" * 200_000
SOCKET_BYTES = 16 << 10  # so most of the reply waits in the server


@asynccontextmanager
async def last_request(folder, uses_tls):
    """Gives a server and a client that has asked it for a reply, and to close after that."""
    certificate, key = map(str, save_certificate(folder / "server"))
    certificates = Certificates(Settings(tls_cert=certificate, tls_key=key)) if uses_tls else None
    with open_listener("127.0.0.1:0") as listener, socket.socket() as client:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SOCKET_BYTES)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, SOCKET_BYTES)
        heartbeat = SimpleNamespace(is_draining=False)
        server = HttpServer("HTTP", Response(REPLY), listener, 8, heartbeat, certificates)
        serving = asyncio.create_task(server.serve_port())
        client.settimeout(30)
        client.connect(listener.getsockname())
        if uses_tls:
            wrap = ssl.create_default_context(cafile=certificate).wrap_socket
            client = await asyncio.to_thread(wrap, client, server_hostname="127.0.0.1")
        with client:
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")  # as nginx does by default
            await until(lambda: server.server_state.total_requests)
            tasks = asyncio.all_tasks()
            yield server, client
        await until(lambda: not len(server.connections))
        assert not any(task.exception() for task in tasks if task.done())
        serving.cancel()


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


@pytest.mark.parametrize("uses_tls", [False, True])
def test_a_slow_reader_gets_the_whole_of_a_last_reply(tmp_path, uses_tls):
    async def main():
        async with last_request(tmp_path, uses_tls) as (server, client):
            assert server.is_busy
            with client.makefile("rb") as stream:
                assert (await asyncio.to_thread(stream.read)).endswith(b"\r\n\r\n" + REPLY)

    asyncio.run(main())


@pytest.mark.parametrize("uses_tls", [False, True])
def test_a_client_that_never_reads_is_closed(tmp_path, monkeypatch, uses_tls):
    monkeypatch.setattr(http_connection, "_UNREAD_REPLY_TIMEOUT_SECONDS", 0.05)

    async def main():
        async with last_request(tmp_path, uses_tls) as (server, _):
            await until(lambda: not len(server.connections))
            assert not server.is_busy

    asyncio.run(main())
