"""Limits what prompts, `n` and logprobs multiply a request, or a whole call, into."""

from nanoserve.common.api import checks
from nanoserve.common.api.sampling_params import SamplingParams

# Each choice's sequence holds a copy of its prompt.
_MAX_REQUEST_PROMPT_TOKENS = 1 << 21
_MAX_CALL_PROMPT_TOKENS = 1 << 22
# A prompt's logprobs travel in one message.
_MAX_REQUEST_PROMPT_LOGPROBS = 1 << 17
_MAX_CALL_PROMPT_LOGPROBS = 400_000
# Evaluation harnesses score large batches, but ask for one top token at most, which is far cheaper.
_MAX_CALL_SCORED_TOKENS = 1 << 20
_MAX_CALL_ANSWER_LOGPROBS = 1 << 22


def check_request_size(num_prompt_tokens: int, params: SamplingParams) -> None:
    """These limits apply to `LLM` too."""
    num_copied = num_prompt_tokens * (params.n or 1)
    checks.at_most("n", "the prompt's length times n", num_copied, _MAX_REQUEST_PROMPT_TOKENS)
    if params.prompt_logprobs is not None:
        measure = "the prompt's length times prompt_logprobs + 1"
        num_logprobs = num_prompt_tokens * (params.prompt_logprobs + 1)
        checks.at_most("prompt_logprobs", measure, num_logprobs, _MAX_REQUEST_PROMPT_LOGPROBS)


class CallLimits:
    """Adds up a call to a server, prompt by prompt, and refuses it at the first that is too much.

    All its prompts have the same options.
    """

    def __init__(self, num_prompts: int, params: SamplingParams, repeats_prompt: bool) -> None:
        """`repeats_prompt` means that the reply has the prompt's logprobs once for each choice."""
        self._params = params
        self._repeats_prompt = repeats_prompt
        self._num_prompt_tokens = 0
        # An answer without max_tokens ends here, if the context does not end it first.
        self.max_answer_tokens: int | None = None
        if params.logprobs is not None:
            per_position = num_prompts * (params.n or 1) * (params.logprobs + 1)
            self.max_answer_tokens = _MAX_CALL_ANSWER_LOGPROBS // per_position
            measure = "the number of choices times max_tokens times logprobs + 1"
            num_logprobs = per_position * (params.max_tokens or params.min_tokens or 0)
            checks.at_most("logprobs", measure, num_logprobs, _MAX_CALL_ANSWER_LOGPROBS)

    def add_prompt(self, num_tokens: int) -> None:
        self._num_prompt_tokens += num_tokens
        measure = "the length of the call's prompts"
        num_copied = self._num_prompt_tokens * (self._params.n or 1)
        checks.at_most("prompt", f"{measure} times n", num_copied, _MAX_CALL_PROMPT_TOKENS)

        num_top = self._params.prompt_logprobs
        if num_top is None:
            return
        num_scored = self._num_prompt_tokens
        if self._repeats_prompt and num_copied > num_scored:
            num_scored = num_copied
            measure += " times n"
        if num_top <= 1:
            measure += ", with prompt_logprobs,"
            checks.at_most("prompt_logprobs", measure, num_scored, _MAX_CALL_SCORED_TOKENS)
        else:
            measure += " times prompt_logprobs + 1"
            num_logprobs = num_scored * (num_top + 1)
            checks.at_most("prompt_logprobs", measure, num_logprobs, _MAX_CALL_PROMPT_LOGPROBS)
