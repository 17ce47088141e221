"""Health over HTTP for a scheduler or workers. Their parent answers, so no step can hold it up."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from nanoserve.common.cluster.network import join_address, open_listener


class _Server(ThreadingHTTPServer):
    def handle_error(self, *details: object) -> None:
        """A prober that hangs up early is no news."""


@contextmanager
def probes(host: str, port: int, is_ready: Callable[[], bool]) -> Iterator[str]:
    """Gives the address."""

    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            statuses = {"/health": 200 if is_ready() else 503, "/health/live": 200}
            self.send_response_only(statuses.get(self.path.partition("?")[0], 404))
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, format: str, *values: object) -> None:
            """Else each probe would leave a line."""

    with _Server((host, port), Handler, bind_and_activate=False) as server:
        server.socket.close()
        server.socket = open_listener(join_address(host, port))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield join_address(host, server.socket.getsockname()[1])
        finally:
            server.shutdown()
