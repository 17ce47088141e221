"""The least of OpenAI's API that the load generator needs, for engines that are only libraries.

It has no threads and makes no text, so it costs the engine less than a real server would.
"""

import json
import select
import socket
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, HTTPServer


@dataclass
class Answer:
    connection: socket.socket
    prompt: list[int]
    max_tokens: int
    num_sent: int = 0

    @property
    def is_done(self) -> bool:
        return self.num_sent >= self.max_tokens

    def send(self, num_tokens: int) -> None:
        self.num_sent += num_tokens
        chunk = {"choices": [{"text": "."}], "usage": {"completion_tokens": self.num_sent}}
        with suppress(ConnectionError):
            self.connection.sendall(f"data: {json.dumps(chunk)}\n\n".encode())
        if self.is_done:
            self.connection.close()


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        self._begin()
        self.wfile.write(b'{"data": [{"id": "peer"}]}')
        self.connection.shutdown(socket.SHUT_WR)

    def do_POST(self) -> None:
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self._begin()
        self.server.new.append(Answer(self.connection, body["prompt"], body["max_tokens"]))

    def _begin(self) -> None:
        self.send_response_only(200)
        self.end_headers()


class Front(HTTPServer):
    request_queue_size = 1024

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), _Handler)
        self.new: list[Answer] = []

    def arrivals(self, wait: bool, linger: float = 0) -> list[Answer]:
        """With `wait`, at least one. Returns once none has come for `linger` seconds."""
        while select.select([self], [], [], None if wait and not self.new else linger)[0]:
            self.handle_request()
        arrived, self.new = self.new, []
        return arrived

    def shutdown_request(self, request: socket.socket) -> None:
        """The Answer closes it."""
