"""What Client and AsyncClient share: channels, the retry policy, and resuming a stream.

Nothing here blocks. Each client does the waiting in its own way.
"""

import random
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Generic, TypedDict, TypeVar

import grpc

from nanoserve.client_tls import ClientTls, OptionalPath
from nanoserve.common.api import checks, conversion, pooling
from nanoserve.common.api.chat import Chat, Json
from nanoserve.common.api.completion import Completion
from nanoserve.common.api.grpc_errors import error_from_call
from nanoserve.common.api.request import Prompt, Request
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.cluster.grpc_options import RECONNECT_OPTIONS, proxy_options
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos import inference_pb2 as pb
from nanoserve.protos.inference_pb2_grpc import InferenceServiceStub

PromptOrMessages = Prompt | Sequence[Json]
Channel = TypeVar("Channel")

_CHANNEL_OPTIONS = [
    *RECONNECT_OPTIONS,
    # One name may resolve to many routers. By default gRPC looks it up again only after 30 s.
    ("grpc.lb_policy_name", "round_robin"),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # Without pings, a stream over a broken network would wait for hours.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.max_receive_message_length", -1),
]
_RETRY_DELAY_RANGE = 0.1, 0.5  # seconds
# gRPC's message starts with one of these if the call failed before any connection was made.
_NEVER_CONNECTED = (
    "failed to connect",
    "connections to all backends failing",
    "errors resolving",
    "DNS resolution",
    "name resolver",
    "empty address list",
)


class CallOptions(TypedDict, total=False):
    """The keywords of `generate` and `stream`.

    `timeout` is in seconds, and covers all retries. The rest are fields of GenerateRequest.
    """

    model: str
    request_id: str
    priority: int
    first_token_target_ms: float | None
    cache_salt: str
    fingerprint: str
    timeout: float | None


class PoolingOptions(TypedDict, total=False):
    """The keywords that `embed` and `rerank` share. `timeout` is as in CallOptions."""

    model: str
    truncate: bool
    request_id: str
    priority: int
    cache_salt: str
    fingerprint: str
    timeout: float | None


class EmbedOptions(PoolingOptions, total=False):
    """The keywords of `embed`, which are fields of EmbedRequest."""

    dimensions: int | None
    prompt_name: str


class RerankOptions(PoolingOptions, total=False):
    """The keywords of `rerank`, which are fields of RerankRequest."""

    top_n: int | None


class BaseClient(Generic[Channel]):
    """Holds a channel to each router, and remembers which router answered last."""

    _grpc_module: Any  # grpc or grpc.aio

    def __init__(
        self,
        addresses: str | Sequence[str] = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: bool = False,
        tls_ca: OptionalPath = None,
        tls_cert: OptionalPath = None,
        tls_key: OptionalPath = None,
        retry_seconds: float = 30,
    ) -> None:
        """Creates a client. It connects on the first call.

        addresses: the HOST:PORT of one router, or a list of routers to fail over between.
        tls: use TLS, and trust the system's certificate authorities.
        tls_ca: use TLS, and trust the authorities in this file.
        tls_cert, tls_key: this client's certificate and key, for mutual TLS.
        retry_seconds: how long to retry if a server that was reachable becomes unavailable.
        """
        self._addresses = [addresses] if isinstance(addresses, str) else list(addresses)
        if not self._addresses:
            checks.refuse("addresses", "at least one HOST:PORT", addresses)
        self._metadata = key_headers(api_key)
        self._retry_seconds = retry_seconds
        self._preferred_index = 0
        self._has_connected = False
        self._tls = ClientTls()
        if tls or tls_ca or tls_key or tls_cert:
            self._tls = ClientTls.load(tls_ca, tls_cert, tls_key)
        if self._grpc_module is grpc:
            # Blocking channels are opened at once, so that threads cannot race to open them.
            self._channels = [self._open_channel(address) for address in self._addresses]

    @cached_property
    def _channels(self) -> list[Channel]:
        """asyncio channels are opened on first use, as each belongs to the loop that opened it."""
        return [self._open_channel(address) for address in self._addresses]

    def _open_channel(self, address: str) -> Any:
        options = _CHANNEL_OPTIONS + proxy_options(address)
        if self._tls.credentials is None:
            return self._grpc_module.insecure_channel(address, options)
        return self._grpc_module.secure_channel(address, self._tls.credentials, options)

    def _error_of(self, failure: Any, address: str) -> NanoserveError:
        """Converts gRPC's error, and notes whether it shows that a server was reached."""
        error = error_from_call(failure, address)
        details = failure.details() or ""
        if not details.startswith(_NEVER_CONNECTED):
            self._has_connected = True
            return error
        if error.field:  # it has its own advice
            return error
        if cause := self._tls.explain(details, self._has_connected):
            return error.reworded(f"the call to {address} failed: {cause}")
        if self._has_connected:
            return error
        return error.reworded(f"{error}; start a server there, or change the address")

    @cached_property
    def _stubs(self) -> list[Any]:
        channels: list[Any] = self._channels
        return [InferenceServiceStub(channel) for channel in channels]


