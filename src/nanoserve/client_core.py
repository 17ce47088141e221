"""All that the two clients share, which is all but the waiting."""

import os
import random
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypedDict, TypeVar

import grpc

from nanoserve.common.api import checks, conversion
from nanoserve.common.api.chat import Chat, Json
from nanoserve.common.api.completion import Completion
from nanoserve.common.api.grpc_errors import error_from_call
from nanoserve.common.api.request import Prompt, Request
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.cluster.network import CLIENT_OPTIONS, proxy_options
from nanoserve.common.errors import NanoserveError, Reason, first_line
from nanoserve.protos import inference_pb2 as pb
from nanoserve.protos.inference_pb2_grpc import InferenceServiceStub

PromptOrMessages = Prompt | Sequence[Json]
File = str | os.PathLike[str] | None
Channel = TypeVar("Channel")

_RETRY_SECONDS = 0.1, 0.5
# How gRPC words a failure that came before any connection.
_NEVER_CONNECTED = (
    "failed to connect",
    "connections to all backends failing",
    "errors resolving",
    "DNS resolution",
    "name resolver",
    "empty address list",
)


class CallOptions(TypedDict, total=False):
    model: str
    request_id: str
    priority: int
    first_token_target_ms: float | None
    cache_salt: str
    fingerprint: str
    timeout: float | None


class Routers(Generic[Channel]):
    _library: Any  # grpc or grpc.aio

    def __init__(
        self,
        addresses: str | Sequence[str] = "127.0.0.1:50051",
        *,
        api_key: str | None = None,
        tls: bool = False,
        tls_ca: File = None,
        tls_cert: File = None,
        tls_key: File = None,
        retry_seconds: float = 30,
    ) -> None:
        """addresses: one router's HOST:PORT, or several routers'.
        tls: use TLS, trusting the system's authorities or `tls_ca`; `tls_cert` and `tls_key`
            identify this client.
        retry_seconds: how long to keep trying after a server that was there becomes unavailable.
        """
        self._addresses = [addresses] if isinstance(addresses, str) else list(addresses)
        if not self._addresses:
            checks.refuse("addresses", "at least one HOST:PORT", addresses)
        self._metadata = key_headers(api_key)
        self._retry_seconds = retry_seconds
        self._current = 0
        self._has_connected = False
        files = tls_ca, tls_key, tls_cert
        self._credentials = _credentials(*files) if tls or any(files) else None
        if self._library is grpc:  # now, so that threads cannot race to make them
            self._channels = [self._open_channel(address) for address in self._addresses]

    @cached_property
    def _channels(self) -> list[Channel]:
        """On first use, because an asyncio channel belongs to the loop that it was made in."""
        return [self._open_channel(address) for address in self._addresses]

    def _open_channel(self, address: str) -> Any:
        options = CLIENT_OPTIONS + proxy_options(address)
        if self._credentials is None:
            return self._library.insecure_channel(address, options)
        return self._library.secure_channel(address, self._credentials, options)

    @cached_property
    def _stubs(self) -> list[Any]:
        channels: list[Any] = self._channels
        return [InferenceServiceStub(channel) for channel in channels]


