"""Two ways to send a job: our gRPC API, and OpenAI's HTTP API, which most servers offer."""

import http.client
import json
import ssl
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult, urlsplit

from nanoserve.bench.workloads import Job
from nanoserve.client import Client
from nanoserve.client_core import key_headers
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.cluster.heartbeat import wait_readable
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote

# A Stream sends a job, and yields each time that a chunk of the answer arrives. It raises
# NanoserveError if the answer is incomplete.
Stream = Callable[[Job], Iterator[None]]

_CONNECTION_CLASSES: dict[str, type[http.client.HTTPConnection]] = {
    "http": http.client.HTTPConnection,
    "https": http.client.HTTPSConnection,
}


@dataclass(frozen=True)
class GrpcStream:
    """A Stream that calls a nanoserve router over gRPC."""

    client: Client
    model: str = ""
    temperature: float = 0
    top_p: float = 1
    top_k: int | None = None

    def __call__(self, job: Job) -> Iterator[None]:
        fields = _sampling_fields(job, self.temperature, self.top_p)
        params = SamplingParams(**fields, top_k=self.top_k)
        num_tokens = 0
        for piece in self.client.stream(job.prompt, params, model=self.model):
            if piece.error:
                raise piece.error
            num_tokens += len(piece.token_ids)
            if piece.token_ids:
                yield
        _check_length(job, num_tokens)


class OpenAiStream:
    """A Stream that calls /v1/completions over HTTP.

    It reuses its connections, as OpenAI's clients do. Threads may share it.
    """

    def __init__(
        self,
        url: str,
        api_key: str | None = None,
        model: str = "",
        temperature: float = 0,
        top_p: float = 1,
        silence_seconds: float = 900,
    ) -> None:
        """`url` is what OpenAI's clients call the base URL. If it has no path, /v1 is added.

        A request fails after `silence_seconds` without data, as HTTP has no keepalive pings.
        """
        self.url = url
        self._url_parts = _parse_base_url(url)
        self._base_path = self._url_parts.path.rstrip("/") or "/v1"
        self._api_key = api_key
        self._headers = {"content-type": "application/json"} | dict(key_headers(api_key))
        self._temperature = temperature
        self._top_p = top_p
        self._silence_seconds = silence_seconds
        self._idle_connections: list[http.client.HTTPConnection] = []
        self.model = model or self._first_model()

    def __call__(self, job: Job) -> Iterator[None]:
        body = {
            **_sampling_fields(job, self._temperature, self._top_p),
            "model": self.model,
            "prompt": job.prompt,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        num_tokens = None
        with self._request("POST", "completions", json.dumps(body)) as response:
            for line in response:
                if not line.startswith(b"data:"):
                    continue
                data = line.removeprefix(b"data:").strip()
                if data == b"[DONE]":
                    break
                chunk = json.loads(data)
                if chunk.get("error"):
                    message = f"the stream failed: {self._quote_without_key(chunk['error'])}"
                    raise NanoserveError(Reason.INTERNAL, message)
                usage = chunk.get("usage") or {}
                num_tokens = usage.get("completion_tokens", num_tokens)
                choices = chunk.get("choices") or ()
                if any(choice.get("text") for choice in choices):
                    yield
        if num_tokens is None:
            message = "the stream was cut short, or the server does not stream with usage"
            raise NanoserveError(Reason.UNAVAILABLE, message)
        _check_length(job, num_tokens)

    def close(self) -> None:
        while self._idle_connections:
            self._idle_connections.pop().close()

    def _first_model(self) -> str:
        with self._request("GET", "models") as response:
            listed = json.load(response)["data"]
            # Other servers give no task, and nanoserve gives none for a model that is down.
            models = [each for each in listed if each.get("task", "generate") == "generate"]
            if not models:
                raise NanoserveError(Reason.UNKNOWN_MODEL, "the server lists no model; give --name")
            return str(models[0]["id"])

    def _take_connection(self) -> http.client.HTTPConnection:
        try:
            connection = self._idle_connections.pop()  # atomic, so threads need no lock
        except IndexError:
            parts = self._url_parts
            connect = _CONNECTION_CLASSES[parts.scheme]
            return connect(str(parts.hostname), parts.port, timeout=self._silence_seconds)
        # An idle connection is readable only if the server has closed it. If we close it too, the
        # next request opens it again.
        if connection.sock and wait_readable([connection.sock], 0):
            connection.close()
        return connection

    def _quote_without_key(self, reply: object) -> str:
        """Some servers repeat the API key in the error with which they reject it."""
        if self._api_key:
            reply = str(reply).replace(self._api_key, "[key]")
        return quote(reply, 300)

    @contextmanager
    def _request(
        self, method: str, route: str, body: str | None = None
    ) -> Iterator[http.client.HTTPResponse]:
        """Gives the response. An error in reading or parsing it becomes a NanoserveError."""
        where = f"{quote(self.url)} ({method} {route})"
        try:
            with ExitStack() as close_on_failure:
                connection = close_on_failure.enter_context(closing(self._take_connection()))
                connection.request(method, f"{self._base_path}/{route}", body, self._headers)
                with connection.getresponse() as response:
                    if response.status != 200:
                        text = response.read(65536).decode(errors="replace")
                        reply = self._quote_without_key(text)
                        message = f"{where} answered {response.status}: {reply}"
                        raise NanoserveError(Reason.UNAVAILABLE, message)
                    yield response
                    # The connection can be reused only if the response was read to its end.
                    response.read()
                close_on_failure.pop_all()
                self._idle_connections.append(connection)
        except (OSError, http.client.HTTPException) as error:
            # This excludes BadStatusLine's subclass RemoteDisconnected.
            is_not_http = type(error) is http.client.BadStatusLine
            cause = "it is not HTTP; for gRPC use --server" if is_not_http else first_line(error)
            if isinstance(error, ssl.SSLError):
                cause = _tls_failure(error)
            raise NanoserveError(Reason.UNAVAILABLE, f"{where}: {cause}") from None
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            message = f"{where} did not answer as OpenAI's API does: {first_line(error)}"
            raise NanoserveError(Reason.MISMATCH, message) from None


def _tls_failure(error: ssl.SSLError) -> str:
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"the server's TLS certificate is not accepted: {error.verify_message}"
    if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "the server does not use TLS; call it with http://"
    return f"TLS failed: {first_line(error)}"


def _parse_base_url(url: str) -> SplitResult:
    with suppress(ValueError):
        parts = urlsplit(url)
        _ = parts.port  # raises ValueError if the port is not a number in range
        is_http = parts.scheme in _CONNECTION_CLASSES and parts.hostname
        has_extras = parts.username is not None or parts.query
        if is_http and not has_extras and url.isascii():
            return parts
    message = "the URL must be like http://HOST:PORT/v1, without a user or a query"
    raise NanoserveError(Reason.INVALID_SETTING, message)


def _sampling_fields(job: Job, temperature: float, top_p: float) -> dict[str, Any]:
    return {
        "temperature": temperature,
        "top_p": top_p,
        "max_tokens": job.output_tokens,
        "ignore_eos": True,
    }


def _check_length(job: Job, num_tokens: object) -> None:
    if num_tokens != job.output_tokens:
        message = f"an answer had {quote(num_tokens)} tokens, not {job.output_tokens}"
        raise NanoserveError(Reason.MISMATCH, f"{message}; the server must honour ignore_eos")
