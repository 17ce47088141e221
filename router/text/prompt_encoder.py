"""Turns a prompt into token ids that fit the model's context."""

from collections.abc import Sequence, Sized

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat
from nanoserve.common.api.request import Prompt
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.text.chat.template import ChatTemplate
from nanoserve.router.text.tokenizer import Frame, Tokenizer
from nanoserve.router.text.truncation import truncate_and_frame

_NO_FRAME = Frame((), (), ())


class PromptEncoder:
    """Encodes chats, strings and lists of ids for one model. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._vocab_size = vocab_size

    def encode(self, prompt: Prompt, max_seq_len: int | None = None) -> Sequence[int]:
        """Returns the checked token ids of a chat, a string, or a list of ids."""
        if isinstance(prompt, Chat):
            prompt = self._template.encode(prompt)
        elif isinstance(prompt, str):
            prompt = self._tokenizer.encode(checks.text("prompt", prompt))
        # The length is checked first, so that a huge list is refused before each id is looked at.
        if max_seq_len and isinstance(prompt, Sized):
            checked_max_length(len(prompt), None, max_seq_len)
        return checks.token_ids("token_ids", prompt, self._vocab_size)

    def encode_to_fit(
        self, prompt: Prompt, params: SamplingParams, max_seq_len: int
    ) -> tuple[Sequence[int], int]:
        """Returns the prompt's token ids, and the number of messages dropped to make it fit."""
        # The usual prompt is tokenized in one go. Any other gets its special tokens afterwards.
        is_usual = params.truncate_prompt_tokens is None and params.add_special_tokens is None
        frame = _NO_FRAME if is_usual else self._frame(prompt, params.add_special_tokens)
        num_dropped = 0
        if isinstance(prompt, Chat) and prompt.drop_oldest_turns:
            room_for_answer = params.max_tokens or max(max_seq_len // 8, 1)
            max_prompt_tokens = max_seq_len - room_for_answer - frame.num_tokens
            prompt, num_dropped = self._template.encode_truncated(prompt, max_prompt_tokens)
        # An empty string is not encoded, because some tokenizers would add a BOS to it.
        is_empty_string = isinstance(prompt, str) and not prompt
        if not (is_usual or is_empty_string):
            if isinstance(prompt, str):
                text = checks.text("prompt", prompt)
                prompt = self._tokenizer.encode(text, add_special_tokens=False)
            prompt = truncate_and_frame(self.encode(prompt), frame, params, max_seq_len)
        token_ids = () if is_empty_string else self.encode(prompt, max_seq_len)
        if not token_ids:
            raise NanoserveError(Reason.EMPTY_PROMPT, "the prompt is empty", field="prompt")
        return token_ids, num_dropped

    def _frame(self, prompt: Prompt, add_special_tokens: bool | None) -> Frame:
        """Returns the special tokens that go around a prompt. Token ids never get any."""
        if add_special_tokens is None:
            add_special_tokens = isinstance(prompt, str)  # a chat's template writes its own
        if add_special_tokens and isinstance(prompt, str | Chat):
            return self._tokenizer.frame(is_pair=False)
        return _NO_FRAME


def checked_max_length(num_prompt_tokens: int, max_tokens: int | None, max_seq_len: int) -> int:
    """Returns the length at which a sequence ends. Raises if the context is too short for it."""
    # A sequence samples one token even if max_tokens is 0.
    needed_length = num_prompt_tokens + (max_tokens or 1)
    if needed_length > max_seq_len:
        answer = f"max_tokens is {max_tokens:,}" if max_tokens else "the answer needs 1"
        problem = f"the prompt has {num_prompt_tokens:,} tokens and {answer}"
        # Client libraries for OpenAI's API recognize this failure by these words.
        limit = f"this model's maximum context length is {max_seq_len:,} (max_seq_len)"
        raise NanoserveError(
            Reason.PROMPT_TOO_LONG,
            f"{problem}; {limit}",
            field="prompt",
            limit=max_seq_len,
            value=needed_length,
        )
    return max_seq_len if max_tokens is None else needed_length
