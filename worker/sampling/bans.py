"""Keeps a sequence from the tokens that its model's generation_config.json forbids."""

from collections import defaultdict

import torch
from torch import Tensor

from nanoserve.protos.worker_pb2 import Bans
from nanoserve.worker.device.transfers import send_up


class TokenBans:
    """A Bans message as tensors. Applying it never makes the host wait for the device."""

    def __init__(self, bans: Bans, device: torch.device) -> None:
        self._always = send_up(list(bans.token_ids), torch.int64, device)
        self._at_first = send_up(list(bans.first_token_ids), torch.int64, device)
        self._ngram_size = bans.no_repeat_ngram_size
        by_length: defaultdict[int, list[list[int]]] = defaultdict(list)
        for sequence in bans.sequences:
            by_length[len(sequence.token_ids)].append(list(sequence.token_ids))
        self._ngram_tables = [send_up(rows, torch.int64, device) for rows in by_length.values()]
        self.needs_history = bool(self._ngram_tables or self._ngram_size)

    def apply(self, logits: Tensor, history: Tensor, is_first_token: bool) -> None:
        """`logits` is one row. `history` is the sequence so far, and is read if `needs_history`."""
        logits.index_fill_(0, self._always, -torch.inf)
        if is_first_token:
            logits.index_fill_(0, self._at_first, -torch.inf)
        for ngrams in self._ngram_tables:
            _ban_completions(logits, history, ngrams)
        if 0 < self._ngram_size <= len(history):
            # After a failed step the history holds a negative code, and the sequence is ending.
            token_ids = history.clamp(min=0).long()
            _ban_completions(logits, history, token_ids.unfold(0, self._ngram_size, 1))


def _ban_completions(logits: Tensor, history: Tensor, ngrams: Tensor) -> None:
    """Bans the last token of each row of `ngrams` whose other tokens end the history."""
    first = len(history) - (ngrams.shape[1] - 1)
    if first >= 0:
        is_completed = (ngrams[:, :-1] == history[first:]).all(dim=1)
        logits.index_add_(0, ngrams[:, -1], torch.where(is_completed, -torch.inf, 0.0))
