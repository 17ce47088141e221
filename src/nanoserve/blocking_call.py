"""The state of one call to `LLM` while its caller waits: its answers, its progress and Ctrl-C."""

import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tqdm.auto import tqdm

from nanoserve.common.api.completion import Completion, join
from nanoserve.router.text.request_state import RequestState

UseTqdm = bool | Callable[..., Any]  # or what to call in place of tqdm, as in vLLM

_PROGRESS_LABELS = {"generate": "Generating", "embed": "Embedding", "rerank": "Reranking"}


class BlockingCall:
    """One call to a method of `LLM`. It gathers pieces into whole answers, and shows progress.

    The gathering happens on whichever thread is stepping the engine.
    """

    def __init__(self, requests: Sequence[RequestState], task: str, use_tqdm: UseTqdm) -> None:
        self.request_ids = [request.request_id for request in requests]
        self.unread: list[Completion] = []  # the engine appends to this
        self.wake_up = threading.Event()  # set when the call is done, or its thread must step
        self._pieces: dict[str, list[Completion]] = {each: [] for each in self.request_ids}
        self._num_unfinished = len(requests)
        self._num_tokens = 0
        label = _PROGRESS_LABELS[task]
        disable = None if use_tqdm else True  # None shows the bar only on a terminal
        make_bar = use_tqdm if callable(use_tqdm) else tqdm
        self._bar = make_bar(total=len(requests), desc=label, disable=disable, miniters=0)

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
        """Returns the answers in the requests' order, also those that failed."""
        return [pieces[0] for pieces in self._pieces.values()]

    def close(self) -> None:
        self._bar.close()

    def _show_progress(self, num_finished: int) -> None:
        if self._bar.disable:
            return
        elapsed = self._bar.format_dict["elapsed"]
        if elapsed and self._num_tokens:
            self._bar.set_postfix_str(f"{self._num_tokens / elapsed:.0f} tokens/s", refresh=False)
        self._bar.update(num_finished)


@contextmanager
def defer_ctrl_c() -> Iterator[list[int]]:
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
