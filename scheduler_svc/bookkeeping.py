"""What the scheduler records about a sequence besides its tokens and blocks."""

from copy import copy
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from nanoserve.protos.scheduler_pb2 import Submission, Update
from nanoserve.protos.worker_pb2 import Logprobs

# A call's sequences share one set, which can take 64 KiB.
_shared_set = lru_cache(16)(frozenset[int])
# The sequences that outrank other tenants' are scheduled as one more tenant, of unlimited weight.
OUTRANKING = "outranking"


def tenant_of(submission: Submission) -> str:
    """The tenant whose share a sequence runs in. The prefix keeps a name from being OUTRANKING."""
    share = submission.share
    return OUTRANKING if share.may_outrank and submission.priority < 0 else f"key {share.tenant}"


class SequenceOptions:
    """What the request asked for. None of it changes while the sequence lives."""

    def __init__(self, submission: Submission, is_pooled: bool) -> None:
        self.num_prompt_tokens = submission.num_prompt_tokens
        # This counts the prompt. A pooled result is scheduled like an answer of one token.
        self.max_length = len(submission.token_ids) + 1 if is_pooled else submission.max_length
        self.stop_token_ids = _shared_set(tuple(submission.stop_token_ids))
        # A part of a message keeps all of it in memory, other requests included, so it is copied.
        self.sampling = copy(submission.sampling)
        self.logits_processing_id = submission.logits_processing_id
        # How many of the likeliest tokens go with each logprob of the output, and of the prompt.
        # The first is None if the output's logprobs are not wanted at all.
        self.num_top_logprobs = submission.logprobs if submission.HasField("logprobs") else None
        self.num_top_prompt_logprobs = submission.prompt_logprobs
        self.wants_any_logprobs = submission.HasField("logprobs") or submission.HasField(
            "prompt_logprobs"
        )
        self.second_segment_start = submission.second_segment_start
        self.pooling_start = submission.pooling_start
        self.cache_salt = submission.cache_salt
        self.trace_context = dict(submission.trace_context)
        self.wants_progress = submission.wants_progress


class SortKey(NamedTuple):
    """The order of a tenant's sequences, waiting or running. The lowest is the most urgent."""

    policy_key: tuple[float, ...]
    arrival: float
    tie_breaker: int


class QueuePlace:
    """What decides a sequence's place in the queue, and whether it may be turned away."""

    def __init__(self, submission: Submission, tie_breaker: int, now: float) -> None:
        self.priority = submission.priority
        self.arrival = now - submission.age_seconds  # when the request reached its router
        self.first_token_due: float | None = None
        if submission.first_token_seconds:
            self.first_token_due = self.arrival + submission.first_token_seconds
        # WaitingQueue fills in the policy's key whenever the sequence enters the queue.
        self.sort_key = SortKey((), self.arrival, tie_breaker)

        # A sequence is new until work is spent on it, here or in an earlier attempt.
        self.is_new = not submission.is_retry
        self._is_later_in_call = submission.is_later_in_call
        self._is_resumed = len(submission.token_ids) > submission.num_prompt_tokens

    @property
    def may_be_refused(self) -> bool:
        """A call is refused as a whole, through its first sequence, and never once it has begun.

        A call is one API call to a router, with all its prompts and choices.
        """
        return self.is_new and not self._is_later_in_call and not self._is_resumed


@dataclass(slots=True)
class SequenceReport:
    """A sequence's statistics and prompt logprobs, which go to the router along with its tokens."""

    submitted_at: float
    # The prompt's logprobs gather here, chunk by chunk. This is None if the request does not want
    # them, and after they have gone out with the first token.
    prompt_logprobs: Logprobs | None
    first_admitted_at: float | None = None
    first_token_at: float | None = None
    num_cached_tokens: int | None = None  # the tokens found cached at the first admission

    # These are counts since the previous Update. `write_to` resets them.
    num_preemptions: int = 0
    num_drafts: int = 0
    num_accepted_drafts: int = 0
    # Most tokens have nothing to report, and this flag lets them skip `write_to`.
    has_unsent_data: bool = True

    def count_preemption(self) -> None:
        self.num_preemptions += 1
        self.has_unsent_data = True

    def count_drafts(self, num_drafts: int, num_accepted: int) -> None:
        self.num_drafts += num_drafts
        self.num_accepted_drafts += num_accepted
        self.has_unsent_data = True

    def write_progress_to(self, update: Update, arrival: float) -> None:
        """Writes what the router needs to bill and explain a sequence that never gets a token."""
        assert self.first_admitted_at is not None
        assert self.num_cached_tokens is not None
        update.queue_seconds = self.first_admitted_at - arrival
        update.num_cached_tokens = self.num_cached_tokens
        update.num_preemptions = self.num_preemptions
        self.num_preemptions = 0

    def write_to(self, update: Update, arrival: float, now: float) -> None:
        """Moves all that has not been sent yet into the update of a new token."""
        update.num_preemptions = self.num_preemptions
        update.num_drafts = self.num_drafts
        update.num_accepted_drafts = self.num_accepted_drafts
        self.num_preemptions = 0
        self.num_drafts = 0
        self.num_accepted_drafts = 0
        self.has_unsent_data = False

        is_first_token = self.first_token_at is None
        if is_first_token:
            assert self.first_admitted_at is not None
            assert self.num_cached_tokens is not None
            self.first_token_at = now
            update.queue_seconds = self.first_admitted_at - arrival
            update.num_cached_tokens = self.num_cached_tokens
            if self.prompt_logprobs is not None:
                update.prompt_logprobs.CopyFrom(self.prompt_logprobs)
                self.prompt_logprobs = None
