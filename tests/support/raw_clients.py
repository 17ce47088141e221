"""Clients that stop half-way, and a router to try them on."""

import http.client
import json
import socket
import ssl
import struct
from contextlib import closing, contextmanager

import grpc

from nanoserve import Client
from tests.support.servers import NANOSERVE, Service, free_port, wait_for

NOISY, POLITE = "noisy-key", "polite-key"
_DATA, _HEADERS, _RESET, _SETTINGS, _WINDOW_UPDATE = 0, 1, 3, 4, 8
_END_OF_STREAM, _END_OF_HEADERS = 1, 4


class Ports:
    """A router's ports. With `certificate`, the clients use TLS and trust it."""

    def __init__(self, certificate=None):
        self.grpc, self.http, self.probe = free_port(), free_port(), free_port()
        self.certificate = certificate

    def connect(self, port, shakes_hands=True):
        connection = socket.create_connection(("127.0.0.1", port), 30)
        if not (self.certificate and shakes_hands) or port == self.probe:
            return connection
        context = ssl.create_default_context(cafile=self.certificate)
        context.set_alpn_protocols(["h2", "http/1.1"])
        return context.wrap_socket(connection, server_hostname="127.0.0.1")

    def http_client(self, port=None):
        client = http.client.HTTPConnection("127.0.0.1")
        client.sock = self.connect(port or self.http)
        client.auto_open = False
        return client

    def call(self, path, body=b"{}", key=POLITE, headers=None, port=None):
        with closing(self.http_client(port)) as client:
            return exchange(client, path, body, key, headers)

    def client(self, key=POLITE, **options):
        options = {"tls_ca": self.certificate, "retry_seconds": 0} | options
        return Client(f"127.0.0.1:{self.grpc}", api_key=key, **options)

    def channel(self):
        """A gRPC channel with a connection of its own."""
        target, options = f"127.0.0.1:{self.grpc}", [("grpc.use_local_subchannel_pool", 1)]
        if not self.certificate:
            return grpc.insecure_channel(target, options)
        credentials = grpc.ssl_channel_credentials(self.certificate.read_bytes())
        return grpc.secure_channel(target, credentials, options)

    def start_upload(self, path, length, first_part=b"{", key=NOISY):
        """Sends a request's headers and the start of its body. Without a length, it is chunked."""
        framing = f"content-length: {length}" if length else "transfer-encoding: chunked"
        connection = self.connect(self.http)
        head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-type: application/json\r\n"
        connection.sendall(f"{head}x-api-key: {key}\r\n{framing}\r\n\r\n".encode() + first_part)
        return connection


def exchange(client, path, body=b"{}", key=POLITE, headers=None):
    """Sends the whole request before it reads, as most clients do. No body makes it a GET."""
    headers = {"x-api-key": key, "content-type": "application/json"} | (headers or {})
    client.request("GET" if body is None else "POST", path, body, headers)
    return _read_all(client.getresponse())


def reply_on(connection):
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return _read_all(reply)


def _read_all(reply):
    reply.content = reply.read()
    is_json = reply.getheader("content-type") == "application/json"
    reply.json = json.loads(reply.content) if is_json else None
    return reply


def is_closed(connection, seconds=0.001):
    """Reads whatever has come, and tells whether the server has closed the connection."""
    connection.settimeout(seconds)
    try:
        while connection.recv(1 << 16):
            pass
    except TimeoutError:
        return False
    except OSError:
        pass
    return True


@contextmanager
def lone_router(ports, *flags, max_files=256, env=None):
    """A router with two keys. Without a scheduler, it answers a whole call with UNAVAILABLE."""
    flags += "--grpc-port", ports.grpc, "--http-port", ports.http, "--probe-port", ports.probe
    env = {"NANOSERVE_SCHEDULER_ADDRESS": "unix:/nonexistent/scheduler"} | (env or {})
    env["NANOSERVE_API_KEYS"] = f"{NOISY},{POLITE}"
    command = ["sh", "-c", f'ulimit -n {max_files} && exec "$@"', "sh", *NANOSERVE]
    with Service("router", "model", *flags, env=env, command=command) as router:

        def is_alive():
            assert router.process.poll() is None, router.log
            try:
                return ports.call("/health/live", None, port=ports.probe).status == 200
            except ConnectionError:
                return False

        wait_for(is_alive)
        yield router


class HalfSentCall:
    """A gRPC call on a connection of its own, which sends only a part of its message."""

    def __init__(self, ports, method, declared_bytes, key=NOISY):
        self.connection = ports.connect(ports.grpc)
        self.trailers = None  # in HPACK, once the server has ended the call
        self._windows = [65535, 65535]  # of the connection, and of its one stream
        self.has_reply = False  # it never reads more of one than the first window allows
        self._unread = b""
        headers = {":method": "POST", ":scheme": "http", ":path": method, ":authority": "localhost"}
        headers |= {"content-type": "application/grpc", "te": "trailers", "x-api-key": key}
        literals = b"".join(
            bytes([0, len(name), *name.encode(), len(value), *value.encode()])
            for name, value in headers.items()
        )
        self.connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self._write(_SETTINGS, 0, 0, b"")
        self._write(_HEADERS, _END_OF_HEADERS, 1, literals)
        self._write_data(struct.pack(">BI", 0, declared_bytes))

    def send(self, data, patience=30):
        """Sends more of the message. Returns how much of it flow control let through."""
        sent = 0
        while sent < len(data) and self.trailers is None:
            if size := min(16384, len(data) - sent, *self._windows):
                self._write_data(data[sent : sent + size])
                sent += size
            elif not self.read(patience):
                break
        return sent

    def read(self, seconds=0.001):
        """Handles the frames that arrive. Returns False if none did."""
        self.connection.settimeout(seconds)
        try:
            received = self.connection.recv(1 << 16)
        except TimeoutError:
            return False
        finally:
            self.connection.settimeout(30)
        if not received:
            raise ConnectionResetError
        self._unread += received
        while len(self._unread) >= (end := 9 + int.from_bytes(self._unread[:3])):
            kind, flags, stream = struct.unpack(">BBI", self._unread[3:9])
            payload, self._unread = self._unread[9:end], self._unread[end:]
            if kind == _SETTINGS and not flags:
                self._write(_SETTINGS, 1, 0, b"")
                initial_window = dict(struct.iter_unpack(">HI", payload)).get(4, 65535)
                self._windows[1] += initial_window - 65535
            elif kind == _DATA:
                self.has_reply = True
            elif kind == _WINDOW_UPDATE:
                self._windows[stream] += int.from_bytes(payload)
            elif kind == _RESET or (kind == _HEADERS and flags & _END_OF_STREAM):
                self.trailers = self.trailers or payload
        return True

    def _write_data(self, data):
        self._windows = [window - len(data) for window in self._windows]
        self._write(_DATA, 0, 1, data)

    def _write(self, kind, flags, stream, payload):
        header = len(payload).to_bytes(3) + struct.pack(">BBI", kind, flags, stream)
        self.connection.sendall(header + payload)