class RetryingCall:
    """The state of one call across its attempts, which go to each of the routers in turn."""

    def __init__(
        self, client: BaseClient[Any], method: str, request: Any, timeout: float | None
    ) -> None:
        self._client = client
        self._method = method
        self._request = request
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._router_index = client._preferred_index
        self._num_failures = 0
        self._num_model_mismatches = 0
        self._failing_since: float | None = None
        self._was_accepted = False

    def start_attempt(self) -> Any:
        """Returns what the stub returns: a response, an awaitable or a stream."""
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        method = getattr(self._client._stubs[self._router_index], self._method)
        return method(self._request, timeout=timeout, metadata=self._client._metadata)

    def record_success(self) -> None:
        self._client._preferred_index = self._router_index
        self._client._has_connected = True
        self._was_accepted = True
        self._failing_since = None

    def retry_delay(self, failure: Any) -> float:
        """Returns the seconds to wait before the next attempt, or raises if there is to be none.

        `failure` is gRPC's error, or None if a stream ended before its answer was complete.
        """
        error = self._to_error(failure)
        self._num_failures += 1
        if error.reason is Reason.MODEL_CHANGED:
            self._num_model_mismatches += 1
        if self._failing_since is None:
            self._failing_since = time.monotonic()
        if self._is_out_of_time(self._failing_since) or not self._is_retryable(error):
            raise error from None
        self._router_index = (self._router_index + 1) % len(self._client._addresses)
        delay = error.retry_after or random.uniform(*_RETRY_DELAY_RANGE)
        return min(delay, self._client._retry_seconds)

    def _to_error(self, failure: Any) -> NanoserveError:
        if failure is None:
            return NanoserveError(Reason.UNAVAILABLE, "the stream ended before its answer")
        return self._client._error_of(failure, self._client._addresses[self._router_index])

    def _is_out_of_time(self, failing_since: float) -> bool:
        if self._num_failures < len(self._client._addresses):
            return False  # each router gets one attempt
        if not self._client._has_connected:
            return True  # the addresses are probably wrong, so waiting would not help
        return time.monotonic() >= failing_since + self._client._retry_seconds

    def _is_retryable(self, error: NanoserveError) -> bool:
        if error.reason is Reason.UNAVAILABLE:
            return True
        # The caller decides whether a new request waits for a busy server. A stream that has
        # started always waits, if the router that it moves to is busy.
        if error.retry_after is not None and self._was_accepted:
            return True
        # Another router may still reach a replica with the stream's model, so each gets a try.
        if error.reason is Reason.MODEL_CHANGED:
            return self._num_model_mismatches < len(self._client._addresses)
        return False


class ResumableStream(RetryingCall):
    """A streaming call that records its progress in its request, so that a retry resumes it."""

    def __init__(
        self,
        client: BaseClient[Any],
        prompt: PromptOrMessages,
        params: SamplingParams | None,
        options: CallOptions,
    ) -> None:
        given = checks.mapping("the call", options, CallOptions.__annotations__)
        timeout = given.pop("timeout", None)
        request = Request(as_prompt(prompt), params or SamplingParams(), **given)
        super().__init__(client, "GenerateStream", conversion.request_to_proto(request), timeout)

    def receive(self, response: pb.GenerateStreamResponse) -> Completion:
        request: pb.GenerateRequest = self._request
        is_first_of_attempt = response.HasField("seed")
        if is_first_of_attempt:
            request.request_id = response.request_id
            request.sampling.seed = response.seed
            request.fingerprint = response.fingerprint
            self.record_success()
        while len(request.resume_choices) < (request.sampling.n or 1):
            request.resume_choices.add()
        choice = request.resume_choices[response.delta.index]
        choice.token_ids.extend(response.delta.token_ids)
        choice.is_finished = bool(response.delta.finish_reason)
        request.resume_receipt = response.receipt
        return conversion.piece_from_proto(response, request)


def as_prompt(prompt: PromptOrMessages) -> Prompt:
    """Wraps a list of chat messages in a Chat. Any other list is taken for token ids."""
    if isinstance(prompt, str | Chat):
        return prompt
    items = checks.items("prompt", prompt)
    if items and isinstance(items[0], Mapping):
        return Chat(items)
    return items


def tokenize_request(prompt: str | Chat | Sequence[Json], model: str) -> pb.TokenizeRequest:
    input_field = conversion.prompt_to_proto(as_prompt(prompt))
    if "token_ids" in input_field:
        checks.refuse("prompt", "text or a chat", prompt)
    return pb.TokenizeRequest(model=model, **input_field)


def detokenize_request(token_ids: Sequence[int], model: str) -> pb.DetokenizeRequest:
    return pb.DetokenizeRequest(model=model, token_ids=checks.token_ids("token_ids", token_ids))


def embed_request(inputs: object, options: EmbedOptions) -> pb.EmbedRequest:
    given = checks.mapping("the call", options, EmbedOptions.__annotations__)
    given.pop("timeout", None)
    request = pooling.EmbeddingRequest(pooling.as_inputs("inputs", inputs), **given)
    return pooling.embedding_request_to_proto(request)


def rerank_request(query: str, documents: object, options: RerankOptions) -> pb.RerankRequest:
    given = checks.mapping("the call", options, RerankOptions.__annotations__)
    given.pop("timeout", None)
    request = pooling.RerankingRequest(query, checks.items("documents", documents), **given)
    return pooling.reranking_request_to_proto(request)


def key_headers(api_key: str | None) -> tuple[tuple[str, str], ...]:
    """The headers that carry an API key, for gRPC or HTTP."""
    if not api_key:
        return ()
    if not (api_key.isascii() and api_key.isprintable()):
        raise NanoserveError(
            Reason.INVALID_FIELD, "api_key must be printable ASCII", field="api_key"
        )
    return (("authorization", f"Bearer {api_key}"),)
