"""Turns a prompt into token ids that fit the model's context."""

from collections.abc import Sequence

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat
from nanoserve.common.api.request import Prompt
from nanoserve.common.api.sampling_params import FIT_CONTEXT, SamplingParams
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.text.chat.template import ChatTemplate
from nanoserve.router.text.tokenizer import Frame, Tokenizer
from nanoserve.router.text.truncation import TokenLimit, TooManyTokensError

_MAX_TOKENIZE_TOKENS = 1 << 21
_NO_FRAME = Frame((), (), ())


class PromptEncoder:
    """Encodes chats, strings and lists of ids for one model. Threads may share it."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, vocab_size: int) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._vocab_size = vocab_size

    def encode(self, prompt: Prompt, add_special_tokens: bool | None = None) -> Sequence[int]:
        """Returns the ids of a prompt that is not going to run, and so need not fit the context."""
        limit = TokenLimit(_MAX_TOKENIZE_TOKENS, is_for_model=False)
        try:
            token_ids = self._encode_unframed(prompt, limit)
            num_tokens = len(token_ids)
        except TooManyTokensError as error:
            num_tokens = error.at_least
        if num_tokens > _MAX_TOKENIZE_TOKENS:
            problem = f"the prompt has at least {num_tokens:,} tokens"
            raise NanoserveError(
                Reason.PROMPT_TOO_LONG,
                f"{problem}, and one call can tokenize {_MAX_TOKENIZE_TOKENS:,}",
                field="prompt",
                limit=_MAX_TOKENIZE_TOKENS,
                value=num_tokens,
            )
        frame = self._frame(prompt, add_special_tokens)
        return (*frame.start, *token_ids, *frame.end)

    def encode_to_fit(
        self, prompt: Prompt, params: SamplingParams, max_seq_len: int
    ) -> tuple[Sequence[int], int]:
        """Returns the prompt's token ids, and the number of messages dropped to make it fit."""
        frame = self._frame(prompt, params.add_special_tokens)
        limit = _token_limit(params, frame, max_seq_len)
        num_dropped = 0
        token_ids: Sequence[int]
        try:
            if isinstance(prompt, Chat) and prompt.drop_oldest_turns:
                room_for_answer = params.max_tokens or max(max_seq_len // 8, 1)
                room = max_seq_len - room_for_answer - frame.num_tokens
                token_ids, num_dropped = self._template.encode_truncated(prompt, room, limit)
            else:
                token_ids = self._encode_unframed(prompt, limit)
        except TooManyTokensError as error:
            raise _overflow(error.at_least, None, max_seq_len, is_exact=False) from None

        # The length is checked first, so that a huge list is refused before each id is looked at.
        checked_max_length(len(token_ids) + frame.num_tokens, None, max_seq_len)
        # Some tokenizers would add a BOS to an empty string.
        is_empty_string = isinstance(prompt, str) and not prompt
        framed = [*frame.start, *token_ids, *frame.end]
        if is_empty_string or not framed:
            raise NanoserveError(Reason.EMPTY_PROMPT, "the prompt is empty", field="prompt")
        return checks.token_ids("token_ids", framed, self._vocab_size), num_dropped

    def _encode_unframed(self, prompt: Prompt, limit: TokenLimit) -> Sequence[int]:
        """A list of ids is only cut, and its items are not checked."""
        if isinstance(prompt, Chat):
            return self._template.encode(prompt, limit=limit)
        if isinstance(prompt, str):
            return self._tokenizer.encode_within(checks.text("prompt", prompt), limit)
        # A protobuf message's list is not copied, as it may have millions of ids.
        is_list = isinstance(prompt, Sequence) and not isinstance(prompt, bytes)
        return limit.cut(prompt if is_list else checks.items("token_ids", prompt))

    def _frame(self, prompt: Prompt, add_special_tokens: bool | None) -> Frame:
        """Returns the special tokens that go around a prompt. Token ids never get any."""
        if add_special_tokens is None:
            add_special_tokens = isinstance(prompt, str)  # a chat's template writes its own
        if add_special_tokens and isinstance(prompt, str | Chat):
            return self._tokenizer.frame(is_pair=False)
        return _NO_FRAME


def _token_limit(params: SamplingParams, frame: Frame, max_seq_len: int) -> TokenLimit:
    """Special tokens count towards `truncate_prompt_tokens`, but one other token always stays."""
    length = params.truncate_prompt_tokens
    if length == FIT_CONTEXT:
        length = max_seq_len - (params.max_tokens or 1)
    # If the answer alone fills the context, the error that follows should have the true length.
    # A cut to more than the context changes no prompt that fits.
    if length is None or not 0 < length <= max_seq_len:
        return TokenLimit(max_seq_len)
    num_kept = max(length - frame.num_tokens, 1)
    return TokenLimit(num_kept, "right" if params.truncation_side == "right" else "left")


def checked_max_length(num_prompt_tokens: int, max_tokens: int | None, max_seq_len: int) -> int:
    """Returns the length at which a sequence ends. Raises if the context is too short for it."""
    # A sequence samples one token even if max_tokens is 0.
    needed_length = num_prompt_tokens + (max_tokens or 1)
    if needed_length > max_seq_len:
        raise _overflow(num_prompt_tokens, max_tokens, max_seq_len, is_exact=True)
    return max_seq_len if max_tokens is None else needed_length


def _overflow(
    num_prompt_tokens: int, max_tokens: int | None, max_seq_len: int, is_exact: bool
) -> NanoserveError:
    count = f"{num_prompt_tokens:,}" if is_exact else f"at least {num_prompt_tokens:,}"
    answer = f"max_tokens is {max_tokens:,}" if max_tokens else "the answer needs 1"
    # Client libraries for OpenAI's API recognize this failure by these words.
    limit = f"this model's maximum context length is {max_seq_len:,} (max_seq_len)"
    return NanoserveError(
        Reason.PROMPT_TOO_LONG,
        f"the prompt has {count} tokens and {answer}; {limit}",
        field="prompt",
        limit=max_seq_len,
        value=num_prompt_tokens + (max_tokens or 1),
    )