class Attempts:
    """One call, through as many routers and tries as it takes."""

    def __init__(
        self, routers: Routers[Any], method: str, request: Any, timeout: float | None
    ) -> None:
        self._routers, self._method, self._request = routers, method, request
        self._deadline = None if timeout is None else time.monotonic() + timeout
        self._index, self._num_failures = routers._current, 0
        self._failing_since: float | None = None
        self._has_begun = False
        self._refusals_by_model = 0

    def start(self) -> Any:
        timeout = None if self._deadline is None else self._deadline - time.monotonic()
        method = getattr(self._routers._stubs[self._index], self._method)
        return method(self._request, timeout=timeout, metadata=self._routers._metadata)

    def succeeded(self) -> None:
        self._routers._current, self._routers._has_connected = self._index, True
        self._has_begun, self._failing_since = True, None

    def failed(self, failure: Any) -> float:
        """Seconds to wait before the next try, or else raises. None is a stream that just ended."""
        routers, now = self._routers, time.monotonic()
        if failure is None:
            error = NanoserveError(Reason.UNAVAILABLE, "the stream ended before its answer")
        else:
            error = error_from_call(failure, routers._addresses[self._index])
            routers._has_connected |= not (failure.details() or "").startswith(_NEVER_CONNECTED)
        if not routers._has_connected:
            error = NanoserveError(
                error.reason, f"{error}; start a server there, or change the address"
            )
        # A stream that has begun also waits out a refusal by the router that it moves to.
        is_busy = error.retry_after is not None and self._has_begun
        self._failing_since = self._failing_since or now
        self._num_failures += 1
        patience = routers._retry_seconds if routers._has_connected else 0
        has_tried_all = self._num_failures >= len(routers._addresses)
        if has_tried_all and now >= self._failing_since + patience:
            raise error from None
        # Another router may still reach a replica with the stream's model, so each gets a try.
        has_other_model = error.reason is Reason.MODEL_CHANGED
        self._refusals_by_model += has_other_model
        may_be_elsewhere = has_other_model and self._refusals_by_model < len(routers._addresses)
        if not (error.reason is Reason.UNAVAILABLE or is_busy or may_be_elsewhere):
            raise error from None
        self._index = (self._index + 1) % len(routers._addresses)
        return min(error.retry_after or random.uniform(*_RETRY_SECONDS), routers._retry_seconds)


class StreamAttempts(Attempts):
    """Keeps the request such that sending it again goes on where the stream broke off."""

    def __init__(
        self,
        routers: Routers[Any],
        prompt: PromptOrMessages,
        params: SamplingParams | None,
        options: CallOptions,
    ) -> None:
        given = checks.mapping("the call", options, CallOptions.__annotations__)
        timeout = given.pop("timeout", None)
        request = Request(as_prompt(prompt), params or SamplingParams(), **given)
        super().__init__(routers, "GenerateStream", conversion.request_to_proto(request), timeout)

    def receive(self, response: pb.GenerateStreamResponse) -> Completion:
        request: pb.GenerateRequest = self._request
        if response.HasField("seed"):
            request.request_id, request.sampling.seed = response.request_id, response.seed
            request.fingerprint = response.fingerprint
            self.succeeded()
        while len(request.resume_choices) < (request.sampling.n or 1):
            request.resume_choices.add()
        so_far = request.resume_choices[response.delta.index]
        so_far.token_ids.extend(response.delta.token_ids)
        so_far.is_finished = bool(response.delta.finish_reason)
        return conversion.piece_from_proto(response, request)


def as_prompt(prompt: PromptOrMessages) -> Prompt:
    if isinstance(prompt, str | Chat):
        return prompt
    items = checks.items("prompt", prompt)
    return Chat(items) if items and isinstance(items[0], Mapping) else items


def tokenize_request(prompt: str | Chat | Sequence[Json]) -> pb.TokenizeRequest:
    if "token_ids" in (field := conversion.prompt_to_proto(as_prompt(prompt))):
        checks.refuse("prompt", "text or a chat", prompt)
    return pb.TokenizeRequest(**field)


def detokenize_request(token_ids: Sequence[int]) -> pb.DetokenizeRequest:
    return pb.DetokenizeRequest(token_ids=checks.token_ids("token_ids", token_ids))


def key_headers(api_key: str | None) -> tuple[tuple[str, str], ...]:
    if api_key and not (api_key.isascii() and api_key.isprintable()):
        raise NanoserveError(Reason.INVALID_FIELD, "api_key must be printable ASCII")
    return (("authorization", f"Bearer {api_key}"),) if api_key else ()


def _credentials(*files: File) -> grpc.ChannelCredentials:
    if (files[1] is None) != (files[2] is None):
        raise NanoserveError(Reason.INVALID_SETTING, "tls_cert and tls_key go together")
    try:
        return grpc.ssl_channel_credentials(*(Path(f).read_bytes() if f else None for f in files))
    except OSError as error:
        raise NanoserveError(Reason.INVALID_SETTING, first_line(error)) from error
