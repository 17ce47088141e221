"""The router's text pipeline and the scheduler's engine, joined in one process."""

import os
import time
import weakref
from contextlib import ExitStack
from typing import Any, Self

from nanoserve.common.api.completion import Completion
from nanoserve.common.api.request import Prompt, Request
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.common.telemetry.spans import Recorder
from nanoserve.executors import start_executor
from nanoserve.fair_lock import FairLock
from nanoserve.profiler import Profiler
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.router.text.choice_state import Generation
from nanoserve.router.text.options import TextOptions
from nanoserve.router.text.pipeline import TextPipeline
from nanoserve.router.text.request_state import Answer
from nanoserve.scheduler_svc.engine import Engine
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.scheduler_svc.scheduler import Updates


class LLMEngine:
    """Add requests at any time, and call `step` until `is_finished`. Threads may share it."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        named = settings.get("scheduling_policy")
        own_class = settings.pop("scheduling_policy") if not isinstance(named, str | None) else None
        resolved = Settings.resolve("llm", {"model": model, **settings})
        policy = GuardedPolicy(own_class or resolved.scheduling_policy)
        text_options = TextOptions(resolved)
        self._recorder = recorder = Recorder(resolved.profile)
        self.profiler = Profiler(recorder)
        with ExitStack() as cleanup:
            executor, text_assets = start_executor(resolved, cleanup)
            self._pipeline = TextPipeline(TextAssets.FromString(text_assets), text_options)
            self._open_engine: Engine | None = Engine(
                executor, recorder=recorder, max_gap_ms=resolved.max_token_gap_ms, policy=policy
            )
            self._release = weakref.finalize(self, cleanup.pop_all().close)
        self._fingerprint = self._pipeline.fingerprint(executor.capabilities)
        self._lock = FairLock()  # guards the engine and all that follows
        # Each open request, with the list that its pieces go to.
        self._answers: dict[str, tuple[Answer, list[Completion]]] = {}
        self._unread: list[Completion] = []  # that list, for requests from add_request
        self._refusals: Updates = []
        self._running: dict[int, tuple[Generation, Answer]] = {}  # by the id of the submission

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
        answer = self._prepare(prompt, sampling_params, model, priority, first_token_target_ms)
        with self._lock:
            self._submit(answer, self._unread)
        return answer.request_id

    def abort_request(self, request_id: str) -> None:
        """Ends a request without another piece. One that has ended is passed over."""
        with self._lock:
            self._end(request_id)
            self._unread[:] = [piece for piece in self._unread if piece.request_id != request_id]

    def step(self) -> list[Completion]:
        """Runs the model once, and returns the new piece of each choice that grew or ended."""
        with self._lock:
            self._advance()
            pieces = self._unread.copy()
            self._unread.clear()
        return pieces

    def is_finished(self) -> bool:
        """Whether `step` has returned the last piece of every request from `add_request`."""
        with self._lock:
            is_open = any(pieces is self._unread for _, pieces in self._answers.values())
            return not (is_open or self._unread)

    def close(self) -> None:
        """Frees the model, and stops any workers. This also happens when the program ends."""
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise NanoserveError(Reason.UNAVAILABLE, "the engine is closed")
        return self._open_engine

    def _prepare(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None,
        model: str,
        priority: int,
        target_ms: float | None = None,
    ) -> Answer:
        params = SamplingParams() if sampling_params is None else sampling_params
        request = Request(
            prompt, params, model=model, priority=priority, first_token_target_ms=target_ms
        )
        with self._recorder.span("text", "tokenize"):
            max_seq_len = self._engine.scheduler.limits.max_seq_len
            return self._pipeline.prepare(request, max_seq_len, fingerprint=self._fingerprint)

    # The methods below need the lock.

    def _submit(self, answer: Answer, pieces: list[Completion]) -> None:
        scheduler = self._engine.scheduler
        self._answers[answer.request_id] = answer, pieces
        for generation in answer.choices:
            self._running[generation.submission.id] = generation, answer
            generation.submission.is_sibling = generation is not answer.choices[0]
            self._refusals += scheduler.add(None, generation.submission, time.monotonic())

    def _advance(self) -> None:
        refusals, self._refusals = self._refusals, []
        refusals += self._engine.scheduler.expire(time.monotonic())
        try:
            news = refusals or self._engine.step()
        except NanoserveError:  # the workers are lost, and with them every request
            self._close()
            raise
        with self._recorder.span("text", "detokenize"):
            self._deliver(news)

    def _deliver(self, news: Updates) -> None:
        advanced: dict[Answer, None] = {}
        for _, update in news:
            if update.id not in self._running:  # aborted, or a stop string came before in this step
                continue
            generation, answer = self._running[update.id]
            generation.advance(update)
            advanced[answer] = None
            if generation.finish_reason:
                self._drop(generation)
        for answer in advanced:
            _, pieces = self._answers[answer.request_id]
            pieces += answer.take()
            if answer.is_over:
                self._end(answer.request_id)

    def _end(self, request_id: str) -> None:
        if request_id in self._answers:
            answer, _ = self._answers.pop(request_id)
            for generation in answer.choices:
                self._drop(generation)

    def _close(self) -> None:
        self._open_engine = None
        self._answers.clear()
        self._unread.clear()
        self._running.clear()
        self._release()

    def _drop(self, generation: Generation) -> None:
        if self._running.pop(generation.submission.id, None):
            self._engine.scheduler.cancel(None, generation.submission.id)
