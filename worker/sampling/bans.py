"""Bans the tokens and the n-grams that a model's generation_config.json forbids."""

from collections import defaultdict

import torch
from torch import Tensor

from nanoserve.protos.worker_pb2 import Bans
from nanoserve.worker.device.transfers import to_device


class TokenBans:
    """One sequence's Bans message as tensors. Applying it never makes the host wait."""

    def __init__(self, bans: Bans, device: torch.device) -> None:
        self._token_ids = to_device(list(bans.token_ids), torch.int64, device)
        self._first_token_ids = to_device(list(bans.first_token_ids), torch.int64, device)
        self._no_repeat_ngram_size = bans.no_repeat_ngram_size

        ngrams_by_size: defaultdict[int, list[list[int]]] = defaultdict(list)
        for sequence in bans.sequences:
            ngrams_by_size[len(sequence.token_ids)].append(list(sequence.token_ids))
        # There is one table of [n-grams, n] for each n.
        self._ngram_tables = [
            to_device(ngrams, torch.int64, device) for ngrams in ngrams_by_size.values()
        ]
        self.needs_history = bool(self._ngram_tables or self._no_repeat_ngram_size)

    def apply(self, logits: Tensor, history: Tensor, is_first_token: bool) -> None:
        """Sets the banned logits of one row, [vocabulary], to -inf.

        `history` is the sequence's tokens so far. It is read only if `needs_history` is true.
        """
        logits.index_fill_(0, self._token_ids, -torch.inf)
        if is_first_token:
            logits.index_fill_(0, self._first_token_ids, -torch.inf)
        for ngrams in self._ngram_tables:
            _ban_completions(logits, history, ngrams)
        if 0 < self._no_repeat_ngram_size <= len(history):
            # After a failed sample the history holds a negative code, and the sequence is ending.
            token_ids = history.clamp(min=0).long()
            seen_ngrams = token_ids.unfold(0, self._no_repeat_ngram_size, 1)
            _ban_completions(logits, history, seen_ngrams)


def _ban_completions(logits: Tensor, history: Tensor, ngrams: Tensor) -> None:
    """Bans each token that would complete one of `ngrams`, [n-grams, n], after the history."""
    prefix_length = ngrams.shape[1] - 1
    if len(history) < prefix_length:
        return
    history_end = history[len(history) - prefix_length :]
    prefix_matches = (ngrams[:, :-1] == history_end).all(dim=1)  # [n-grams]
    # Selecting the matching rows would make the host wait, so the other rows add 0 instead.
    logits.index_add_(0, ngrams[:, -1], torch.where(prefix_matches, -torch.inf, 0.0))
