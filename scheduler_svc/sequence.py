"""One request's tokens, and how far the workers have got with them."""

import hashlib
from array import array
from collections.abc import Hashable

from nanoserve.common.terms import NOT_FINITE
from nanoserve.protos.scheduler_pb2 import Ending, Submission, Update
from nanoserve.protos.worker_pb2 import Admission, Scores

LAST_DRAWN = -1  # in a plan: the token that the workers drew last for this sequence


class Sequence:
    def __init__(
        self, owner: Hashable, submission: Submission, rank: tuple[int, float, int], now: float
    ) -> None:
        self.owner = owner
        self.id = submission.id
        self.rank = rank  # in the queue: priority, arrival time, and a number that breaks ties
        self.token_ids = list(submission.token_ids)  # the prompt, then the accepted output
        self.num_prompt_tokens = submission.num_prompt_tokens
        self.max_length = submission.max_length
        self.stop_token_ids = frozenset(submission.stop_token_ids)
        self.sampling = submission.sampling
        self.shaping = submission.shaping if submission.HasField("shaping") else None
        self.logprobs = submission.logprobs if submission.HasField("logprobs") else None
        self.prompt_logprobs = submission.prompt_logprobs
        # Gathered here until the first token takes them along.
        self.prompt_scores = Scores() if submission.HasField("prompt_logprobs") else None
        self.num_cached_tokens: int | None = None  # as of the first admission
        self.milestones = [now]  # when it came, was first admitted, and drew its first token
        self.num_preemptions = 0  # since its last token
        self.trace_context = submission.trace_context
        self.variant = variant = submission.variant
        salt = f"{variant.is_long} {variant.adapter_digest} {submission.cache_salt}"
        self._salt = hashlib.sha256(salt.encode()).digest()
        self._hashes: list[bytes] = []

        # These describe the current turn on the workers, and start over with the next.
        self.turn = 0
        self.slot = -1
        self.adapter_slot = 0
        self.block_table: list[int] = []
        self.num_scheduled = 0  # tokens whose KV is computed, or in flight
        self.num_drawing = 0  # tokens drawn by steps in flight, and not yet seen here

    @property
    def num_behind(self) -> int:
        """Tokens that could be computed now. The very last token never needs its KV."""
        known = len(self.token_ids) + self.num_drawing
        return known - self.num_scheduled if known < self.max_length else 0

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
            shaping=self.shaping,
            token_ids=self.token_ids if self.shaping else None,
            stop_token_ids=self.stop_token_ids if self.shaping else None,
        )

    def advance(self, count: int) -> tuple[list[int], bool]:
        """Schedules the next tokens. Returns them, and whether a draw follows."""
        draws = count == self.num_behind
        start = self.num_scheduled
        self.num_scheduled += count
        self.num_drawing += draws
        return self.token_ids[start : start + count] or [LAST_DRAWN], draws

    def update(self, token_id: int, score: Scores | None, now: float) -> Update:
        """Accepts a drawn token, and gives the news for the router."""
        update = Update(
            id=self.id,
            token_id=None if token_id < 0 else token_id,
            score=score,
            position=len(self.token_ids),
            ending=self._accept(token_id),
            num_preemptions=self.num_preemptions,
        )
        self.num_preemptions = 0
        if len(self.milestones) == 2:
            self.milestones.append(now)
            update.queue_seconds = self.milestones[1] - self.rank[1]
            update.num_cached_tokens = self.num_cached_tokens or 0
            if self.prompt_scores is not None:
                update.prompt_scores.CopyFrom(self.prompt_scores)
                self.prompt_scores = None
        return update

    def _accept(self, token_id: int) -> Ending.ValueType:
        self.num_drawing -= 1
        if token_id < 0:
            is_numeric = token_id == NOT_FINITE
            return Ending.ENDING_NOT_FINITE if is_numeric else Ending.ENDING_GRAMMAR_FAILED
        self.token_ids.append(token_id)
        if token_id in self.stop_token_ids:
            return Ending.ENDING_STOP_TOKEN
        if len(self.token_ids) == self.max_length:
            return Ending.ENDING_LENGTH
        return Ending.ENDING_UNSPECIFIED

    def end_turn(self) -> None:
        self.turn += 1
        self.slot = -1
        self.num_scheduled = self.num_drawing = 0

    def block_hash(self, index: int, block_size: int) -> bytes:
        """Covers the salt, and every token up to the end of the block, which must be full."""
        while (done := len(self._hashes)) <= index:
            parent = self._hashes[-1] if done else self._salt
            tokens = array("I", self.token_ids[done * block_size : (done + 1) * block_size])
            self._hashes.append(hashlib.sha256(parent + tokens.tobytes()).digest())
        return self._hashes[index]
