"""One call to `LLM.generate` or `LLM.chat`, while it runs."""

import threading
from collections.abc import Sequence
from typing import Self

from tqdm.auto import tqdm

from nanoserve.common.api.completion import Completion, GenerationError, join
from nanoserve.router.text.request_state import Answer


class Call:
    """Gathers pieces into whole answers, on whichever thread is stepping the engine."""

    def __init__(self, prepared: Sequence[Answer], use_tqdm: bool) -> None:
        self.request_ids = [answer.request_id for answer in prepared]
        self.unread: list[Completion] = []  # the engine appends to it
        self.has_news = threading.Event()  # for the caller's thread: it is done, or it must step
        self._pieces: dict[str, list[Completion]] = {each: [] for each in self.request_ids}
        self._num_unfinished = len(prepared)
        self._num_tokens = 0
        self._bar = tqdm(total=len(prepared), desc="Generating", disable=not use_tqdm, miniters=0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bar.close()

    @property
    def is_done(self) -> bool:
        return self._num_unfinished == 0

    def read(self) -> None:
        if not self.unread:
            return
        num_finished = 0
        for piece in self.unread:
            own = self._pieces[piece.request_id]
            own.append(piece)
            self._num_tokens += len(piece.token_ids)
            if piece.usage:  # its last piece; they take far more memory apart
                own[:] = [join(own)]
                num_finished += 1
        self.unread.clear()
        self._show_progress(num_finished)
        self._num_unfinished -= num_finished
        if self.is_done:
            self.has_news.set()

    def answers(self) -> list[Completion]:
        answers = [pieces[0] for pieces in self._pieces.values()]
        errors = {index: each.error for index, each in enumerate(answers) if each.error}
        for index, error in errors.items():
            count = f"{len(errors):,} of {len(answers):,} requests failed"
            raise GenerationError(error.reason, f"{count}; prompt {index}: {error}", answers)
        return answers

    def _show_progress(self, num_finished: int) -> None:
        if self._bar.disable:
            return
        if elapsed := self._bar.format_dict["elapsed"]:
            self._bar.set_postfix_str(f"{self._num_tokens / elapsed:.0f} tokens/s", refresh=False)
        self._bar.update(num_finished)
