"""A request's sampling parameters, which are validated when they are constructed."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, fields, replace
from typing import Any

from nanoserve.common.api import checks
from nanoserve.common.api.aliases import CONSTRAINTS, read_constraint
from nanoserve.common.api.foreign_keywords import explains_foreign_keywords
from nanoserve.common.errors import suggestion
from nanoserve.protos import inference_pb2

MAX_TEMPERATURE = 100
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_IDS = 1024
MAX_BIASES = 1024
MAX_BAD_WORDS = 256
MAX_BAD_WORD_LENGTH = 256
MAX_ALLOWED_TOKEN_IDS = 1 << 14
MAX_CHOICES = 128
MAX_TOP_LOGPROBS = 20
MAX_GRAMMAR_LENGTH = 1 << 20
FIT_CONTEXT = -1  # as the value of truncate_prompt_tokens
# None has a meaning of its own in these flags, which is the default.
_OPTIONAL_FLAGS = (
    "strict_schema",
    "skip_special_tokens",
    "include_stop_str_in_output",
    "add_special_tokens",
)
_MAX_INT32 = 2**31 - 1
_RANDOM_SEED = -1  # as in vLLM and llama.cpp


@explains_foreign_keywords
@dataclass(kw_only=True, unsafe_hash=True)
class SamplingParams:
    """Controls how tokens are sampled, and when the answer ends.

    A field that is None takes its value from the model's generation_config.json, or else the
    default named here.

    max_tokens: the most tokens to generate; by default, the rest of the context.
    temperature: 0 is greedy decoding; 1 by default.
    top_k, top_p, min_p: filters, applied in this order; off by default.
    seed: makes sampling repeatable. If it is unset or -1, the result reports the one picked.
    stop: strings that end the answer, and are left out of it.
    stop_token_ids: token ids that end the answer.
    ignore_eos: keep generating past the model's own end-of-sequence ids.
    presence_penalty: subtracted from the logit of each token that is already in the answer.
    frequency_penalty: the same, but subtracted once for each occurrence.
    repetition_penalty: scales down the logits of the prompt's and the answer's tokens; 1 is off.
    logit_bias: a number to add to the logit, by token id.
    min_tokens: nothing stops the answer before it has this many tokens.
    n: the number of choices to generate.
    logprobs, prompt_logprobs: report each token's logprob, and those of this many top tokens.
    json_schema, regex, choice, grammar: constrain the text; set one at most. The schema {} allows
        any JSON. A grammar is in Lark's syntax or in GBNF.
    strict_schema: refuse a json_schema that cannot be enforced in full; true by default.
    bad_words: words or phrases whose usual tokens the answer may not have.
    allowed_token_ids: the only token ids that may be sampled.
    skip_special_tokens: leave control tokens out of the text; true by default.
    include_stop_str_in_output: keep the stop string, or the stop id's text, in the text.
    add_special_tokens: let the tokenizer add tokens such as BOS; by default, to all but a chat.
    truncate_prompt_tokens: cut the prompt down to this length, or with -1 to what fits the context.
    truncation_side: the end at which it is cut, "left" (the default) or "right".

    A field may be assigned later, as scripts for vLLM do. It is then checked when it is used.
    """

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = ()
    stop_token_ids: Sequence[int] | None = ()
    ignore_eos: bool = False
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    min_tokens: int | None = None
    n: int | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    json_schema: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    strict_schema: bool | None = None
    bad_words: Sequence[str] | None = ()
    allowed_token_ids: Sequence[int] | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: str | None = None
    # These keywords are vLLM's, and are not kept. The first two set one of the constraints above.
    structured_outputs: InitVar[Mapping[str, Any] | None] = None
    guided_decoding: InitVar[Mapping[str, Any] | None] = None
    # These two change no text: there always is one, and no spaces are added to it.
    detokenize: InitVar[bool | None] = None
    spaces_between_special_tokens: InitVar[bool | None] = None

    def __post_init__(
        self,
        structured_outputs: object,
        guided_decoding: object,
        detokenize: object,
        spaces_between_special_tokens: object,
    ) -> None:
        for constraint in structured_outputs, guided_decoding:
            if constraint is not None:
                own = {name: getattr(self, name) for name in CONSTRAINTS}
                vars(self).update(read_constraint(own | {"structured_outputs": constraint}))
        top_k = checks.integer("top_k", self.top_k, -1, 2**63 - 1)
        if top_k is not None:
            # -1, 0 and a huge value all keep every token, so the value can be clamped to an int32.
            top_k = min(max(top_k, 0), _MAX_INT32)
        seed = checks.integer("seed", self.seed, -(2**63), 2**63 - 1)
        for name in _OPTIONAL_FLAGS:
            checks.flag(name, getattr(self, name))
        min_tokens_limit = self.max_tokens if isinstance(self.max_tokens, int) else _MAX_INT32
        normalized = {
            "max_tokens": checks.integer("max_tokens", self.max_tokens, 0, _MAX_INT32),
            "temperature": checks.number("temperature", self.temperature, 0, MAX_TEMPERATURE),
            "top_p": checks.number("top_p", self.top_p, 0, 1),
            "top_k": top_k,
            "min_p": checks.number("min_p", self.min_p, 0, 1),
            "seed": None if seed == _RANDOM_SEED else seed,
            "stop": _check_stop_strings(self.stop),
            "stop_token_ids": checks.token_ids(
                "stop_token_ids", self.stop_token_ids, max_count=MAX_STOP_IDS
            ),
            "ignore_eos": checks.flag("ignore_eos", self.ignore_eos),
            "presence_penalty": checks.number("presence_penalty", self.presence_penalty, -2, 2),
            "frequency_penalty": checks.number("frequency_penalty", self.frequency_penalty, -2, 2),
            "repetition_penalty": checks.number(
                "repetition_penalty", self.repetition_penalty, 0.01, 100
            ),
            "logit_bias": _check_logit_bias(self.logit_bias),
            "min_tokens": checks.integer("min_tokens", self.min_tokens, 0, min_tokens_limit),
            "n": checks.integer("n", self.n, 1, MAX_CHOICES),
            "logprobs": checks.integer("logprobs", self.logprobs, 0, MAX_TOP_LOGPROBS),
            "prompt_logprobs": checks.integer(
                "prompt_logprobs", self.prompt_logprobs, 0, MAX_TOP_LOGPROBS
            ),
            "bad_words": _check_bad_words(self.bad_words),
            "allowed_token_ids": _check_allowed_token_ids(self.allowed_token_ids),
            "truncate_prompt_tokens": self._check_truncation(),
            **self._check_constraint(),
        }
        vars(self).update(normalized)

    def __setattr__(self, name: str, value: object) -> None:
        """Only a field can be assigned, because any other attribute would be ignored."""
        if name not in _FIELD_NAMES:
            hint = suggestion(name, _FIELD_NAMES)
            if name in ("structured_outputs", "guided_decoding"):
                hint = "; give it to the constructor"
            raise AttributeError(f"SamplingParams has no field {name!r}{hint}")
        object.__setattr__(self, name, value)

    @property
    def is_constrained(self) -> bool:
        return self.constraint_name is not None

    @property
    def constraint_name(self) -> str | None:
        """The name of the field that constrains the text, if one does."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def _check_truncation(self) -> int | None:
        if self.truncation_side not in (None, "left", "right"):
            checks.refuse("truncation_side", "'left' or 'right'", self.truncation_side)
        name = "truncate_prompt_tokens"
        length = checks.integer(name, self.truncate_prompt_tokens, FIT_CONTEXT, _MAX_INT32)
        if length == 0:
            checks.refuse(name, "at least 1, or -1 for what fits the context", length)
        return length

    def _check_constraint(self) -> dict[str, object]:
        """Returns the one constraint that is set, if any, by its field's name."""
        constraints: dict[str, object] = {}
        if self.json_schema is not None:
            schema = json.dumps(checks.json_object("json_schema", self.json_schema))
            constraints["json_schema"] = checks.text("json_schema", schema, MAX_GRAMMAR_LENGTH)
        if self.regex is not None:
            constraints["regex"] = checks.text("regex", self.regex, MAX_GRAMMAR_LENGTH)
        if self.choice is not None:
            strings = checks.items("choice", self.choice, MAX_GRAMMAR_LENGTH)
            if not strings:
                checks.refuse("choice", "a list of at least one string", strings)
            constraints["choice"] = tuple(checks.text("choice", string) for string in strings)
        if self.grammar is not None:
            constraints["grammar"] = checks.text("grammar", self.grammar, MAX_GRAMMAR_LENGTH)
        if len(constraints) > 1:
            names = " and ".join(constraints)
            raise checks.invalid(list(constraints)[-1], f"{names} cannot go together")
        return constraints


_FIELD_NAMES = frozenset(field.name for field in fields(SamplingParams))


def _check_logit_bias(biases: object) -> dict[int, float] | None:
    if biases is None:
        return None
    if not isinstance(biases, Mapping):
        checks.refuse("logit_bias", "a mapping from token ids to numbers", biases)
    keys = []
    for key in checks.items("logit_bias", biases.keys(), MAX_BIASES):
        # JSON's keys are strings. The length is limited because int() raises on a huge one.
        is_digits = isinstance(key, str) and key.isdecimal() and len(key) < 20
        keys.append(int(key) if is_digits else key)
    with checks.blaming("logit_bias"):
        token_ids = checks.token_ids("logit_bias keys", keys)
    values = [checks.number("logit_bias", value, -100, 100) or 0 for value in biases.values()]
    return dict(zip(token_ids, values, strict=True))


def _check_stop_strings(stop: object) -> tuple[str, ...]:
    strings = [stop] if isinstance(stop, str) else checks.items("stop", stop, MAX_STOP_STRINGS)
    checked = (checks.text("stop", string, MAX_STOP_LENGTH) for string in strings)
    return tuple(filter(None, checked))  # clients send "" for a form's empty field


def _check_bad_words(words: object) -> tuple[str, ...]:
    checked = []
    for index, word in enumerate(checks.items("bad_words", words, MAX_BAD_WORDS)):
        name = f"bad_words[{index}]"
        if not checks.text(name, word, MAX_BAD_WORD_LENGTH):
            checks.refuse(name, "at least one character", word)
        checked.append(word)
    return tuple(checked)


