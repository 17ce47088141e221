"""Does the work on a call's options once, however many prompts the call has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from nanoserve.common.api import checks
from nanoserve.common.api.sampling_params import SamplingParams, given_fields
from nanoserve.protos.worker_pb2 import LogitsProcessing
from nanoserve.router.text.answer_format import AnswerFormat
from nanoserve.router.text.bad_words import BadWordEncoder
from nanoserve.router.text.generation_config import GenerationConfig
from nanoserve.router.text.grammar import build_grammar
from nanoserve.router.text.sampling import build_logits_processing
from nanoserve.router.text.stop_strings import StopStrings
from nanoserve.router.text.tokenizer import Tokenizer


class AnswerRules(NamedTuple):
    """What an answer may hold and where it stops. Requests share these, and never change them."""

    logits_processing: LogitsProcessing | None
    stop_strings: StopStrings


class SharedOptions:
    """One SamplingParams, checked against a model and with that model's defaults filled in."""

    def __init__(
        self,
        given: SamplingParams,
        config: GenerationConfig,
        tokenizer: Tokenizer,
        bad_words: BadWordEncoder,
        vocab_size: int,
        tenant: str,
    ) -> None:
        self.given = given
        self.params = params = replace(config.defaults, **given_fields(given))
        self._tenant = tenant
        self._config = config
        self._tokenizer = tokenizer
        self._bad_words = bad_words.encode(params.bad_words or ())
        stop_ids = set(checks.token_ids("stop_token_ids", params.stop_token_ids, vocab_size))
        if not params.ignore_eos:
            stop_ids.update(config.eos_token_ids)
        self._has_stop_ids = bool(stop_ids)
        self.stop_token_ids = [token_id for token_id in stop_ids if token_id < vocab_size]
        with checks.blaming("logit_bias"):
            checks.token_ids("logit_bias keys", list(params.logit_bias or ()), vocab_size)
        checks.token_ids("allowed_token_ids", params.allowed_token_ids, vocab_size)
        self._last_rules: tuple[object, AnswerRules] | None = None  # with what they depend on

    def rules(self, answer_format: AnswerFormat, banned_token_ids: Sequence[int]) -> AnswerRules:
        """Returns the same object as for the previous prompt, unless this one needs other rules."""
        inputs = answer_format, banned_token_ids
        if self._last_rules is None or self._last_rules[0] != inputs:
            grammar = self._grammar(answer_format)
            banned = [*self._bad_words, *((token_id,) for token_id in banned_token_ids)]
            processing = build_logits_processing(
                self.params, grammar, self._config, banned, self.stop_token_ids, self._tenant
            )
            stop_strings = self._stop_strings(answer_format, has_grammar=bool(grammar))
            self._last_rules = inputs, AnswerRules(processing, stop_strings)
        return self._last_rules[1]

    def _grammar(self, answer_format: AnswerFormat) -> str:
        params = self.params
        grammar = build_grammar(params, answer_format, self._tokenizer)
        if grammar and (params.min_tokens or not self._has_stop_ids):
            problem = "a constraint decides where the answer ends"
            message = f"{problem}, so min_tokens and ignore_eos cannot be used with one"
            raise checks.invalid("min_tokens" if params.min_tokens else "ignore_eos", message)
        return grammar

    def _stop_strings(self, answer_format: AnswerFormat, has_grammar: bool) -> StopStrings:
        params = self.params
        strings = list(params.stop or ())
        # A grammar decides where the answer ends, so the model's own stop strings must not cut it.
        if not params.ignore_eos and not has_grammar:
            strings += self._config.stop_strings
        if params.skip_special_tokens is False:
            return StopStrings(strings, {})
        hidden_tokens = self._tokenizer.hidden_tokens_in(strings)
        for marker in answer_format.marker_ids:  # these are spelt out for the parser
            hidden_tokens.pop(marker, None)
        return StopStrings(strings, hidden_tokens)
