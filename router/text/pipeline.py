"""Turns a Request into a RequestState that is ready to run. gRPC, HTTP and `LLM` all use it."""

import random
import uuid
from collections.abc import Sequence, Sized
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import jinja2

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat
from nanoserve.common.api.request import ChoiceSoFar, Prompt, Request
from nanoserve.common.api.sampling_params import SamplingParams, given_fields
from nanoserve.common.cluster.fingerprint import digest, model_fingerprint, with_adapter
from nanoserve.common.config.adapter_files import AdapterFiles
from nanoserve.common.config.files import find_path, read_text_file
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.protos.worker_pb2 import Capabilities, TextAssets, Variant
from nanoserve.router.text.answer_format import AnswerFormat
from nanoserve.router.text.answer_parser import AnswerParser
from nanoserve.router.text.bad_words import BadWordEncoder
from nanoserve.router.text.chat.jinja_sandbox import compile_template
from nanoserve.router.text.chat.template import ChatTemplate
from nanoserve.router.text.choice_state import ChoiceState
from nanoserve.router.text.format_detection import ModelFormats
from nanoserve.router.text.generation_config import NEUTRAL_SAMPLING, GenerationConfig
from nanoserve.router.text.grammar import build_grammar
from nanoserve.router.text.pooling import PoolingPipeline
from nanoserve.router.text.request_state import RequestState, cache_salt_of
from nanoserve.router.text.sampling import build_logits_processing, build_sampling
from nanoserve.router.text.stop_strings import StopStrings
from nanoserve.router.text.tokenizer import Frame, Tokenizer
from nanoserve.router.text.truncation import truncate_and_frame

_MAX_DETOKENIZE_IDS = 1 << 20
# Each choice's sequence holds a copy of the prompt, so this limits their sum.
_MAX_PROMPT_TOKENS_OVER_CHOICES = 1 << 21
_MAX_PROMPT_LOGPROBS = 1 << 17
_NO_FRAME = Frame((), (), ())


class TextOptions:
    """The inputs of a TextPipeline that come from the settings, and not from the workers.

    They are read at the start, so that a mistake in them is found before any model has loaded.
    """

    def __init__(self, settings: Settings) -> None:
        self.model_name = settings.model_name
        self.model_names = settings.model_names
        self.tool_format = settings.tool_format
        self.reasoning_format = settings.reasoning_format
        self.allow_control_tokens = settings.allow_control_tokens
        self.chat_template = _read_chat_template(settings.chat_template)
        self.template_arguments = checks.json_object(
            "default_chat_template_kwargs", settings.default_chat_template_kwargs or {}
        )
        self.generation_overrides = checks.json_object(
            "override_generation_config", settings.override_generation_config or {}
        )
        if settings.sampling_defaults == "neutral":
            self.generation_overrides = NEUTRAL_SAMPLING | self.generation_overrides
        self.adapters = AdapterFiles.of(settings) if settings.has_adapters else None
        self.shares_cache = settings.enable_prefix_caching
        # Requests without a seed get one from here.
        self.seeds = (
            random.SystemRandom() if settings.seed is None else random.Random(settings.seed)
        )


class TextPipeline:
    """A model's tokenizer, chat template and generation config. Threads may share it."""

    def __init__(self, assets: TextAssets, options: TextOptions) -> None:
        self.model_name = options.model_name
        self.tokenizer = Tokenizer(assets)
        self.vocab_size = min(assets.vocab_size, self.tokenizer.size)
        templates = dict(assets.chat_templates)
        if options.chat_template is not None:
            templates = {"default": options.chat_template}
        self.template = ChatTemplate(templates, self.tokenizer, options.allow_control_tokens)
        self.formats = ModelFormats(
            self.template, self.tokenizer, options.tool_format, options.reasoning_format
        )
        self.template.set_default_arguments(options.template_arguments)
        self.generation_config = GenerationConfig(
            assets, self.vocab_size, options.generation_overrides, self.model_name
        )
        self._bad_words = BadWordEncoder(self.tokenizer, self.vocab_size)
        self._pooling_assets = copy(assets.pooling)  # a copy lets the rest of the message be freed
        self._adapters = options.adapters
        self._options = options
        # These settings change answers, so they are a part of the model's fingerprint.
        self._settings_digest = digest(
            [
                self.template.source,
                options.allow_control_tokens,
                options.tool_format,
                options.generation_overrides,
                options.reasoning_format,
                options.template_arguments,
            ]
        )

    @cached_property
    def pooling(self) -> PoolingPipeline:
        """Prepares the inputs of a model that embeds or reranks."""
        return PoolingPipeline(
            self._pooling_assets, self.tokenizer, self.vocab_size, self._options.shares_cache
        )

    def prepare(
        self, request: Request, max_seq_len: int, tenant: str = "", fingerprint: str = ""
    ) -> RequestState:
        """Tokenizes a request, fills in the model's defaults, and checks it against the limits.

        `fingerprint` is the base model's. Different tenants never share cached blocks.
        """
        variant = self._variant(request.model)
        full_fingerprint = with_adapter(fingerprint, variant.adapter_digest)
        if request.fingerprint not in ("", fingerprint, full_fingerprint):
            name = quote(request.model or self.model_name)
            change = f"{name} is now {full_fingerprint}, and not {quote(request.fingerprint)}"
            raise NanoserveError(
                Reason.MODEL_CHANGED, f"the model has changed: {change}", field="fingerprint"
            )

        params = replace(self.generation_config.defaults, **given_fields(request.sampling))
        prompt, num_dropped = self._encode_to_fit(request.prompt, params, max_seq_len)
        _check_request_size(len(prompt), params)
        answer_format = AnswerFormat()
        banned = self._bad_words.encode(params.bad_words or ())
        if isinstance(request.prompt, Chat):
            answer_format = self.formats.answer_format(request.prompt, prompt)
            banned_token_ids = self.template.banned_token_ids(request.prompt, self.vocab_size)
            banned += [(token_id,) for token_id in banned_token_ids]
        stop_token_ids = self._stop_token_ids(params)
        max_tokens = params.max_tokens
        if max_tokens and request.clamps_max_tokens:
            max_tokens = min(max_tokens, max_seq_len - len(prompt))
        max_length = _checked_max_length(len(prompt), max_tokens, max_seq_len)
        with checks.blaming("logit_bias"):
            checks.token_ids("logit_bias keys", list(params.logit_bias or ()), self.vocab_size)
        checks.token_ids("allowed_token_ids", params.allowed_token_ids, self.vocab_size)
        grammar = build_grammar(params, answer_format)
        if grammar and (params.min_tokens or not stop_token_ids):
            problem = "a constraint decides where the answer ends"
            message = f"{problem}, so min_tokens and ignore_eos cannot be used with one"
            raise checks.invalid("min_tokens" if params.min_tokens else "ignore_eos", message)

        state = RequestState(
            request_id=request.request_id or uuid.uuid4().hex,
            fingerprint=full_fingerprint,
            params=params,
            prompt_token_ids=prompt,
            num_dropped_messages=num_dropped,
            max_length=max_length,
            stop_token_ids=[token_id for token_id in stop_token_ids if token_id < self.vocab_size],
            sampling=build_sampling(params, self.vocab_size, self._options.seeds),
            logits_processing=build_logits_processing(
                params, grammar, self.generation_config, len(prompt), banned
            ),
            variant=variant,
            cache_salt=cache_salt_of(tenant, request.cache_salt, self._options.shares_cache),
            priority=request.priority,
            first_token_seconds=(request.first_token_target_ms or 0) / 1000,
        )
        stop_strings = self._stop_strings(params, answer_format, has_grammar=bool(grammar))
        self._add_choices(state, stop_strings, answer_format, request)
        return state

    def encode(self, prompt: Prompt, max_seq_len: int | None = None) -> Sequence[int]:
        """Returns the checked token ids of a chat, a string, or a list of ids."""
        if isinstance(prompt, Chat):
            prompt = self.template.encode(prompt)
        elif isinstance(prompt, str):
            prompt = self.tokenizer.encode(checks.text("prompt", prompt))
        # The length is checked first, so that a huge list is refused before each id is looked at.
        if max_seq_len and isinstance(prompt, Sized):
            _checked_max_length(len(prompt), None, max_seq_len)
        return checks.token_ids("token_ids", prompt, self.vocab_size)

    def decode(self, token_ids: object) -> str:
        checked = checks.token_ids("token_ids", token_ids, self.vocab_size, _MAX_DETOKENIZE_IDS)
        return self.tokenizer.decode(checked)

    def fingerprint(self, capabilities: Capabilities, model: str = "") -> str:
        """Returns the fingerprint of a replica's base model, or of the adapter `model` on it."""
        parts = {**capabilities.fingerprint_parts, "router settings": self._settings_digest}
        return with_adapter(model_fingerprint(parts), self._variant(model).adapter_digest)

    @property
    def adapter_names(self) -> list[str]:
        if self._adapters is None:
            return []
        return [name for name in self._adapters.names() if name not in self._options.model_names]

    def check_model(self, name: str) -> str:
        """Returns the name if it is served here. An empty name means the base model."""
        if not name or name in self._options.model_names:
            return self.model_name
        adapters = self.adapter_names
        if name in adapters:
            return name
        message = f"model {quote(name)} is not served here; {quote(self.model_name)} is"
        if adapters:
            message += f", with the adapters {quote(adapters)}"
        raise NanoserveError(Reason.UNKNOWN_MODEL, message, field="model")

    def _variant(self, model: str) -> Variant:
        """Names the request's adapter and its content. It is empty for the base model."""
        if self.check_model(model) == self.model_name or self._adapters is None:
            return Variant()
        return Variant(adapter=model, adapter_digest=self._adapters.digest(model))

    def _encode_to_fit(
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
            prompt, num_dropped = self.template.encode_truncated(prompt, max_prompt_tokens)
        # An empty string is not encoded, because some tokenizers would add a BOS to it.
        is_empty_string = isinstance(prompt, str) and not prompt
        if not (is_usual or is_empty_string):
            if isinstance(prompt, str):
                text = checks.text("prompt", prompt)
                prompt = self.tokenizer.encode(text, add_special_tokens=False)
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
            return self.tokenizer.frame(is_pair=False)
        return _NO_FRAME

    def _stop_token_ids(self, params: SamplingParams) -> set[int]:
        token_ids = set(checks.token_ids("stop_token_ids", params.stop_token_ids, self.vocab_size))
        if not params.ignore_eos:
            token_ids.update(self.generation_config.eos_token_ids)
        return token_ids

    def _stop_strings(
        self, params: SamplingParams, answer_format: AnswerFormat, has_grammar: bool
    ) -> StopStrings:
        strings = list(params.stop or ())
        # A grammar decides where the answer ends, so the model's own stop strings must not cut it.
        if not params.ignore_eos and not has_grammar:
            strings += self.generation_config.stop_strings
        if params.skip_special_tokens is False:
            return StopStrings(strings, {})
        hidden_tokens = self.tokenizer.hidden_tokens_in(strings)
        for marker in answer_format.marker_ids:  # these are spelt out for the parser
            hidden_tokens.pop(marker, None)
        return StopStrings(strings, hidden_tokens)

    def _add_choices(
        self,
        state: RequestState,
        stop_strings: StopStrings,
        answer_format: AnswerFormat,
        request: Request,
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
                tokenizer=self.tokenizer,
                stop_strings=stop_strings,
                parser=parser,
                needs_text_tokens=needs_text_tokens,
            )
            if resumed:
                self._resume_choice(state, choice, resumed[index])
            state.choices.append(choice)

    def _resume_choice(self, state: RequestState, choice: ChoiceState, so_far: ChoiceSoFar) -> None:
        limit = state.max_length - state.num_prompt_tokens
        token_ids = checks.token_ids("resume_token_ids", so_far.token_ids, self.vocab_size, limit)
        if so_far.is_finished:
            choice.resume_as_finished(token_ids)
        elif len(token_ids) == limit:
            problem = f"resume_token_ids has {len(token_ids):,} ids"
            message = f"{problem}, and the answer ends at {limit:,}"
            raise checks.invalid("resume_token_ids", message, limit=limit - 1, value=len(token_ids))
        elif token_ids:
            choice.resume(token_ids, state.stop_token_ids)


def _read_chat_template(given: str | None) -> str | None:
    """`given` is the name of a file, or else the template itself."""
    if given is None:
        return None
    is_text = ("{{" in given or "{%" in given) and not find_path(given)
    try:
        source = given if is_text else read_text_file(Path(given))
        compile_template(source)
    except (OSError, UnicodeError, jinja2.TemplateError) as error:
        message = f"cannot use chat_template {quote(given)}: {first_line(error)}"
        raise NanoserveError(Reason.INVALID_SETTING, message) from error
    return source


def _check_request_size(num_prompt_tokens: int, params: SamplingParams) -> None:
    """Bounds the memory that `n` and `prompt_logprobs` multiply a prompt into."""

    def check(field: str, factor_name: str, factor: int, limit: int) -> None:
        measure = f"the prompt's length times {factor_name}"
        checks.at_most(field, measure, num_prompt_tokens * factor, limit)

    check("n", "n", params.n or 1, _MAX_PROMPT_TOKENS_OVER_CHOICES)
    if params.prompt_logprobs is not None:
        factor = params.prompt_logprobs + 1
        check("prompt_logprobs", "prompt_logprobs + 1", factor, _MAX_PROMPT_LOGPROBS)


def _checked_max_length(num_prompt_tokens: int, max_tokens: int | None, max_seq_len: int) -> int:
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
