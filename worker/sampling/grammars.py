"""Structured output: compiles grammars with llguidance, and masks the tokens that they forbid."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np
import tokenizers
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from numpy.typing import NDArray
from torch import Tensor

from nanoserve.common.cluster.protocol import GRAMMAR_FAILED, GRAMMAR_PENDING, num_accepted
from nanoserve.common.deep_stack import on_deep_stack
from nanoserve.common.errors import first_line
from nanoserve.kernels.interface import Kernels
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.device.transfers import PendingResult, StepOutput, to_device

_END_TOKEN = "<|end of grammar|>"
_COMPILER_THREADS = 4  # A huge schema takes seconds, and must not hold up the small ones.
_SPARE_CACHED_GRAMMARS = 64  # These stay compiled, on top of one for each running sequence.
_MAX_PARSER_ITEMS = 10_000  # Each optional property of a schema takes four.
_COMPILE_WAIT_SECONDS = 0.005  # A step waits this long for a grammar, and then goes on without it.

# A bit for each token of the vocabulary, lowest bit first. A set bit allows the token.
Bitmask = NDArray[np.uint8]

log = logging.getLogger(__name__)


class GrammarCompiler:
    """Compiles grammars on background threads, and caches the most recently used.

    `compile(grammar)` returns a future matcher, which is None if the tokenizer is not supported.
    """

    def __init__(self, assets: TextAssets, max_num_seqs: int) -> None:
        # Building this holds the GIL for a second or more, so it must not wait for first use.
        self._tokenizer = _llguidance_tokenizer(assets)
        self._threads = ThreadPoolExecutor(_COMPILER_THREADS)
        self.compile = lru_cache(max_num_seqs + _SPARE_CACHED_GRAMMARS)(self._start_compiling)

    def _start_compiling(self, grammar: str) -> Future[LLMatcher | None]:
        return self._threads.submit(self._build_matcher, grammar)

    def _build_matcher(self, grammar: str) -> LLMatcher | None:
        if self._tokenizer is None:
            return None
        limits = LLParserLimits(max_items_in_row=_MAX_PARSER_ITEMS, verbose_errors=False)
        build = partial(LLMatcher, self._tokenizer, grammar, log_level=0, limits=limits)
        return on_deep_stack(build)


class GrammarState:
    """Tracks how far one sequence's output has advanced through its grammar."""

    def __init__(
        self,
        compiled: Future[LLMatcher | None],
        output_token_ids: Sequence[int],
        stop_token_ids: Sequence[int],
    ) -> None:
        self.compiled = compiled
        self._unconsumed_token_ids = list(output_token_ids)
        self._stop_token_ids = stop_token_ids
        self._matcher: LLMatcher | None = None

    def append_tokens(self, token_ids: Sequence[int]) -> None:
        self._unconsumed_token_ids += token_ids

    def next_bitmasks(self, vocab_size: int, draft_token_ids: Sequence[int]) -> list[Bitmask | int]:
        """Returns a bitmask for the next sample, and one for the sample after each draft token.

        Where no token can be sampled, GRAMMAR_PENDING or GRAMMAR_FAILED stands for the bitmask. The
        list ends at a draft token that the grammar forbids, as later samples will be discarded.
        """
        if not self.compiled.done():
            return [GRAMMAR_PENDING]
        initial_matcher = self.compiled.result()
        has_failed_sample = min(self._unconsumed_token_ids, default=0) < 0
        if initial_matcher is None or has_failed_sample:
            return [GRAMMAR_FAILED]

        if self._matcher is None:
            self._matcher = initial_matcher.deep_copy()  # Other sequences share the original.
        self._matcher.consume_tokens(self._unconsumed_token_ids)
        self._unconsumed_token_ids = []
        bitmasks = [self._compute_bitmask(self._matcher, vocab_size)]
        if not draft_token_ids:
            return bitmasks

        # Draft tokens may be rejected, so they advance only a copy of the matcher.
        lookahead = self._matcher.deep_copy()
        for token_id in draft_token_ids:
            bitmask = bitmasks[-1]
            if isinstance(bitmask, int) or not _is_allowed(bitmask, token_id):
                break
            lookahead.consume_token(token_id)
            bitmasks.append(self._compute_bitmask(lookahead, vocab_size))
        return bitmasks

    def _compute_bitmask(self, matcher: LLMatcher, vocab_size: int) -> Bitmask | int:
        bitmask = np.frombuffer(matcher.compute_bitmask(), np.uint8).copy()
        if matcher.is_error():
            return GRAMMAR_FAILED
        if matcher.is_accepting():
            for token_id in self._stop_token_ids:
                bitmask[token_id // 8] |= 1 << (token_id % 8)
        # llguidance's vocabulary is larger than the model's, so the bits past the end are dropped.
        bitmask[vocab_size // 8] &= (1 << (vocab_size % 8)) - 1
        bitmask = bitmask[: math.ceil(vocab_size / 8)]
        return bitmask if bitmask.any() else GRAMMAR_FAILED


class GrammarSamples(NamedTuple):
    """The samples of one sequence with a grammar: the first, and one after each draft token."""

    grammar: GrammarState
    first_index: int  # among the step's samples
    draft_token_ids: list[int]


class GrammarMasker:
    """Masks each step's logits, and advances the grammars by the tokens that were sampled.

    The matchers run on the host, so a step with a grammar waits for the tokens of the last one.
    """

    def __init__(self, kernels: Kernels) -> None:
        self._kernels = kernels
        self._sequences: list[GrammarSamples] = []  # in the current step
        self._error_codes: dict[int, int] = {}  # in the current step, by the index of the sample
        # The last step that had grammars, until the grammars have been given its tokens.
        self._unread_step: tuple[PendingResult, list[GrammarSamples]] | None = None

    def apply(self, logits: Tensor, sequences: list[GrammarSamples]) -> None:
        """Sets the forbidden logits to -inf. `record_sampled` must follow after sampling."""
        self._sequences = sequences
        self._error_codes = {}
        if not sequences:
            return
        self._advance_grammars()
        wait([each.grammar.compiled for each in sequences], _COMPILE_WAIT_SECONDS)

        vocab_size = logits.shape[1]
        indices = []
        bitmasks = []
        for sequence in sequences:
            results = sequence.grammar.next_bitmasks(vocab_size, sequence.draft_token_ids)
            for index, result in enumerate(results, start=sequence.first_index):
                if isinstance(result, int):
                    self._error_codes[index] = result
                else:
                    indices.append(index)
                    bitmasks.append(result)
        if indices:
            device = self._kernels.device
            allowed = to_device(bitmasks, torch.uint8, device)  # [rows, ceil(vocabulary / 8)]
            self._kernels.apply_token_bitmask(
                logits, to_device(indices, torch.int64, device), allowed
            )

    def record_sampled(self, token_ids: Tensor) -> None:
        """Writes error codes over the samples that had no bitmask, and downloads the tokens."""
        if self._error_codes:
            pairs = list(self._error_codes.items())
            indices, codes = to_device(pairs, torch.int32, self._kernels.device).T
            token_ids[indices] = codes
        if self._sequences:
            self._unread_step = PendingResult(StepOutput(token_ids)), self._sequences

    def _advance_grammars(self) -> None:
        """Gives each grammar its sequence's accepted draft tokens, and the token after them."""
        if self._unread_step is None:
            return
        pending, sequences = self._unread_step
        self._unread_step = None
        token_ids = pending.wait().token_ids
        for grammar, first_index, draft_token_ids in sequences:
            sampled = token_ids[first_index : first_index + len(draft_token_ids) + 1]
            num_kept = num_accepted(draft_token_ids, sampled) + 1
            grammar.append_tokens(sampled[:num_kept])


def _is_allowed(bitmask: Bitmask, token_id: int) -> bool:
    return bool(bitmask[token_id // 8] & (1 << (token_id % 8)))


def _llguidance_tokenizer(assets: TextAssets) -> LLTokenizer | None:
    """Converts the model's tokenizer, or returns None if llguidance does not support it.

    llguidance wants one end token, but each request has its own stop tokens. So it gets an added
    token that is never sampled, and `GrammarState` allows the stop tokens itself.
    """
    try:
        tokenizer = tokenizers.Tokenizer.from_str(assets.tokenizer_json)
        tokenizer.add_special_tokens([_END_TOKEN])
        end_token_id = tokenizer.get_vocab()[_END_TOKEN]
        vocab_size = max(assets.vocab_size, end_token_id) + 1
        return LLTokenizer(tokenizer.to_str(), n_vocab=vocab_size, eos_token=end_token_id)
    except Exception as error:  # The libraries raise nothing narrower.
        log.warning("structured output is off, for this tokenizer: %s", first_line(error))
        return None
