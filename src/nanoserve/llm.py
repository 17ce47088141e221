"""`LLM`, which runs a model in the user's own process and returns whole answers."""

import os
import signal
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from numbers import Integral
from typing import Any

from tqdm.auto import tqdm

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat, Json
from nanoserve.common.api.completion import Completion, GenerationError, join
from nanoserve.common.api.pooling import (
    EmbeddingInput,
    EmbeddingRequest,
    PoolingRequest,
    RankedDocument,
    RerankingRequest,
    as_inputs,
)
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.cluster.protocol import pooled_values
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.llm_engine import LLMEngine
from nanoserve.router.text.pooling import ranking
from nanoserve.router.text.request_state import RequestState

Messages = Sequence[Json] | Chat
# Each of these is one value for all the prompts, or a list with one for each.
Params = SamplingParams | Sequence[SamplingParams] | None
Models = str | Sequence[str]
Priorities = int | Sequence[int]

# A thread that waits for another's steps wakes this often, to notice Ctrl-C.
_WAKE_SECONDS = 0.1
_PROGRESS_LABELS = {"generate": "Generating", "embed": "Embedding", "rerank": "Reranking"}


class LLM(LLMEngine):
    """`LLM(model, **settings)`: the model is a Hugging Face name or a folder.

    Calls from several threads share their batches. The oldest call's thread steps the engine for
    all of them, while the others wait.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        super().__init__(model, **settings)
        self._calls: list[_BlockingCall] = []  # oldest first; changed only under the lock

    def generate(
        self,
        prompts: str | Sequence[int] | Iterable[str | Sequence[int]],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        model: Models = "",
        priority: Priorities = 0,
    ) -> list[Completion]:
        """Continues strings or lists of token ids, and returns the answers in the prompts' order.

        If a prompt is refused, nothing runs. If one fails while it runs, the others finish, and a
        GenerationError holds all the answers. `model` names an adapter in `lora_dir`.
        `sampling_params`, `model` and `priority` each take one value, or one for each prompt.
        """
        items: list[Any]
        if isinstance(prompts, str | None):
            items = [prompts]
        else:
            items = checks.items("prompts", prompts)
            if items and isinstance(items[0], Integral):  # these are the token ids of one prompt
                items = [items]
        return self._run(self._prepare_all(items, sampling_params, model, priority), use_tqdm)

    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: Params = None,
        use_tqdm: bool = True,
        *,
        model: Models = "",
        priority: Priorities = 0,
    ) -> list[Completion]:
        """Works as `generate` does, for one chat or a list of chats.

        A chat is a list of {"role": ..., "content": ...} messages, or a Chat.
        """
        items: list[Any]
        if isinstance(messages, Chat):
            items = [messages]
        else:
            items = checks.items("messages", messages)
            if not items or isinstance(items[0], Mapping):  # these are the messages of one chat
                items = [items]
        chats = [item if isinstance(item, Chat) else Chat(item) for item in items]
        return self._run(self._prepare_all(chats, sampling_params, model, priority), use_tqdm)

    def embed(
        self,
        inputs: EmbeddingInput | Iterable[EmbeddingInput],
        use_tqdm: bool = True,
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        prompt_name: str = "",
    ) -> list[list[float]]:
        """Returns an embedding for each text or list of token ids, in order.

        An input that is too long is refused, unless `truncate` is set. `dimensions` keeps only the
        first numbers, and `prompt_name` picks one of the model's own prompts, such as "query".
        """
        request = EmbeddingRequest(
            as_inputs("inputs", inputs),
            truncate=truncate,
            dimensions=dimensions,
            prompt_name=prompt_name,
        )
        states = self._pool(request, use_tqdm)
        rows = (self._pipeline.pooling.embedding(state, dimensions) for state in states)
        return [list(pooled_values(row)) for row in rows]

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        use_tqdm: bool = True,
        *,
        truncate: bool = False,
        top_n: int | None = None,
    ) -> list[RankedDocument]:
        """Scores each document against the query, and returns the `top_n` best, the best first."""
        listed = checks.items("documents", documents)
        request = RerankingRequest(query, listed, truncate=truncate, top_n=top_n)
        return ranking(self._pool(request, use_tqdm), top_n)

    def _pool(self, request: PoolingRequest, use_tqdm: bool) -> list[RequestState]:
        """Runs a request's inputs, and returns their finished states."""
        self._check_task(request.task)
        limits = self._engine.scheduler.limits
        with self._recorder.span("text", "tokenize"):
            states = list(self._pipeline.pooling.prepare(request, limits, self._fingerprint))
        try:
            self._run(states, use_tqdm)
        except GenerationError as error:  # Its answers are of no use here.
            raise NanoserveError(error.reason, error.message) from None
        return states

    def _run(self, requests: list[RequestState], use_tqdm: bool) -> list[Completion]:
        blocking_call = _BlockingCall(requests, self._capabilities.task, use_tqdm)
        with closing(blocking_call) as call, _defer_ctrl_c() as interrupts:
            try:
                with self._lock:
                    self._calls.append(call)
                    for request in requests:
                        self._submit(request, call.unread)
                while not call.is_done and not interrupts:
                    self._step_or_wait(call)
            finally:
                self._end_call(call)
        return call.answers()

    def _prepare_all(
        self, prompts: list[Any], params: Params, models: Models, priorities: Priorities
    ) -> list[RequestState]:
        self._check_task("generate")
        all_params = _one_per_prompt("sampling_params", params, len(prompts))
        all_models = _one_per_prompt("models", models, len(prompts))
        all_priorities = _one_per_prompt("priorities", priorities, len(prompts))
        requests = []
        for index, prompt in enumerate(prompts):
            try:
                requests.append(
                    self._prepare(
                        prompt, all_params[index], all_models[index], all_priorities[index]
                    )
                )
            except NanoserveError as error:
                raise error.reworded(f"prompt {index}: {error}") from None
        return requests

    def _step_or_wait(self, call: "_BlockingCall") -> None:
        is_oldest = self._calls[0] is call
        if not is_oldest:
            call.wake_up.wait(_WAKE_SECONDS)
            call.wake_up.clear()
            return
        with self._lock:
            self._run_step()
            for open_call in self._calls:
                open_call.collect_pieces()

    def _end_call(self, call: "_BlockingCall") -> None:
        """Aborts the call's unfinished requests, and leaves the stepping to the next call."""
        with self._lock:
            for request_id in call.request_ids:
                self._end_request(request_id)
            if call in self._calls:
                self._calls.remove(call)
            if self._calls:
                self._calls[0].wake_up.set()


