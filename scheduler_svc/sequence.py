"""One request's tokens, and how far the workers have got with them."""

import hashlib
from array import array
from collections import Counter
from collections.abc import Hashable

from nanoserve.common.cluster.protocol import NOT_FINITE
from nanoserve.protos.scheduler_pb2 import Ending, Submission, Update
from nanoserve.protos.worker_pb2 import Admission, Logprobs, Variant

Rank = tuple[tuple[float, ...], float, int]  # the policy's key, the arrival, and a tie breaker


class Sequence:
    """A submission, as the scheduler follows it from the queue to its last token."""

    def __init__(
        self,
        owner: Hashable,
        submission: Submission,
        number: int,
        now: float,
        short_rope_length: int = 0,
    ) -> None:
        self.owner = owner
        self.id = submission.id
        self.priority, self.arrival = submission.priority, now - submission.age_seconds
        self.rank: Rank = (), self.arrival, number
        target = submission.first_token_seconds
        self.first_token_due = self.arrival + target if target else None
        self.is_new = not submission.is_retry  # until work is spent on it
        # A call is refused as a whole, through its first sequence, and never once it has begun.
        is_resumed = len(submission.token_ids) > submission.num_prompt_tokens
        self._may_be_refused = not (submission.is_sibling or is_resumed)
        self.token_ids = list(submission.token_ids)  # the prompt, then the accepted output
        self.num_prompt_tokens = submission.num_prompt_tokens
        self.max_length = submission.max_length
        self.stop_token_ids = frozenset(submission.stop_token_ids)
        self.sampling = submission.sampling
        self.logits_processing = (
            submission.logits_processing if submission.HasField("logits_processing") else None
        )
        self.logprobs = submission.logprobs if submission.HasField("logprobs") else None
        self.prompt_logprobs = submission.prompt_logprobs
        # Gathered here until the first token takes them along.
        self.prompt_scores = Logprobs() if submission.HasField("prompt_logprobs") else None
        self.is_scored = self.logprobs is not None or self.prompt_scores is not None
        self.num_cached_tokens: int | None = None  # as of the first admission
        self.milestones = [now]  # when it came, was first admitted, and drew its first token
        self.counts: Counter[str] = Counter()  # since its last token, as fields of an Update
        self.trace_context = submission.trace_context
        self.variant = Variant()
        self.variant.CopyFrom(submission.variant)
        self._cache_salt = submission.cache_salt
        self._short_rope_length = short_rope_length
        self.choose_rope()

        # These describe the current turn on the workers, and start over with the next.
        self.turn = 0
        self.slot = -1
        self.adapter_slot = 0
        self.block_table: list[int] = []
        self.num_told_blocks = 0  # that the workers know of
        self.num_drafted = 0  # tokens whose KV the draft model has
        self.num_scheduled = 0  # tokens whose KV is computed, or in flight
        self.num_pending_tokens = 0  # tokens drawn by steps in flight, and not yet seen here

    def choose_rope(self) -> None:
        """Under longrope, the KV of all its tokens depends on whether the sequence is long.

        So a short one stops at `length_limit`, one token past the short length, and starts over.
        """
        short_length = self._short_rope_length
        self.variant.is_long = 0 < short_length < len(self.token_ids)
        self.length_limit = self.max_length
        if short_length and not self.variant.is_long:
            self.length_limit = min(self.max_length, short_length + 1)
        salt = f"{self.variant.is_long} {self.variant.adapter_digest} {self._cache_salt}"
        self._salt = hashlib.sha256(salt.encode()).digest()
        self._hashes: list[bytes] = []

    @property
    def is_first_turn(self) -> bool:
        return self.num_cached_tokens is None

    @property
    def may_be_refused(self) -> bool:
        return self.is_new and self._may_be_refused

    @property
    def num_reusable(self) -> int:
        """Tokens that may come from the cache. The logits of the rest are needed."""
        if self.prompt_scores is None:
            return len(self.token_ids) - 1
        return len(self.prompt_scores.logprobs)

    def to_score(self, start: int, end: int) -> range:
        """The positions among these whose logits score a token of the prompt."""
        if self.prompt_scores is None:
            return range(0)
        return range(max(start, self.num_reusable), min(end, len(self.token_ids) - 1))

    def admission(self) -> Admission:
        return Admission(
            slot=self.slot,
            num_prompt_tokens=self.num_prompt_tokens,
            sampling=self.sampling,
            variant=self.variant,
            adapter_slot=self.adapter_slot,
            logits_processing=self.logits_processing,
            token_ids=self.token_ids if self.logits_processing else None,
            stop_token_ids=self.stop_token_ids if self.logits_processing else None,
        )

    def begin_turn(self, slot: int, num_cached: int, now: float) -> None:
        self.slot, self.num_scheduled, self.is_new = slot, num_cached, False
        if self.is_first_turn:
            self.num_cached_tokens = min(num_cached, self.num_prompt_tokens)
            self.milestones.append(now)

    def end_turn(self) -> None:
        self.turn += 1
        self.slot = -1
        self.num_scheduled = self.num_pending_tokens = self.num_told_blocks = self.num_drafted = 0

    def settle(self, num_drafts: int, num_accepted: int) -> None:
        """Each accepted draft brings a drawn token; the KV of the others is void."""
        self.num_scheduled -= num_drafts - num_accepted
        self.num_pending_tokens += num_accepted
        # The draft model has read every draft but the last.
        self.num_drafted = self.num_scheduled - (num_accepted == num_drafts)
        self.counts.update(num_drafts=num_drafts, num_accepted_drafts=num_accepted)

    def accept(self, token_id: int, score: Logprobs | None, now: float) -> tuple[Update, bool]:
        """Takes a drawn token. Returns the news for the router, and whether that is the end."""
        position, ending = len(self.token_ids), None
        self.num_pending_tokens -= 1
        if token_id < 0:
            is_numeric = token_id == NOT_FINITE
            ending = Ending.ENDING_NOT_FINITE if is_numeric else Ending.ENDING_GRAMMAR_FAILED
            return Update(id=self.id, ending=ending), True
        self.token_ids.append(token_id)
        update = Update(id=self.id, token_id=token_id, position=position)
        if token_id in self.stop_token_ids:
            update.ending = ending = Ending.ENDING_STOP_TOKEN
        elif position + 1 == self.max_length:
            update.ending = ending = Ending.ENDING_LENGTH
        if score is not None or self.counts or len(self.milestones) == 2:
            self._add_details(update, score, now)
        return update, ending is not None

    def _add_details(self, update: Update, score: Logprobs | None, now: float) -> None:
        if score is not None:
            update.logprobs.CopyFrom(score)
        while self.counts:
            setattr(update, *self.counts.popitem())
        if len(self.milestones) == 2:
            self.milestones.append(now)
            update.queue_seconds = self.milestones[1] - self.arrival
            update.num_cached_tokens = self.num_cached_tokens or 0
            if self.prompt_scores is not None:
                update.prompt_logprobs.CopyFrom(self.prompt_scores)
                self.prompt_scores = None

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Covers the salt, and every token up to the end of the block, which must be full."""
        while (done := len(self._hashes)) <= index:
            parent = self._hashes[-1] if done else self._salt
            tokens = array("I", self.token_ids[done * block_size : (done + 1) * block_size])
            self._hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return self._hashes[index]
