"""Bans the tokens and n-grams that a request, or a model's generation_config.json, forbids."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from nanoserve.protos.worker_pb2 import Bans
from nanoserve.worker.device.transfers import to_device

# This pads short n-grams, and a short history. It is below every token id and error code.
_PADDING = -100


class TokenBans:
    """A Bans message as tensors. Applying it never makes the host wait."""

    def __init__(self, bans: Bans, device: torch.device) -> None:
        self._token_ids = to_device(list(bans.token_ids), torch.int64, device)
        self._first_token_ids = to_device(list(bans.first_token_ids), torch.int64, device)
        self._allowed_token_ids = to_device(list(bans.allowed_token_ids), torch.int64, device)
        self._no_repeat_ngram_size = bans.no_repeat_ngram_size

        # Each table, [n-grams, largest n], comes with whether its n-grams cover the prompt.
        self._ngram_tables: list[tuple[Tensor, bool]] = []
        for sequences, covers_prompt in (bans.sequences, True), (bans.answer_sequences, False):
            if sequences:
                ngrams = _left_padded([list(each.token_ids) for each in sequences])
                self._ngram_tables.append((to_device(ngrams, torch.int64, device), covers_prompt))
        self.needs_history = bool(self._ngram_tables or self._no_repeat_ngram_size)

    def apply(self, logits: Tensor, history: Tensor, num_prompt_tokens: int) -> None:
        """Sets the banned logits of one row, [vocabulary], to -inf.

        `history` is the sequence's tokens so far. Unless `needs_history`, only its length is read.
        """
        if len(self._allowed_token_ids):
            allowed_logits = logits[self._allowed_token_ids]
            logits.fill_(-torch.inf)
            logits[self._allowed_token_ids] = allowed_logits
        logits.index_fill_(0, self._token_ids, -torch.inf)
        if len(history) == num_prompt_tokens:
            logits.index_fill_(0, self._first_token_ids, -torch.inf)
        for ngrams, covers_prompt in self._ngram_tables:
            start = 0 if covers_prompt else num_prompt_tokens
            _ban_completions(logits, history[start:], ngrams)
        if 0 < self._no_repeat_ngram_size <= len(history):
            # After a failed sample the history holds a negative code, and the sequence is ending.
            token_ids = history.clamp(min=0).long()
            seen_ngrams = token_ids.unfold(0, self._no_repeat_ngram_size, 1)
            _ban_completions(logits, history, seen_ngrams)


def _left_padded(ngrams: list[list[int]]) -> list[list[int]]:
    width = max(map(len, ngrams))
    return [[_PADDING] * (width - len(ngram)) + ngram for ngram in ngrams]


def _ban_completions(logits: Tensor, history: Tensor, ngrams: Tensor) -> None:
    """Bans each token that would complete one of `ngrams`, [n-grams, n], after the history."""
    prefixes = ngrams[:, :-1]
    prefix_length = prefixes.shape[1]
    history_end = history[max(len(history) - prefix_length, 0) :]
    history_end = pad(history_end, (prefix_length - len(history_end), 0), value=_PADDING)
    prefix_matches = ((prefixes == history_end) | (prefixes == _PADDING)).all(dim=1)  # [n-grams]
    # Selecting the matching rows would make the host wait, so the other rows add 0 instead.
    logits.index_add_(0, ngrams[:, -1], torch.where(prefix_matches, -torch.inf, 0.0))
