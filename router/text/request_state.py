"""A request while it runs. It makes Submissions for a scheduler, and Completions for the caller."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from nanoserve.common.api.completion import Completion, Usage
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.protos.scheduler_pb2 import Share, Submission
from nanoserve.protos.worker_pb2 import LogitsProcessing, Sampling, Variant
from nanoserve.router.text.adapter_copies import AdapterCopy
from nanoserve.router.text.choice_state import ChoiceState

# The seeds of a request's choices lie this far apart, so that requests with neighbouring seeds
# have no choice in common.
_SEED_STRIDE = 0x9E3779B97F4A7C15


@dataclass(eq=False, kw_only=True)
class RequestState:
    """A tokenized request and its `n` choices, each of which runs as a sequence of its own."""

    request_id: str
    fingerprint: str  # of the model that answers, with its adapter
    params: SamplingParams  # with the model's defaults filled in
    prompt_token_ids: Sequence[int]
    num_dropped_messages: int = 0  # those that were cut from a chat to make it fit
    adapter_copy: AdapterCopy | None = None  # it exists for as long as a request refers to it

    # These become the Submission fields of the same names.
    max_length: int
    stop_token_ids: Sequence[int] = ()
    sampling: Sampling
    logits_processing: LogitsProcessing | None = None  # a Submission has only its id
    variant: Variant
    cache_salt: str
    priority: int
    first_token_seconds: float = 0
    second_segment_start: int = 0
    pooling_start: int = 0

    choices: list[ChoiceState] = field(default_factory=list)
    is_finished: bool = False  # its last piece has been taken

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.prompt_token_ids)
        self._is_first_take = True
        # A message holds the prompt far more compactly than Python's integers do, and copying it
        # into each Submission then takes next to no time on the event loop.
        self._packed_prompt = Submission(token_ids=self.prompt_token_ids)
        self.prompt_token_ids = self._packed_prompt.token_ids

    @property
    def unfinished_choices(self) -> list[ChoiceState]:
        return [choice for choice in self.choices if not choice.finish_reason]

    @property
    def usage(self) -> Usage:
        return Usage(
            prompt_tokens=self.num_prompt_tokens,
            completion_tokens=sum(len(choice.output_token_ids) for choice in self.choices),
            cached_tokens=self.choices[0].num_cached_tokens or 0,
        )

    def build_submission(
        self,
        choice: ChoiceState,
        *,
        attempt_id: int,
        max_length: int | None = None,
        is_later_in_call: bool = False,
        same_prompt_as: int | None = None,
        is_retry: bool = False,
        is_suspect: bool = False,
        age_seconds: float = 0,
        timeout_seconds: float | None = None,
        trace_context: Mapping[str, str] | None = None,
        share: Share | None = None,
        wants_progress: bool = False,
    ) -> Submission:
        """Returns the message that runs a choice on a scheduler, from its current token on.

        Every attempt is built here, and nothing changes a Submission afterwards. The keywords
        are the fields that differ between attempts, and scheduler.proto describes them.
        """
        submission = Submission(
            id=attempt_id,
            num_prompt_tokens=self.num_prompt_tokens,
            max_length=max_length or self.max_length,
            stop_token_ids=self.stop_token_ids,
            sampling=self.sampling,
            logits_processing_id=self.logits_processing.id if self.logits_processing else b"",
            logprobs=self.params.logprobs,
            prompt_logprobs=self.params.prompt_logprobs if choice.needs_prompt_logprobs else None,
            variant=self.variant,
            cache_salt=self.cache_salt,
            priority=self.priority,
            first_token_seconds=self.first_token_seconds,
            second_segment_start=self.second_segment_start,
            pooling_start=self.pooling_start,
            is_later_in_call=is_later_in_call,
            same_prompt_as=same_prompt_as,
            is_retry=is_retry,
            is_suspect=is_suspect,
            age_seconds=age_seconds,
            timeout_seconds=timeout_seconds,
            trace_context=trace_context,
            share=share,
            wants_progress=wants_progress,
        )
        submission.MergeFrom(self._packed_prompt)
        submission.token_ids.extend(choice.output_token_ids)
        submission.sampling.seed = _wrap_to_int64(self.sampling.seed + choice.index * _SEED_STRIDE)
        return submission

    def take(self) -> list[Completion]:
        """Returns a piece for each choice that has something new since the last call.

        If a choice has failed, its piece comes last and ends the whole request.
        """
        if self.is_finished:
            return []
        updated = []
        failed = None
        for choice in self.choices:
            if choice.error:
                failed = failed or choice
            elif choice.has_output:
                updated.append(choice)
        if failed:
            updated.append(failed)
        elif not updated or self.choices[0].needs_prompt_logprobs:
            # The request's first piece must bring the prompt's logprobs, so it waits for them.
            return []

        pieces = [choice.take(self.fingerprint) for choice in updated]
        if self._is_first_take:
            self._is_first_take = False
            pieces[0] = replace(
                pieces[0],
                prompt_logprobs=self.choices[0].prompt_logprobs,
                dropped_messages=self.num_dropped_messages,
            )
        if pieces[-1].finish_reason and (failed or not self.unfinished_choices):
            self.is_finished = True
            pieces[-1] = replace(pieces[-1], usage=self.usage, error=updated[-1].error)
        return pieces


def _wrap_to_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def cache_salt_of(tenant: str, client_salt: str, shares_cache: bool) -> str:
    """Only requests with equal salts share cached blocks, so a random one turns the sharing off."""
    return f"{tenant}:{client_salt if shares_cache else uuid.uuid4().hex}"


def check_same_model(name: str, fingerprint: str, expected: str) -> None:
    """Refuses a request that expects another fingerprint. The error calls the model `name`."""
    if expected not in ("", fingerprint):
        message = f"the model has changed: {name} is now {fingerprint}, and not {quote(expected)}"
        raise NanoserveError(Reason.MODEL_CHANGED, message, field="fingerprint")
