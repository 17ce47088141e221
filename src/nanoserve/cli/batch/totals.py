"""Counts a batch's lines and tokens, for the summary at its end."""

from dataclasses import dataclass

from nanoserve.cli.batch.records import Record, reply_of


@dataclass
class _TokenCounts:
    """The sum of some replies' `usage`."""

    prompt: int = 0
    completion: int = 0

    def add(self, usage: Record) -> None:
        self.prompt += usage.get("prompt_tokens", 0)
        self.completion += usage.get("completion_tokens", 0)

    def __str__(self) -> str:
        total = self.prompt + self.completion
        return f"{self.prompt:,} prompt + {self.completion:,} completion = {total:,}"


class BatchTotals:
    """Counts every record of the output, and separately those that this run made."""

    def __init__(self) -> None:
        self.num_lines = 0
        self.num_failed = 0
        self._num_kept = 0
        self._all_tokens = _TokenCounts()
        self._new_tokens = _TokenCounts()

    def add(self, record: Record, is_kept: bool) -> None:
        self.num_lines += 1
        reply = reply_of(record)
        if reply is None:
            self.num_failed += 1
            return
        usage = reply.get("usage") or {}
        self._all_tokens.add(usage)
        if is_kept:
            self._num_kept += 1
        else:
            self._new_tokens.add(usage)

    def summary(self, row_name: str) -> str:
        num_answered = self.num_lines - self._num_kept - self.num_failed
        lines = f"{num_answered:,} answered, {self._num_kept:,} kept, {self.num_failed:,} failed"
        tokens = str(self._all_tokens)
        if self._num_kept:
            tokens += f" (this run: {self._new_tokens})"
        plural = "" if self.num_lines == 1 else "s"
        return f"{self.num_lines:,} {row_name}{plural}: {lines}; tokens: {tokens}"
