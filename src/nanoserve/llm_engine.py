"""Joins the router's text pipeline and the scheduler's engine in one process, without gRPC."""

import math
import os
import threading
import time
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple, Self

from nanoserve.common.api.completion import Completion
from nanoserve.common.api.request import Prompt, Request
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.common.telemetry.spans import Recorder
from nanoserve.executors import start_executor
from nanoserve.profiler import Profiler
from nanoserve.protos.inference_pb2 import GetModelInfoResponse
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.router.model_info import describe_model
from nanoserve.router.text.choice_state import ChoiceState
from nanoserve.router.text.pipeline import TextPipeline
from nanoserve.router.text.request_state import RequestState
from nanoserve.router.text.text_options import TextOptions
from nanoserve.scheduler_svc.engine import Engine
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.scheduler_svc.scheduler import Updates
from nanoserve.vllm_api.lora import AdapterLinks
from nanoserve.vllm_api.tokenizer import build_transformers_tokenizer

_TURNSTILE_TIMEOUT_SECONDS = 1


class _OpenRequest(NamedTuple):
    """A request that the engine has submitted, and that has not ended."""

    state: RequestState
    output: list[Completion]  # the list that its pieces are appended to
    sequence_ids: list[int]  # the scheduler's id for each choice


class LLMEngine:
    """Add requests at any time, and call `step` until `is_finished`. Threads may share it."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        # Settings hold only a policy's name, and here the caller may also give its class.
        policy_class = None
        if not isinstance(settings.get("scheduling_policy"), str | None):
            policy_class = settings.pop("scheduling_policy")
        resolved = Settings.resolve("llm", {"model": model, **settings})
        policy = GuardedPolicy(policy_class or resolved.scheduling_policy)
        recorder = Recorder(resolved.profile)
        self._recorder = recorder
        self.profiler = Profiler(recorder)
        with ExitStack() as cleanup:
            self._adapter_links = AdapterLinks(resolved, bool(settings.get("enable_lora")), cleanup)
            resolved = self._adapter_links.settings
            text_options = TextOptions(resolved)
            adapter_copies = text_options.adapter_copies
            cleanup.callback(adapter_copies.clear)
            executor, self._text_assets = start_executor(resolved, adapter_copies, cleanup)
            self._pipeline = TextPipeline(TextAssets.FromString(self._text_assets), text_options)
            # An offline program wants throughput, so here gaps are limited only on request.
            max_gap_ms = resolved.max_token_gap_ms or math.inf
            self._open_engine: Engine | None = Engine(
                executor, recorder=recorder, max_gap_ms=max_gap_ms, policy=policy
            )
            # The start has succeeded, so the cleanup is put off until the engine is closed.
            self._stop_executor = weakref.finalize(self, cleanup.pop_all().close)
        self._chat_template = text_options.chat_template
        self._capabilities = executor.capabilities
        self._fingerprint = self._pipeline.fingerprint(executor.capabilities)

        self._lock = _FairLock()  # guards the engine and all the attributes below
        self._requests: dict[str, _OpenRequest] = {}  # by request id
        self._sequences: dict[int, tuple[ChoiceState, RequestState]] = {}  # by sequence id
        self._sequence_ids = count()
        self._unread: list[Completion] = []  # the output of the requests from `add_request`
        self._refusals: Updates = []  # what the scheduler said as requests were added

    def add_request(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        *,
        model: str = "",
        priority: int = 0,
        first_token_target_ms: float | None = None,
    ) -> str:
        """Queues a string, a list of token ids or a Chat, and returns the request's id.

        `model` names an adapter in `lora_dir`.
        """
        self._check_task("generate")
        given = Request(
            prompt,
            SamplingParams() if sampling_params is None else sampling_params,
            model=model,
            priority=priority,
            first_token_target_ms=first_token_target_ms,
        )
        [request] = self._prepare([given])
        with self._lock:
            self._submit(request, self._unread)
        return request.request_id

    def abort_request(self, request_id: str) -> None:
        """Ends a request without another piece. It is no error if the request has already ended."""
        with self._lock:
            self._end_request(request_id)
            self._unread[:] = [piece for piece in self._unread if piece.request_id != request_id]

    def step(self) -> list[Completion]:
        """Runs the model once, and returns the new piece of each choice that grew or ended."""
        with self._lock:
            self._run_step()
            pieces = self._unread.copy()
            self._unread.clear()
        return pieces

    def is_finished(self) -> bool:
        """Whether `step` has returned the last piece of every request from `add_request`."""
        with self._lock:
            if self._unread:
                return False
            return not any(request.output is self._unread for request in self._requests.values())

    def model_info(self, model: str = "") -> GetModelInfoResponse:
        """Describes the model, or an adapter in `lora_dir`, as a server's GetModelInfo does."""
        return describe_model(self._pipeline, self._capabilities, self._pipeline.check_model(model))

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer as transformers has it. Changing it does not affect the engine."""
        assets = TextAssets.FromString(self._text_assets)
        max_length = self._capabilities.max_seq_len
        return build_transformers_tokenizer(assets, self._chat_template, max_length)

    def get_tokenizer(self) -> Any:
        """vLLM's name for `tokenizer`."""
        return self.tokenizer

    def close(self) -> None:
        """Frees the model, and stops any workers. This also happens when the program ends."""
        with self._lock:
            self._close()

    def exit(self) -> None:
        """nano-vLLM's name for `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise NanoserveError(Reason.UNAVAILABLE, "the engine is closed")
        return self._open_engine

    def _check_task(self, task: str) -> None:
        """Each task is also the name of the method of `LLM` that does it."""
        own_task = self._capabilities.task
        if task != own_task:
            message = f"this model cannot {task}; use it with LLM.{own_task}"
            raise NanoserveError(Reason.INVALID_FIELD, message)

    def _prepare(self, requests: Iterable[Request]) -> Iterator[RequestState]:
        """Validates and tokenizes requests. This needs no lock."""
        max_seq_len = self._engine.scheduler.limits.max_seq_len
        with self._recorder.span("text", "tokenize"):
            yield from self._pipeline.prepare_all(
                requests, max_seq_len, fingerprint=self._fingerprint
            )

    # The methods below must be called with the lock held.

    def _submit(self, request: RequestState, output: list[Completion]) -> None:
        """Adds each choice to the scheduler. The request's pieces will be appended to `output`."""
        scheduler = self._engine.scheduler
        sequence_ids = [next(self._sequence_ids) for _ in request.choices]
        self._requests[request.request_id] = _OpenRequest(request, output, sequence_ids)
        for choice, sequence_id in zip(request.choices, sequence_ids, strict=True):
            self._sequences[sequence_id] = choice, request
            submission = request.build_submission(
                choice,
                attempt_id=sequence_id,
                is_later_in_call=choice.index > 0,
                same_prompt_as=sequence_ids[0] if choice.index else None,
            )
            now = time.monotonic()
            self._refusals += scheduler.add(None, submission, now, request.logits_processing)

    def _run_step(self) -> None:
        """Runs the model once, unless the scheduler has refused or expired requests to report."""
        updates = self._refusals + self._engine.scheduler.expire(time.monotonic())
        self._refusals = []
        if not updates:
            try:
                updates = self._engine.step()
            except NanoserveError:  # the workers are lost, and with them every request
                self._close()
                raise
        with self._recorder.span("text", "detokenize"):
            self._process_updates(updates)

    def _process_updates(self, updates: Updates) -> None:
        """Advances each updated choice, and appends the new pieces to their requests' output."""
        updated_requests: dict[RequestState, None] = {}  # an ordered set
        for _, update in updates:
            if update.id not in self._sequences:
                continue  # it was aborted, or an earlier token of this step matched a stop string
            choice, request = self._sequences[update.id]
            choice.advance(update)
            if choice.finish_reason:
                self._end_sequence(update.id)
            # Only `step` streams. Making a piece of each token would slow a blocking call down.
            if choice.finish_reason or self._requests[request.request_id].output is self._unread:
                updated_requests[request] = None
        for request in updated_requests:
            self._requests[request.request_id].output.extend(map(_unpacked, request.take()))
            if request.is_finished:
                self._end_request(request.request_id)

    def _end_request(self, request_id: str) -> None:
        request = self._requests.pop(request_id, None)
        if request is None:
            return
        for sequence_id in request.sequence_ids:
            self._end_sequence(sequence_id)

    def _end_sequence(self, sequence_id: int) -> None:
        if sequence_id in self._sequences:
            del self._sequences[sequence_id]
            self._engine.scheduler.cancel(None, sequence_id)

    def _close(self) -> None:
        self._open_engine = None
        self._requests.clear()
        self._sequences.clear()
        self._unread.clear()
        self._stop_executor()


class _FairLock:
    """A lock that a busy thread cannot keep from the others.

    With a plain lock, a thread that steps in a loop would take it again before another woke. It is
    reentrant, because a signal handler may close the engine in the middle of a step.
    """

    def __init__(self) -> None:
        self._turnstile = threading.RLock()  # held by the thread that is next in line
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        # When a thread enters again, the turnstile's holder may be waiting for this very thread.
        # The timeout ends that deadlock, and is safe, because only fairness depends on the wait.
        is_next = self._turnstile.acquire(timeout=_TURNSTILE_TIMEOUT_SECONDS)
        try:
            self._lock.acquire()
        finally:
            if is_next:
                self._turnstile.release()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()


def _unpacked(piece: Completion) -> Completion:
    """A caller gets plain tuples of logprobs, which it can compare and pickle."""
    if not (piece.logprobs or piece.prompt_logprobs):
        return piece
    return replace(
        piece, logprobs=tuple(piece.logprobs), prompt_logprobs=tuple(piece.prompt_logprobs)
    )