class _BlockingCall:
    """One call to a method of `LLM`. It gathers pieces into whole answers, and shows progress.

    The gathering happens on whichever thread is stepping the engine.
    """

    def __init__(self, requests: Sequence[RequestState], task: str, use_tqdm: bool) -> None:
        self.request_ids = [request.request_id for request in requests]
        self.unread: list[Completion] = []  # the engine appends to this
        self.wake_up = threading.Event()  # set when the call is done, or its thread must step
        self._pieces: dict[str, list[Completion]] = {each: [] for each in self.request_ids}
        self._num_unfinished = len(requests)
        self._num_tokens = 0
        label = _PROGRESS_LABELS[task]
        disable = None if use_tqdm else True  # None shows the bar only on a terminal
        self._bar = tqdm(total=len(requests), desc=label, disable=disable, miniters=0)

    @property
    def is_done(self) -> bool:
        return self._num_unfinished == 0

    def collect_pieces(self) -> None:
        if not self.unread:
            return
        num_finished = 0
        for piece in self.unread:
            pieces = self._pieces[piece.request_id]
            pieces.append(piece)
            self._num_tokens += len(piece.token_ids)
            if piece.usage:  # only a request's last piece has it
                pieces[:] = [join(pieces)]
                num_finished += 1
        self.unread.clear()
        self._show_progress(num_finished)
        self._num_unfinished -= num_finished
        if self.is_done:
            self.wake_up.set()

    def answers(self) -> list[Completion]:
        """Returns the answers in the prompts' order. Raises if any request has failed."""
        answers = [pieces[0] for pieces in self._pieces.values()]
        errors = [(index, answer.error) for index, answer in enumerate(answers) if answer.error]
        if errors:
            index, error = errors[0]
            summary = f"{len(errors):,} of {len(answers):,} requests failed"
            raise GenerationError(error.reason, f"{summary}; prompt {index}: {error}", answers)
        return answers

    def close(self) -> None:
        self._bar.close()

    def _show_progress(self, num_finished: int) -> None:
        if self._bar.disable:
            return
        elapsed = self._bar.format_dict["elapsed"]
        if elapsed and self._num_tokens:
            self._bar.set_postfix_str(f"{self._num_tokens / elapsed:.0f} tokens/s", refresh=False)
        self._bar.update(num_finished)


def _one_per_prompt(name: str, given: object, num_prompts: int) -> list[Any]:
    """Repeats a single value for every prompt, or checks that a list has one value for each."""
    if not isinstance(given, list | tuple):
        return [given] * num_prompts
    if len(given) != num_prompts:
        message = f"there are {num_prompts} prompts and {len(given)} {name}"
        raise NanoserveError(Reason.INVALID_FIELD, message)
    return list(given)


@contextmanager
def _defer_ctrl_c() -> Iterator[list[int]]:
    """Raises KeyboardInterrupt only when the block ends, as it could corrupt a step in progress.

    The list that it gives gets an entry on Ctrl-C. A program's own handler is left in place.
    """
    interrupts: list[int] = []
    has_default_handler = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    should_defer = has_default_handler and threading.current_thread() is threading.main_thread()
    if should_defer:
        signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield interrupts
    finally:
        if should_defer:
            signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt
