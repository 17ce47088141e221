"""Compiles grammars with llguidance, away from the steps, and caches them.

A sequence's matcher is a `deep_copy`, but all the copies of a grammar share its lexer, behind a
lock. The lexer adds states as masks need them, and never forgets a state or recovers from an error.
"""

import hashlib
import logging
import os
import sys
import threading
import time
from concurrent.futures import Future
from functools import partial

import tokenizers
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer

from nanoserve.common.cluster.protocol import compiled_grammar_bytes
from nanoserve.common.deep_stack import on_deep_stack
from nanoserve.common.errors import first_line
from nanoserve.protos.worker_pb2 import TextAssets
from nanoserve.worker.sampling.tenant_threads import TenantThreads

_END_TOKEN = "<|end of grammar|>"
_MAX_PARSER_ITEMS = 10_000  # Each optional property of a schema takes four.
_MAX_IDLE_BYTES = 32 << 20  # for the grammars that stay compiled although no sequence uses them
# A longer grammar is compiled in the background, where it holds up neither steps nor short ones.
_MAX_QUICK_LENGTH = 16 << 10
_BACKGROUND_NICENESS = 10
# If one of a grammar's masks has taken this long, its tokens may be as slow to consume.
_SLOW_MASK_SECONDS = 0.005
# llguidance does not tell a lexer's size. A mask that takes this long may have added states to it,
# which some regexes were seen to do at this rate.
_GROWING_MASK_SECONDS = 0.0005
_GROWTH_BYTES_PER_SECOND = 100 << 20

log = logging.getLogger(__name__)


class Grammar:
    """One tenant's grammar. Tenants share none, so that none can tell what another has sent."""

    def __init__(self, tenant: str, digest: bytes, length: int) -> None:
        self.tenant = tenant
        self.digest = digest
        self.num_bytes = compiled_grammar_bytes(length)  # an estimate, which grows with use
        self.is_quick_to_compile = length <= _MAX_QUICK_LENGTH
        self.requested_at = time.monotonic()
        # The matcher before any token, which sequences copy. It is None if there cannot be one.
        self.compiled: Future[LLMatcher | None] = Future()
        self.num_users = 0
        self.slowest_mask_seconds = 0.0
        self.has_failed = False
        self.late_work: set[object] = set()  # what background threads have yet to do with it

    @property
    def is_fast(self) -> bool:
        """Whether no mask has been slow, and no other thread can hold the lexer's lock for long."""
        return self.slowest_mask_seconds < _SLOW_MASK_SECONDS and not self.late_work

    def compute_bitmask(self, matcher: LLMatcher) -> bytes:
        started = time.thread_time()
        bitmask = matcher.compute_bitmask()
        seconds = time.thread_time() - started
        if seconds > _GROWING_MASK_SECONDS:
            self.slowest_mask_seconds = max(self.slowest_mask_seconds, seconds)
            self.num_bytes += int(seconds * _GROWTH_BYTES_PER_SECOND)
        if matcher.is_error() and "lexer" in matcher.get_error():
            self.has_failed = True
        return bitmask


class GrammarCompiler:
    """Keeps the grammars that are in use, and some that were. It outlives an epoch."""

    def __init__(self, assets: TextAssets) -> None:
        # Building this holds the GIL for a second or more, so it must not wait for first use.
        self._tokenizer = _llguidance_tokenizer(assets)
        self._quick_threads = TenantThreads("compile")
        self._background_threads = TenantThreads("compile-large")
        self._grammars: dict[tuple[str, bytes], Grammar] = {}  # by tenant and digest
        # The bytes of those without users, with the least recently used first.
        self._idle: dict[Grammar, int] = {}
        self._idle_bytes = 0
        self._per_thread = threading.local()

    def acquire(self, text: str, tenant: str) -> Grammar:
        """Returns a grammar, which may still be compiling. `release` must follow."""
        digest = hashlib.sha256(text.encode()).digest()
        grammar = self._grammars.get((tenant, digest))
        if grammar is None:
            grammar = self._grammars[tenant, digest] = Grammar(tenant, digest, len(text))
            is_quick = grammar.is_quick_to_compile
            threads = self._quick_threads if is_quick else self._background_threads
            threads.submit(tenant, partial(self._compile, grammar, text))
        elif grammar in self._idle:
            self._leave_idle(grammar)
        grammar.num_users += 1
        return grammar

    def release(self, grammar: Grammar) -> None:
        grammar.num_users -= 1
        if grammar.num_users:
            return
        is_never_compiled = grammar.compiled.cancel()  # This fails once compiling has begun.
        if is_never_compiled or grammar.has_failed or grammar.num_bytes > _MAX_IDLE_BYTES:
            del self._grammars[grammar.tenant, grammar.digest]
            return
        self._idle[grammar] = grammar.num_bytes
        self._idle_bytes += self._idle[grammar]
        while self._idle_bytes > _MAX_IDLE_BYTES:
            oldest = next(iter(self._idle))
            self._leave_idle(oldest)
            del self._grammars[oldest.tenant, oldest.digest]

    def consume(self, grammar: Grammar, matcher: LLMatcher, token_id: int) -> None:
        """Advances a matcher by a token. If that may be slow, other threads run meanwhile."""
        if grammar.is_fast:
            matcher.consume_token(token_id)
            return
        # llguidance releases the GIL only for several matchers, so one that does nothing is added.
        own = self._per_thread
        if not hasattr(own, "executor"):
            assert self._tokenizer is not None
            own.executor = LLExecutor(1)
            own.failed_matcher = LLMatcher(self._tokenizer, "", log_level=0)
        own.executor.consume_token_par([(matcher, token_id), (own.failed_matcher, token_id)])

    def token_bytes(self, token_id: int) -> bytes:
        assert self._tokenizer is not None
        return self._tokenizer.decode_bytes([token_id])

    def _leave_idle(self, grammar: Grammar) -> None:
        self._idle_bytes -= self._idle.pop(grammar)

    def _compile(self, grammar: Grammar, text: str) -> None:
        if not grammar.compiled.set_running_or_notify_cancel():
            return
        matcher = None
        try:
            if self._tokenizer is not None:
                is_urgent = grammar.is_quick_to_compile
                matcher = on_deep_stack(partial(_build_matcher, self._tokenizer, text, is_urgent))
                grammar.compute_bitmask(matcher)  # It remembers this mask, and so do its copies.
        finally:
            grammar.compiled.set_result(matcher)


def _build_matcher(tokenizer: LLTokenizer, text: str, is_urgent: bool) -> LLMatcher:
    """It needs a thread of its own, whose priority it may lower for good.

    No other work gets a low priority, because a thread that starves with the GIL stalls the steps.
    """
    # On other systems, a priority applies to the whole process.
    if not is_urgent and sys.platform == "linux":
        niceness = max(_BACKGROUND_NICENESS, os.nice(0))
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), niceness)
    limits = LLParserLimits(max_items_in_row=_MAX_PARSER_ITEMS, verbose_errors=False)
    return LLMatcher(tokenizer, text, log_level=0, limits=limits)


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
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # It panics on a very long token, and a panic is no Exception.
        log.warning("structured output is off, for this tokenizer: %s", first_line(error))
        return None
