"""The validated request that gRPC, HTTP and `LLM` all hand to the text pipeline."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat
from nanoserve.common.api.sampling_params import SamplingParams

MAX_REQUEST_BYTES = 8 << 20  # of a gRPC message, an HTTP body or a line of a batch
MAX_LABEL_LENGTH = 256  # of a request id, a cache salt or a fingerprint

Prompt = str | Sequence[int] | Chat


class ChoiceSoFar(NamedTuple):
    """What a client had received of one choice when its stream broke."""

    token_ids: Sequence[int] = ()
    is_finished: bool = False


@dataclass(frozen=True)
class Request:
    """One prompt and its options. GenerateRequest in inference.proto explains each field."""

    prompt: Prompt
    sampling: SamplingParams = field(default_factory=SamplingParams)
    request_id: str = ""
    model: str = ""
    priority: int = 0
    cache_salt: str = ""
    first_token_target_ms: float | None = None
    fingerprint: str = ""  # if set, no other model may answer
    resumed: Sequence[ChoiceSoFar] = ()  # empty, or one entry for each choice
    # Only HTTP sets this: a max_tokens that the context has no room for is lowered, not refused.
    clamps_max_tokens: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.sampling, SamplingParams):
            checks.refuse("sampling_params", "a SamplingParams", self.sampling)
        check_routing_fields(self)
        checks.number("first_token_target_ms", self.first_token_target_ms, 1, 86_400_000)
        with checks.blaming("resume_choices"):
            self._check_resumed(num_choices=self.sampling.n or 1)

    def _check_resumed(self, num_choices: int) -> None:
        if len(self.resumed) not in (0, num_choices):
            expected = f"{num_choices} (the value of n)"
            checks.refuse("the number of resumed choices", expected, len(self.resumed))
        if self.resumed and all(choice.is_finished for choice in self.resumed):
            checks.refuse("the number of unfinished choices", "at least 1", 0)


def check_routing_fields(request: Any) -> None:
    """Checks the fields that a request has whether it generates, embeds or reranks."""
    checks.integer("priority", request.priority, -(2**31), 2**31 - 1)
    checks.text("model", request.model)
    checks.text("request_id", request.request_id, MAX_LABEL_LENGTH)
    checks.text("cache_salt", request.cache_salt, MAX_LABEL_LENGTH)
    checks.text("fingerprint", request.fingerprint, MAX_LABEL_LENGTH)
