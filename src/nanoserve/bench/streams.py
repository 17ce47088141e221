"""Two ways to send a job: our gRPC, and OpenAI's HTTP, which most other servers speak."""

import http.client
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from nanoserve.bench.workloads import Job
from nanoserve.client import Client
from nanoserve.client_core import key_headers
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.cluster.heartbeat import readable
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote

# Yields as each piece of the answer arrives. Raises NanoserveError unless all of it did.
Stream = Callable[[Job], Iterator[None]]

_CONNECTIONS: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


@dataclass(frozen=True)
class GrpcStream:
    client: Client
    model: str = ""
    temperature: float = 0
    top_p: float = 1

    def __call__(self, job: Job) -> Iterator[None]:
        params = SamplingParams(**_sampling(job, self.temperature, self.top_p))
        received = 0
        for piece in self.client.stream(job.prompt, params, model=self.model):
            if piece.error:
                raise piece.error
            received += len(piece.token_ids)
            if piece.token_ids:
                yield
        _check_length(job, received)


class OpenAiStream:
    """Reuses its connections, as OpenAI's clients do. Threads may share it."""

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        model: str = "",
        temperature: float = 0,
        top_p: float = 1,
        silence_seconds: float = 900,  # after which a request has failed; gRPC has its keepalive
    ) -> None:
        """`url` is what OpenAI's clients call the base URL; without a path, /v1 is taken."""
        try:
            parts = urlsplit(url)
            self._connect, self._address = _CONNECTIONS[parts.scheme], (parts.hostname, parts.port)
        except (KeyError, ValueError):
            parts = urlsplit("")
        if not parts.hostname or parts.username is not None or parts.query or not url.isascii():
            message = "the URL must be like http://HOST:PORT/v1, without a user or a query"
            raise NanoserveError(Reason.INVALID_SETTING, message)
        self.url, self._path = url, parts.path.rstrip("/") or "/v1"
        self._headers = {"content-type": "application/json"} | dict(key_headers(api_key))
        self._key, self._sampling, self._silence = api_key, (temperature, top_p), silence_seconds
        self._idle: list[http.client.HTTPConnection] = []
        self.model = model or self._first_model()

    def __call__(self, job: Job) -> Iterator[None]:
        body = _sampling(job, *self._sampling) | {"model": self.model, "prompt": job.prompt}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        received = None
        with self._request("POST", "completions", json.dumps(body)) as response:
            for line in response:
                data = line.removeprefix(b"data:").strip()
                if not line.startswith(b"data:"):
                    continue
                if data == b"[DONE]":
                    break
                chunk = json.loads(data)
                if error := chunk.get("error"):
                    raise NanoserveError(Reason.INTERNAL, f"the stream failed: {self._show(error)}")
                received = (chunk.get("usage") or {}).get("completion_tokens", received)
                if any(choice.get("text") for choice in chunk.get("choices") or ()):
                    yield
        if received is None:
            message = "the stream was cut short, or the server does not stream with usage"
            raise NanoserveError(Reason.UNAVAILABLE, message)
        _check_length(job, received)

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    def _first_model(self) -> str:
        with self._request("GET", "models") as response:
            if not (models := json.load(response)["data"]):
                raise NanoserveError(Reason.UNKNOWN_MODEL, "the server lists no model; give --name")
            return str(models[0]["id"])

    def _take_connection(self) -> http.client.HTTPConnection:
        try:
            connection = self._idle.pop()
        except IndexError:
            host, port = self._address
            return self._connect(str(host), port, timeout=self._silence)
        if connection.sock and readable([connection.sock], 0):  # the server has closed it
            connection.close()  # the next request opens it again
        return connection

    def _show(self, reply: object) -> str:
        """Some servers repeat a key that they refuse."""
        return quote(str(reply).replace(self._key, "[key]") if self._key else reply, 300)

    @contextmanager
    def _request(
        self, method: str, route: str, body: str | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        where = f"{quote(self.url)} ({method} {route})"
        try:
            with ExitStack() as on_failure:
                connection = on_failure.enter_context(closing(self._take_connection()))
                connection.request(method, f"{self._path}/{route}", body, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        text = self._show(response.read(65536).decode(errors="replace"))
                        message = f"{where} answered {response.status}: {text}"
                        raise NanoserveError(Reason.UNAVAILABLE, message)
                    yield response
                    response.read()  # to its end, or the connection could not be used again
                on_failure.pop_all()
                self._idle.append(connection)
        except (OSError, http.client.HTTPException) as error:
            is_foreign = type(error) is http.client.BadStatusLine
            cause = "it is not HTTP; for gRPC use --server" if is_foreign else first_line(error)
            raise NanoserveError(Reason.UNAVAILABLE, f"{where}: {cause}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            message = f"{where} did not answer as OpenAI's API does: {first_line(error)}"
            raise NanoserveError(Reason.MISMATCH, message) from None


def _sampling(job: Job, temperature: float, top_p: float) -> dict[str, Any]:
    chosen = {"temperature": temperature, "top_p": top_p}
    return chosen | {"max_tokens": job.output_tokens, "ignore_eos": True}


def _check_length(job: Job, received: object) -> None:
    if received != job.output_tokens:
        message = f"an answer had {quote(received)} tokens, not {job.output_tokens}"
        raise NanoserveError(Reason.MISMATCH, f"{message}; the server must honour ignore_eos")
