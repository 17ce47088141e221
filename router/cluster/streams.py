"""What the dispatcher keeps about a call, and about where each of its choices runs."""

import asyncio
from dataclasses import dataclass, field

from nanoserve.common.cluster.protocol import numerics_key
from nanoserve.protos.worker_pb2 import Capabilities
from nanoserve.router.call_record import CallRecord
from nanoserve.router.cluster.placement import Affinity
from nanoserve.router.cluster.scheduler_link import SchedulerLink
from nanoserve.router.cluster.versions import ServedModel
from nanoserve.router.keys.tenant import Tenant
from nanoserve.router.text.choice_state import ChoiceState
from nanoserve.router.text.request_state import RequestState


@dataclass(eq=False)
class InputSpan:
    """Positions of a sequence that its caller sent. Those before `start` have been billed."""

    start: int
    end: int

    def bill_up_to(self, position: int) -> int:
        """Returns how many positions before this one were still unbilled."""
        num_tokens = max(min(position, self.end) - self.start, 0)
        self.start += num_tokens
        return num_tokens


@dataclass(eq=False)
class ModelCall:
    """The requests of one gRPC or HTTP call, one for each prompt. They all run on one model."""

    record: CallRecord
    model: ServedModel
    # A call that names a fingerprint, or that resumes an answer, must not move to another model.
    is_pinned: bool
    requests: list[RequestState] = field(default_factory=list)
    affinities: list[Affinity] = field(default_factory=list)  # one for each request
    is_paid: bool = False  # it resumes a stream, and has the receipt for its input

    # The dispatcher sets the rest while the call runs.
    streams: list["ChoiceStream"] = field(default_factory=list)
    has_output: asyncio.Event = field(default_factory=asyncio.Event)
    accepted_at: float = 0
    has_started: bool = False  # a scheduler has sent a token or a failure for one of its choices

    def add(self, request: RequestState, affinity: Affinity) -> None:
        self.requests.append(request)
        self.affinities.append(affinity)

    def make_streams(self) -> list["ChoiceStream"]:
        """Returns a stream for each unfinished choice, in order."""
        streams = []
        for request, affinity in zip(self.requests, self.affinities, strict=True):
            prompt = InputSpan(0, 0 if self.is_paid else request.num_prompt_tokens)
            for choice in request.unfinished_choices:
                num_resumed = 0 if self.is_paid else len(choice.output_token_ids)
                resumed = InputSpan(prompt.end, prompt.end + num_resumed)
                stream = ChoiceStream(
                    call=self,
                    request=request,
                    choice=choice,
                    affinity=affinity,
                    max_length=request.max_length,
                    tenant=self.record.tenant,
                    inputs=(prompt, resumed),
                )
                streams.append(stream)
        return streams

    @property
    def num_unbilled_tokens(self) -> int:
        spans = {span for stream in self.streams for span in stream.inputs}
        return sum(span.end - span.start for span in spans)


@dataclass(eq=False)
class ChoiceStream:
    """Where one choice runs. Each time that it is sent to a scheduler is a new attempt."""

    call: ModelCall
    request: RequestState
    choice: ChoiceState
    affinity: Affinity
    max_length: int  # the request's, or less once it has been on a replica with a shorter context
    tenant: Tenant
    # These are the prompt, which the request's choices share, and the ids that this one resumes.
    inputs: tuple[InputSpan, InputSpan]

    link: SchedulerLink | None = None  # None while it is on no replica
    attempt_id: int = 0
    was_submitted: bool = False
    has_left_queue: bool = False  # a scheduler has computed some of it
    # These are the capabilities of the replica that sampled its first token.
    first_capabilities: Capabilities | None = None
    last_token_at: float | None = None
    paused_seconds: float = 0  # the time that it has been held back for its tenant's token rate
    # These count worker crashes since its last token: all, and those in which it ran alone as a
    # suspect.
    num_crashes: int = 0
    num_crashes_alone: int = 0
    is_suspect: bool = False  # the current attempt asked the scheduler to run it alone

    def can_run_on(self, link: SchedulerLink) -> bool:
        capabilities = link.capabilities
        if capabilities is None or link.state != "ready":
            return False
        if link.model is None or link.model.fingerprint != self.call.model.fingerprint:
            return False
        if self.request.variant.adapter and not capabilities.max_loras:
            return False
        # An answer may go on only where it would have got exactly the same tokens.
        first = self.first_capabilities
        if first is not None and numerics_key(first) != numerics_key(capabilities):
            return False
        # Without max_tokens, an answer ends where its replica's context does, however short.
        if self.request.params.max_tokens is None:
            return self.choice.num_tokens < capabilities.max_seq_len
        return self.max_length <= capabilities.max_seq_len
