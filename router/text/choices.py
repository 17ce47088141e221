"""Starts a request's `n` choices, from nothing or from what a resuming client already has."""

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat
from nanoserve.common.api.request import ChoiceSoFar, Request
from nanoserve.router.text.answer_format import AnswerFormat
from nanoserve.router.text.answer_parser import AnswerParser
from nanoserve.router.text.choice_state import ChoiceState
from nanoserve.router.text.request_state import RequestState
from nanoserve.router.text.stop_strings import StopStrings
from nanoserve.router.text.tokenizer import Tokenizer


def add_choices(
    state: RequestState,
    request: Request,
    tokenizer: Tokenizer,
    stop_strings: StopStrings,
    answer_format: AnswerFormat,
    logprobs_end: int | None,
) -> None:
    resumed = request.resumed
    needs_text_tokens = isinstance(request.prompt, Chat) and state.params.logprobs is not None
    # The choices share the prompt, so only the first gets its logprobs. A client that resumes
    # already has them.
    wants_prompt_logprobs = state.params.prompt_logprobs is not None and not resumed
    prompt_hash = hash(tuple(state.prompt_token_ids)) if answer_format.tools else 0
    for index in range(state.params.n or 1):
        parser = None
        if not answer_format.is_plain_text:
            # A resume repeats all of these, so the calls keep their ids. A client may send one
            # seed and one id with every turn of a chat, and then only the prompt differs.
            call_id_seed = f"{state.sampling.seed} {index} {state.request_id} {prompt_hash}"
            parser = AnswerParser(answer_format, call_id_seed)
        choice = ChoiceState(
            request_id=state.request_id,
            request_seed=state.sampling.seed,
            index=index,
            prompt_token_ids=state.prompt_token_ids,
            params=state.params,
            needs_prompt_logprobs=wants_prompt_logprobs and index == 0,
            tokenizer=tokenizer,
            stop_strings=stop_strings,
            parser=parser,
            needs_text_tokens=needs_text_tokens,
            logprobs_end=logprobs_end,
        )
        if resumed:
            _resume(state, choice, resumed[index])
        state.choices.append(choice)


def _resume(state: RequestState, choice: ChoiceState, so_far: ChoiceSoFar) -> None:
    limit = state.max_length - state.num_prompt_tokens
    vocab_size = state.sampling.vocab_size
    token_ids = checks.token_ids("resume_token_ids", so_far.token_ids, vocab_size, limit)
    if so_far.is_finished:
        choice.resume_as_finished(token_ids)
    elif len(token_ids) == limit:
        problem = f"resume_token_ids has {len(token_ids):,} ids"
        message = f"{problem}, and the answer ends at {limit:,}"
        raise checks.invalid("resume_token_ids", message, limit=limit - 1, value=len(token_ids))
    elif token_ids:
        choice.resume(token_ids, state.stop_token_ids)
