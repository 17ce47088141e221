"""Whole answers for a list of prompts."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat, Json
from nanoserve.common.api.completion import Completion
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.llm_call import Call
from nanoserve.llm_engine import LLMEngine
from nanoserve.router.text.request_state import Answer

Messages = Sequence[Json] | Chat
Params = SamplingParams | Sequence[SamplingParams] | None
Models = str | Sequence[str]
Priorities = int | Sequence[int]

_WAKE_SECONDS = 0.1  # for a waiting thread to notice Ctrl-C


class LLM(LLMEngine):
    """`LLM(model, **settings)`: the model is a Hugging Face name or a folder.

    Calls from several threads share their batches: one caller steps the engine for all.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        super().__init__(model, **settings)
        self._calls: list[Call] = []  # under the lock; the first one's thread is the one that steps

    def generate(
        self,
        prompts: str | Sequence[int] | Iterable[str | Sequence[int]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        model: Models = "",
        priority: Priorities = 0,
    ) -> list[Completion]:
        """Continues strings or lists of token ids, with one SamplingParams for all or one each.

        Answers come in the prompts' order. If a prompt is refused, nothing runs. If one fails
        while it runs, the others finish, and a GenerationError holds all the answers. `model`
        names an adapter in `lora_dir`; it and `priority` are for all or for each.
        """
        items = [prompts] if isinstance(prompts, str | None) else checks.items("prompts", prompts)
        is_one = bool(items) and isinstance(items[0], Integral)
        return self._run([items] if is_one else items, sampling_params, model, priority, use_tqdm)

    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        model: Models = "",
        priority: Priorities = 0,
    ) -> list[Completion]:
        """As `generate`, for a list of {"role": ..., "content": ...}, a Chat, or several."""
        items: list[Any] = (
            [messages] if isinstance(messages, Chat) else checks.items("messages", messages)
        )
        is_one = not items or isinstance(items[0], Mapping)
        chats = [c if isinstance(c, Chat) else Chat(c) for c in ([items] if is_one else items)]
        return self._run(chats, sampling_params, model, priority, use_tqdm)

    def _run(
        self,
        prompts: list[Any],
        params: Params,
        models: Models,
        priorities: Priorities,
        use_tqdm: bool,
    ) -> list[Completion]:
        prepared = self._prepare_all(
            prompts, sampling_params=params, models=models, priorities=priorities
        )
        with Call(prepared, use_tqdm) as call, _ctrl_c_held_back() as interrupts:
            try:
                with self._lock:
                    self._calls.append(call)
                    for answer in prepared:
                        self._submit(answer, call.unread)
                while not (call.is_done or interrupts):
                    self._step_or_wait(call)
            finally:
                self._leave(call)
        return call.answers()

    def _step_or_wait(self, call: Call) -> None:
        if self._calls[0] is not call:
            call.has_news.wait(_WAKE_SECONDS)
            call.has_news.clear()
            return
        with self._lock:
            self._advance()
            for each in self._calls:
                each.read()

    def _leave(self, call: Call) -> None:
        with self._lock:
            for request_id in call.request_ids:  # any that are unfinished
                self._end(request_id)
            if call in self._calls:
                self._calls.remove(call)
            if self._calls:
                self._calls[0].has_news.set()  # it may be its turn to step

    def _prepare_all(self, prompts: list[Any], **options: object) -> list[Answer]:
        own = [_one_each(given, name, prompts) for name, given in options.items()]
        prepared = []
        for index, request in enumerate(zip(prompts, *own, strict=True)):
            try:
                prepared.append(self._prepare(*request))
            except NanoserveError as error:
                raise NanoserveError(error.reason, f"prompt {index}: {error}") from None
        return prepared


def _one_each(given: object, name: str, prompts: list[Any]) -> list[Any]:
    each = list(given) if isinstance(given, list | tuple) else [given] * len(prompts)
    if len(each) != len(prompts):
        message = f"there are {len(prompts)} prompts and {len(each)} {name}"
        raise NanoserveError(Reason.INVALID_FIELD, message)
    return each


@contextmanager
def _ctrl_c_held_back() -> Iterator[list[int]]:
    """Raises KeyboardInterrupt at the end: within a step, it could corrupt the scheduler."""
    interrupts: list[int] = []
    is_usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if holds_back := is_usual and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield interrupts
    finally:
        if holds_back:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt
