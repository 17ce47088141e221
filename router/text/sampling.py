"""From a request's parameters to what the workers draw its tokens by."""

import secrets

from nanoserve.common.api import checks
from nanoserve.common.api.sampling_params import SamplingParams, set_fields
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos.worker_pb2 import LogitsProcessing, Sampling
from nanoserve.router.text.answer_format import AnswerFormat
from nanoserve.router.text.generation_config import GenerationConfig
from nanoserve.router.text.grammar import build_grammar
from nanoserve.router.text.tokenizer import Tokenizer

_GREEDY_BELOW = 1e-20  # float32 cannot divide by much less, and the draw would be greedy anyway


def sampling_for(params: SamplingParams, vocab_size: int) -> Sampling:
    given = set_fields(params)
    return Sampling(
        temperature=0 if given["temperature"] < _GREEDY_BELOW else given["temperature"],
        top_p=given["top_p"],
        top_k=given["top_k"],
        min_p=given["min_p"],
        seed=given.get("seed", secrets.randbits(53)),
        vocab_size=vocab_size,
    )


def shaping_for(
    params: SamplingParams,
    form: AnswerFormat,
    tokenizer: Tokenizer,
    vocab_size: int,
    may_stop: bool,
    generation_config: GenerationConfig,
    num_prompt_tokens: int,
) -> LogitsProcessing | None:
    checks.token_ids("logit_bias keys", list(params.logit_bias or ()), vocab_size)
    grammar = build_grammar(params, form, tokenizer.added_ids)
    if grammar and (params.min_tokens or not may_stop):
        message = "a constraint decides where the answer ends, so min_tokens and ignore_eos cannot"
        raise NanoserveError(Reason.INVALID_FIELD, message)
    min_tokens = params.min_tokens
    if min_tokens is None and not grammar:
        min_tokens = generation_config.min_tokens(num_prompt_tokens)
    shaping = LogitsProcessing(
        presence_penalty=params.presence_penalty or 0,
        frequency_penalty=params.frequency_penalty or 0,
        repetition_penalty=None if params.repetition_penalty == 1 else params.repetition_penalty,
        logit_bias=params.logit_bias,
        min_tokens=min_tokens or 0,
        grammar=grammar,
        bans=generation_config.bans(is_constrained=bool(grammar)),
    )
    return shaping if shaping.ByteSize() else None
