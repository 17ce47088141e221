"""Seeded streams that run through the faults, and are compared with their answers without any."""

import random
import threading
import time
import traceback
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import grpc

from benchmarks.faults.setups import ADAPTERS, REPLACED_ADAPTER, Setup
from nanoserve import Client, NanoserveError, SamplingParams
from nanoserve.client_core import key_headers
from nanoserve.common.api import conversion
from nanoserve.common.api.completion import Completion, join
from nanoserve.common.api.request import Request
from nanoserve.common.cluster.grpc_options import RECONNECT_OPTIONS
from nanoserve.protos.inference_pb2_grpc import InferenceServiceStub

GIVE_UP_SECONDS = 200
_NUM_STREAMS = 12
_REQUESTS_PER_STREAM = 3


class _ChoiceAnswer(NamedTuple):
    """The parts of a choice that a fault must not change."""

    token_ids: list[int]
    text: str
    finish_reason: str | None
    num_completion_tokens: int | None


# A request's answer without faults, by the fingerprint of each model that may give it.
_Expected = dict[str, list[_ChoiceAnswer]]


class SeededStreams:
    """Each stream repeats its few requests. Half resume after the loss of a router.

    The other half use a plain stub that never retries, so that a client cannot hide a failure of
    the server's own recovery. Their calls may break only if their router is lost.
    """

    def __init__(
        self, address: str, setup: Setup, rng: random.Random, ready_router: Callable[[], int | None]
    ) -> None:
        """`ready_router` gives the router's process id, or None if it is struck or starting."""
        self.last_token_times = [0.0] * _NUM_STREAMS
        self.counts: Counter[str] = Counter()
        self.failures: list[str] = []
        self._address = address
        self._setup = setup
        self._ready_router = ready_router
        self._requests = [
            [_random_request(setup, stream, turn, rng) for turn in range(_REQUESTS_PER_STREAM)]
            for stream in range(_NUM_STREAMS)
        ]
        self._should_stop = threading.Event()
        self._lock = threading.Lock()  # for the counts

    @contextmanager
    def running(self) -> Iterator[None]:
        """Gets the answers without faults, and then repeats the requests while the block lasts."""
        with ExitStack() as cleanup:
            self._clients = {
                key: cleanup.enter_context(
                    Client(self._address, api_key=key, retry_seconds=GIVE_UP_SECONDS)
                )
                for key in self._setup.api_keys
            }
            channel = cleanup.enter_context(grpc.insecure_channel(self._address, RECONNECT_OPTIONS))
            self._stub = InferenceServiceStub(channel)
            threads = cleanup.enter_context(ThreadPoolExecutor(_NUM_STREAMS))
            self._expected = list(threads.map(self._answers_without_faults, range(_NUM_STREAMS)))
            for stream in range(_NUM_STREAMS):
                threads.submit(self._repeat, stream).add_done_callback(self._record_exception)
            try:
                yield
            finally:
                self._should_stop.set()

    def _record_exception(self, thread: Future[None]) -> None:
        if error := thread.exception():
            self.failures.append("".join(traceback.format_exception(error)))

    def _answers_without_faults(self, stream: int) -> list[_Expected]:
        answers = []
        for request in self._requests[stream]:
            models = ADAPTERS if request.model == REPLACED_ADAPTER else [request.model]
            calls = [list(self._resuming_call(stream, replace(request, model=m))) for m in models]
            answers.append({pieces[0].fingerprint: _answer_of(pieces) for pieces in calls})
        return answers

    def _repeat(self, stream: int) -> None:
        turn = 0
        while not self._should_stop.is_set():
            router = self._ready_router()
            if router is None:
                time.sleep(0.02)
                continue
            request = self._requests[stream][turn % _REQUESTS_PER_STREAM]
            if turn % 2:  # A new salt keeps the prompt out of the prefix cache.
                request = replace(request, cache_salt=uuid.uuid4().hex)
            self._check(
                stream, request, self._expected[stream][turn % _REQUESTS_PER_STREAM], router
            )
            turn += 1

    def _check(self, stream: int, request: Request, expected: _Expected, router: int) -> None:
        """Runs one call, and records what became of it."""
        resumes = stream < _NUM_STREAMS // 2
        call = self._resuming_call if resumes else self._plain_call
        pieces = []
        try:
            for piece in call(stream, request):
                self.last_token_times[stream] = time.monotonic()
                pieces.append(piece)
        except (grpc.RpcError, NanoserveError) as error:
            if resumes or self._ready_router() == router or not _is_lost_connection(error):
                self.failures.append(f"stream {stream} failed: {error}")
                time.sleep(1)
            elif pieces and not _is_start_of(expected[pieces[0].fingerprint], pieces):
                self.failures.append(f"stream {stream} changed before its router was lost")
            else:
                self._count("plain calls cut by the loss of a router")
            return
        self._count("answers")
        if self._ready_router() != router and resumes:
            self._count("answers across the loss of a router")
        if _answer_of(pieces) != expected[pieces[0].fingerprint]:
            self.failures.append(f"stream {stream} changed: {_answer_of(pieces)}, not {expected}")

    def _resuming_call(self, stream: int, request: Request) -> Iterator[Completion]:
        return self._clients[self._key_of(stream)].stream(
            request.prompt,
            request.sampling,
            model=request.model,
            cache_salt=request.cache_salt,
            timeout=GIVE_UP_SECONDS,
        )

    def _plain_call(self, stream: int, request: Request) -> Iterator[Completion]:
        message = conversion.request_to_proto(request)
        metadata = key_headers(self._key_of(stream))
        # The call waits for the channel to connect to a new router, but is never sent twice.
        responses = self._stub.GenerateStream(
            message, timeout=GIVE_UP_SECONDS, metadata=metadata, wait_for_ready=True
        )
        for response in responses:
            message.fingerprint = message.fingerprint or response.fingerprint
            yield conversion.piece_from_proto(response, message)

    def _key_of(self, stream: int) -> str | None:
        return self._setup.api_keys[stream % len(self._setup.api_keys)]

    def _count(self, what: str) -> None:
        with self._lock:
            self.counts[what] += 1


def _is_lost_connection(error: Exception) -> bool:
    return isinstance(error, grpc.RpcError) and error.code() is grpc.StatusCode.UNAVAILABLE


def _random_request(setup: Setup, stream: int, turn: int, rng: random.Random) -> Request:
    options: dict[str, Any] = {
        "seed": rng.getrandbits(32),
        "temperature": rng.choice([0, 0.8, 1.5]),
        "top_p": rng.choice([1, 0.9]),
        "max_tokens": rng.randint(16, 128),
    }
    sampling = SamplingParams(
        **options | dict(setup.sampling[(stream + turn) % len(setup.sampling)])
    )
    # Prompts share their start, and most are longer than a step's token budget.
    prompt = "Once upon a time, there was a story. " + f"Number {rng.random()}. " * rng.randint(
        0, 6
    )
    return Request(prompt, sampling, model=setup.models[stream % len(setup.models)])


def _answer_of(pieces: list[Completion]) -> list[_ChoiceAnswer]:
    whole = join(pieces)
    num_tokens = whole.usage.completion_tokens if whole.usage else None
    return [
        _ChoiceAnswer(choice.token_ids, choice.text, choice.finish_reason, num_tokens)
        for choice in whole.choices
    ]


def _is_start_of(expected: list[_ChoiceAnswer], pieces: list[Completion]) -> bool:
    for index, choice in enumerate(expected):
        token_ids = [each for piece in pieces if piece.index == index for each in piece.token_ids]
        if token_ids != choice.token_ids[: len(token_ids)]:
            return False
    return True