def _check_allowed_token_ids(value: object) -> tuple[int, ...] | None:
    if value is None:
        return None
    token_ids = checks.token_ids("allowed_token_ids", value, max_count=MAX_ALLOWED_TOKEN_IDS)
    if not token_ids:
        checks.refuse("allowed_token_ids", "a list of at least one id", value)
    return token_ids


def given_fields(params: SamplingParams) -> dict[str, Any]:
    """Returns the fields that are not None, by name."""
    values = {field.name: getattr(params, field.name) for field in fields(params)}
    return {name: value for name, value in values.items() if value is not None}


def sampling_to_proto(params: SamplingParams) -> inference_pb2.SamplingParams:
    params = replace(params)  # checks any field that was assigned
    given = given_fields(params)
    if "choice" in given:
        given["choice"] = {"values": params.choice}
    if "allowed_token_ids" in given:
        given["allowed_token_ids"] = {"ids": params.allowed_token_ids}
    return inference_pb2.SamplingParams(**given)


def sampling_from_proto(message: inference_pb2.SamplingParams) -> SamplingParams:
    given = {field.name: value for field, value in message.ListFields()}
    if "choice" in given:
        given["choice"] = message.choice.values
    if "allowed_token_ids" in given:
        given["allowed_token_ids"] = message.allowed_token_ids.ids
    return SamplingParams(**given)
