"""HTTP health probes for a scheduler or for workers.

Their parent process answers the probes, so that a long step cannot delay a reply.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from nanoserve.common.cluster.addresses import join_address
from nanoserve.common.cluster.listeners import open_listener


class _QuietServer(ThreadingHTTPServer):
    """An HTTP server that does not print errors."""

    def handle_error(self, *details: object) -> None:
        """A client that disconnects early is not worth a traceback."""


@contextmanager
def serve_probes(host: str, port: int, is_ready: Callable[[], bool]) -> Iterator[str]:
    """Serves probes on a thread while the block runs, and gives the address that it listens on."""

    class ProbeHandler(BaseHTTPRequestHandler):
        """Answers /health with the readiness, and /health/live with 200."""

        timeout = 10

        def do_GET(self) -> None:
            statuses = {"/health": 200 if is_ready() else 503, "/health/live": 200}
            path = self.path.partition("?")[0]
            self.send_response_only(statuses.get(path, 404))
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, format: str, *values: object) -> None:
            """Does nothing, so that probes do not fill the log."""

    with _QuietServer((host, port), ProbeHandler, bind_and_activate=False) as server:
        # Our own listener handles IPv6, and gives a clear error if the port is taken.
        server.socket.close()
        server.socket = open_listener(join_address(host, port), "probe_port")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield join_address(host, server.socket.getsockname()[1])
        finally:
            server.shutdown()
