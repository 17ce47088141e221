"""One sequence's tokens, and how far the workers have got with them."""

import hashlib
from array import array
from collections.abc import Hashable
from operator import attrgetter
from typing import NamedTuple

from nanoserve.common.cluster.protocol import NOT_FINITE, is_finite_row
from nanoserve.protos.scheduler_pb2 import Ending, Submission, Update
from nanoserve.protos.worker_pb2 import Admission, Capabilities, Logprobs, Variant
from nanoserve.scheduler_svc.bookkeeping import (
    QueuePlace,
    SequenceOptions,
    SequenceReport,
    tenant_of,
)

# This sorts sequences with the most urgent first.
by_sort_key = attrgetter("place.sort_key")
# A chat template opens the reply with at most this many tokens, which the next turn omits.
_REPLY_OPENING_TOKENS = 8


class AwaitedBlock(NamedTuple):
    """The last block of a shared prefix, and the run of the sequence that is computing it."""

    block_hash: bytes
    serial_number: int
    run_id: int


class Sequence:
    """One choice of a request, from the time it is queued until its last token.

    Its progress is two counts. It has `len(token_ids) + num_pending_tokens` tokens, and the KV of
    the first `num_scheduled` of them is computed or is in a step in flight. A step advances
    `num_scheduled`, and samples a new token when that count reaches the end.
    """

    def __init__(
        self,
        owner: Hashable,
        submission: Submission,
        tie_breaker: int,
        now: float,
        limits: Capabilities,
        token_ids: list[int],
    ) -> None:
        self.owner = owner  # the router that submitted it; an id is unique only within its owner
        self.id = submission.id
        self.serial_number = tie_breaker  # unique among all owners; workers know it by this
        self.tenant = tenant_of(submission)
        self.options = SequenceOptions(submission, is_pooled=limits.pooled_size > 0)
        self.has_grammar = False
        self.place = QueuePlace(submission, tie_breaker, now)
        prompt_logprobs = Logprobs() if submission.HasField("prompt_logprobs") else None
        self.report = SequenceReport(now, prompt_logprobs)

        self.token_ids = token_ids  # the prompt, then the accepted output
        # The variant is whatever else decides the KV: the LoRA adapter, and longrope's factors.
        self.variant = Variant()
        self.variant.CopyFrom(submission.variant)
        self.length_limit = self.options.max_length  # lower while longrope's short factors apply
        self._root_hash = b""  # the parent of the first block's hash
        self._block_hashes: list[bytes] = []
        self.awaited: AwaitedBlock | None = None  # what it last waited for in the queue
        self.choose_rope(limits.short_rope_length)

        # The rest describes one run, which lasts from an admission until the sequence ends or is
        # preempted. `run_id` changes then, which marks the run's steps in flight as stale.
        self.run_id = 0
        self.slot = -1  # its row in the workers' tables
        self.adapter_slot = 0
        self.is_admission_sent = False
        self.capacity = 0  # the length up to which it has blocks in every attention group
        self.num_cached_at_start = 0  # the tokens that came from the prefix cache
        self.work_passed_by = 0.0  # of the short prompts that have gone before its prefill
        self.num_scheduled = 0
        self.num_committed = 0  # those of num_scheduled that are not in a step in flight
        self.num_pending_tokens = 0  # tokens that steps in flight sample, with ids still unknown
        self.num_draft_model_tokens = 0  # tokens whose KV the draft model has

    def choose_rope(self, short_rope_length: int) -> None:
        """Picks longrope's short or long factors, and sets all that depends on the choice.

        The KV of every token depends on which factors are used. So a short sequence stops at
        `length_limit`, one token past the short length, and is then recomputed as a long one.
        Without longrope, `short_rope_length` is 0 and `length_limit` is the request's own limit.
        """
        variant = self.variant
        variant.uses_long_rope = 0 < short_rope_length < len(self.token_ids)
        self.length_limit = self.options.max_length
        if short_rope_length and not variant.uses_long_rope:
            self.length_limit = min(self.length_limit, short_rope_length + 1)
        self._reset_block_hashes()

    def _reset_block_hashes(self) -> None:
        """Starts the hash chain from a root that covers the variant and the cache salt."""
        variant = self.variant
        salt = f"{variant.uses_long_rope} {variant.adapter_digest} {self.options.cache_salt}"
        self._root_hash = hashlib.sha256(salt.encode()).digest()
        self._block_hashes = []

    def block_hash(self, index: int, block_size: int) -> bytes:
        """The chained hash of a full block. It covers the salt and every token up to its end."""
        hashes = self._block_hashes
        while len(hashes) <= index:
            parent = hashes[-1] if hashes else self._root_hash
            start = len(hashes) * block_size
            tokens = array("I", self.token_ids[start : start + block_size])
            hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return hashes[index]

    def copy_prompt_hashes(self, other: "Sequence", block_size: int) -> None:
        """Spares each of a request's choices the hashing of the same prompt."""
        num_blocks = self.options.num_prompt_tokens // block_size
        if num_blocks and self._root_hash == other._root_hash:
            other.block_hash(num_blocks - 1, block_size)
            self._block_hashes = other._block_hashes[:num_blocks]

    def blocks_before_reply(self, block_size: int) -> int:
        """The blocks of the prompt that a chat's next turn repeats, even if it drops the reply."""
        return max(self.options.num_prompt_tokens - _REPLY_OPENING_TOKENS, 0) // block_size

    @property
    def max_cached_tokens(self) -> int:
        """How many tokens may come from the prefix cache. The logits of the others are needed."""
        prompt_logprobs = self.report.prompt_logprobs
        if prompt_logprobs is None:
            return len(self.token_ids) - 1
        # A prompt logprob needs logits, so only positions that already have theirs may be skipped.
        return len(prompt_logprobs.logprobs)

    def prompt_logprob_positions(self, start: int, end: int) -> range:
        """The positions in `start:end` whose logits give a prompt logprob that is still missing."""
        if self.report.prompt_logprobs is None:
            return range(0)
        return range(max(start, self.max_cached_tokens), min(end, len(self.token_ids) - 1))

    @property
    def was_ever_admitted(self) -> bool:
        return self.report.first_admitted_at is not None

    def start_run(self, slot: int, num_cached_tokens: int, now: float) -> None:
        self.slot = slot
        self.awaited = None
        self.num_cached_at_start = num_cached_tokens
        self.work_passed_by = 0.0
        self.num_scheduled = num_cached_tokens
        self.num_committed = num_cached_tokens
        self.place.is_new = False
        if not self.was_ever_admitted:
            self.report.first_admitted_at = now
            self.report.num_cached_tokens = num_cached_tokens

    def end_run(self) -> None:
        self.run_id += 1
        self.slot = -1
        self.is_admission_sent = False
        self.num_scheduled = 0
        self.num_committed = 0
        self.num_pending_tokens = 0
        self.num_draft_model_tokens = 0

    def admission(self) -> Admission:
        """The message that introduces the sequence to the workers at the start of a run."""
        options = self.options
        return Admission(
            slot=self.slot,
            num_prompt_tokens=options.num_prompt_tokens,
            sampling=options.sampling,
            variant=self.variant,
            adapter_slot=self.adapter_slot,
            second_segment_start=options.second_segment_start,
            pooling_start=options.pooling_start,
            logits_processing_id=options.logits_processing_id,
            token_ids=self.token_ids if options.logits_processing_id else None,
            sequence_id=self.serial_number if options.logits_processing_id else 0,
        )

    def roll_back_rejected_drafts(self, num_drafts: int, num_accepted: int) -> None:
        """Forgets the KV of rejected drafts, and expects one more token for each accepted one."""
        self.num_scheduled -= num_drafts - num_accepted
        self.num_pending_tokens += num_accepted
        self.report.count_drafts(num_drafts, num_accepted)

    def append_token(self, token_id: int, logprobs: Logprobs | None, now: float) -> Update:
        """Takes a sampled token. Returns the router's update, which has an ending if it is over."""
        self.num_pending_tokens -= 1
        if token_id < 0:
            if token_id == NOT_FINITE:
                return Update(id=self.id, ending=Ending.ENDING_NOT_FINITE)
            return Update(id=self.id, ending=Ending.ENDING_GRAMMAR_FAILED)

        position = len(self.token_ids)
        self.token_ids.append(token_id)
        update = Update()  # Setting the fields takes half as long as passing them as keywords.
        update.id = self.id
        update.token_id = token_id
        update.position = position
        if token_id in self.options.stop_token_ids:
            update.ending = Ending.ENDING_STOP_TOKEN
        elif position + 1 == self.options.max_length:
            update.ending = Ending.ENDING_LENGTH
        if logprobs is not None:
            update.logprobs.CopyFrom(logprobs)
        if self.report.has_unsent_data:
            self.report.write_to(update, self.place.arrival, now)
        return update

    def progress(self) -> Update:
        """Returns the router's update for a step that computed only a part of the input."""
        update = Update(id=self.id, position=self.num_committed)
        self.report.write_progress_to(update, self.place.arrival)
        return update

    def end_with_pooled(self, row: bytes, now: float) -> Update:
        """Takes the prompt's embedding or score, and returns the router's only update."""
        if not is_finite_row(row):
            return Update(id=self.id, ending=Ending.ENDING_NOT_FINITE)
        update = Update(id=self.id, ending=Ending.ENDING_POOLED, pooled=row)
        self.report.write_to(update, self.place.arrival, now)
        return update
