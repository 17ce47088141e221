"""Just enough of OpenAI's API for the load generator, for peers that are libraries, not servers.

It has no threads and does not detokenize, so it costs the peer less than a real server would.
"""

import json
import select
import socket
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer


@dataclass
class PeerRequest:
    """A completion request whose response is still being streamed."""

    connection: socket.socket
    prompt: list[int]
    max_tokens: int
    num_sent: int = 0

    @property
    def is_done(self) -> bool:
        return self.num_sent >= self.max_tokens

    def send(self, num_tokens: int) -> None:
        """Streams a chunk that stands for this many new tokens."""
        self.num_sent += num_tokens
        chunk = {"choices": [{"text": "."}], "usage": {"completion_tokens": self.num_sent}}
        with suppress(ConnectionError):
            self.connection.sendall(f"data: {json.dumps(chunk)}\n\n".encode())
        if self.is_done:
            self.connection.close()


class MinimalServer(HTTPServer):
    """An HTTP server that the peer's own loop polls for new requests."""

    request_queue_size = 1024

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), _RequestHandler)
        self.new_requests: list[PeerRequest] = []

    def take_requests(self, wait: bool, linger_seconds: float = 0) -> list[PeerRequest]:
        """Returns the new requests, once no further one has arrived for `linger_seconds`.

        With `wait`, it blocks until there is at least one.
        """
        while True:
            must_block = wait and not self.new_requests
            readable, _, _ = select.select([self], [], [], None if must_block else linger_seconds)
            if not readable:
                break
            self.handle_request()
        requests = self.new_requests
        self.new_requests = []
        return requests

    def shutdown_request(self, request: object) -> None:
        """Leaves the connection open. Its PeerRequest closes it after the last token."""


class _RequestHandler(BaseHTTPRequestHandler):
    """Takes every GET for /v1/models, and every POST for /v1/completions."""

    server: MinimalServer
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._send_headers()
        self.wfile.write(b'{"data": [{"id": "peer"}]}')
        self.connection.shutdown(socket.SHUT_WR)

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._send_headers()
        request = PeerRequest(self.connection, body["prompt"], body["max_tokens"])
        self.server.new_requests.append(request)

    def _send_headers(self) -> None:
        self.send_response_only(200)
        self.end_headers()
