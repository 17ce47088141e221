"""Turns a Request into a RequestState that is ready to run. gRPC, HTTP and `LLM` all use it."""

import uuid
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat
from nanoserve.common.api.request import Prompt, Request
from nanoserve.common.cluster.fingerprint import digest, model_fingerprint, with_adapter
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.protos.worker_pb2 import Capabilities, TextAssets, Variant
from nanoserve.router.text.adapter_copies import AdapterCopy
from nanoserve.router.text.answer_format import AnswerFormat
from nanoserve.router.text.bad_words import BadWordEncoder
from nanoserve.router.text.call_limits import CallLimits, check_request_size
from nanoserve.router.text.chat.render_limits import time_limit
from nanoserve.router.text.chat.template import ChatTemplate
from nanoserve.router.text.choices import add_choices
from nanoserve.router.text.format_detection import ModelFormats
from nanoserve.router.text.generation_config import GenerationConfig
from nanoserve.router.text.pooling import PoolingPipeline
from nanoserve.router.text.prompt_encoder import PromptEncoder, checked_max_length
from nanoserve.router.text.request_state import RequestState, cache_salt_of, check_same_model
from nanoserve.router.text.sampling import build_sampling
from nanoserve.router.text.shared_options import SharedOptions
from nanoserve.router.text.text_options import TextOptions
from nanoserve.router.text.tokenizer import Tokenizer

_MAX_DETOKENIZE_IDS = 1 << 20
_MAX_DECODED_BYTES = 16 << 20


class TextPipeline:
    """A model's tokenizer, chat template and generation config. Threads may share it."""

    def __init__(self, assets: TextAssets, options: TextOptions) -> None:
        self.model_name = options.model_name
        self.tokenizer = Tokenizer(assets)
        self.vocab_size = min(assets.vocab_size, self.tokenizer.size)
        templates = dict(assets.chat_templates)
        if options.chat_template is not None:
            templates = {"default": options.chat_template}
        with time_limit():  # These two render some hundred samples.
            self.template = ChatTemplate(templates, self.tokenizer, options.allow_control_tokens)
            self.formats = ModelFormats(
                self.template, self.tokenizer, options.tool_format, options.reasoning_format
            )
        self.template.set_default_arguments(options.template_arguments)
        self.generation_config = GenerationConfig(
            assets, self.vocab_size, options.generation_overrides, self.model_name
        )
        self._prompts = PromptEncoder(self.tokenizer, self.template, self.vocab_size)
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
        """Is `prepare_all` for one request."""
        return next(self.prepare_all([request], max_seq_len, tenant, fingerprint))

    def prepare_all(
        self,
        requests: Iterable[Request],
        max_seq_len: int,
        tenant: str = "",
        fingerprint: str = "",
        limits: CallLimits | None = None,
    ) -> Iterator[RequestState]:
        """Tokenizes requests, fills in the model's defaults, and checks them against the limits.

        Neighbours that have the same SamplingParams object share all the work on it.
        `fingerprint` is the base model's. Different tenants never share cached blocks.
        """
        variants: dict[str, tuple[Variant, AdapterCopy | None]] = {}  # by the model's name
        options = None
        for request in requests:
            if request.model not in variants:
                variants[request.model] = self._variant(request.model, names_others=not tenant)
            variant, adapter_copy = variants[request.model]
            full_fingerprint = with_adapter(fingerprint, variant.adapter_digest)
            if request.fingerprint != fingerprint:
                name = quote(request.model or self.model_name)
                check_same_model(name, full_fingerprint, request.fingerprint)
            if options is None or options.given is not request.sampling:
                options = self._share(request, tenant)
            cache_salt = cache_salt_of(tenant, request.cache_salt, self._options.shares_cache)
            state = self._make_state(
                request, options, variant, full_fingerprint, cache_salt, max_seq_len, limits
            )
            state.adapter_copy = adapter_copy
            yield state

    def encode(self, prompt: Prompt, add_special_tokens: bool | None = None) -> Sequence[int]:
        """Returns a prompt's token ids. By default, only a string gets special tokens."""
        return self._prompts.encode(prompt, add_special_tokens)

    def decode(self, token_ids: object) -> str:
        checked = checks.token_ids("token_ids", token_ids, self.vocab_size, _MAX_DETOKENIZE_IDS)
        self.check_text_size("token_ids", [checked])
        return self.tokenizer.decode(checked)

    def check_text_size(self, name: str, id_lists: Iterable[Sequence[int]]) -> None:
        """Bounds the text of a caller's ids before it is made. A token may have 100 bytes."""
        name_of = self.tokenizer.token_name
        num_bytes = sum(len(name_of(token_id)) for ids in id_lists for token_id in ids)
        checks.at_most(name, f"the bytes of text in {name}", num_bytes, _MAX_DECODED_BYTES)

    def fingerprint(self, capabilities: Capabilities, model: str = "") -> str:
        """Returns the fingerprint of a replica's base model, or of the adapter `model` on it."""
        parts = {**capabilities.fingerprint_parts, "router settings": self._settings_digest}
        variant, _ = self._variant(model, names_others=False)
        return with_adapter(model_fingerprint(parts), variant.adapter_digest)

    @property
    def adapter_names(self) -> list[str]:
        if self._adapters is None:
            return []
        return [name for name in self._adapters.names() if name not in self._options.model_names]

    def check_model(self, name: str, names_others: bool = True) -> str:
        """Returns the name if it is served here. An empty name means the base model.

        Without `names_others`, the error hides what is served, which a key may not be told.
        """
        if not name or name in self._options.model_names:
            return self.model_name
        adapters = self.adapter_names
        if name in adapters:
            return name
        message = f"model {quote(name)} is not served here"
        if names_others:
            message += f"; {quote(self.model_name)} is"
            message += f", with the adapters {quote(adapters)}" if adapters else ""
        raise NanoserveError(Reason.UNKNOWN_MODEL, message, field="model")

    def _variant(self, model: str, names_others: bool) -> tuple[Variant, AdapterCopy | None]:
        """Names the request's adapter and its content. It is empty for the base model."""
        if self.check_model(model, names_others) == self.model_name or self._adapters is None:
            return Variant(), None
        adapter_digest, adapter_copy = self._options.adapter_copies.pin(model)
        return Variant(adapter=model, adapter_digest=adapter_digest), adapter_copy

    def _share(self, request: Request, tenant: str) -> SharedOptions:
        config = self.generation_config
        return SharedOptions(
            request.sampling, config, self.tokenizer, self._bad_words, self.vocab_size, tenant
        )

    def _make_state(
        self,
        request: Request,
        options: SharedOptions,
        variant: Variant,
        fingerprint: str,
        cache_salt: str,
        max_seq_len: int,
        limits: CallLimits | None,
    ) -> RequestState:
        params = options.params
        prompt, num_dropped = self._prompts.encode_to_fit(request.prompt, params, max_seq_len)
        check_request_size(len(prompt), params)
        max_tokens = params.max_tokens
        if max_tokens and request.clamps_max_tokens:
            max_tokens = min(max_tokens, max_seq_len - len(prompt))
        max_length = checked_max_length(len(prompt), max_tokens, max_seq_len)
        logprobs_end = None
        if limits:
            limits.add_prompt(len(prompt))
            if limits.max_answer_tokens and len(prompt) + limits.max_answer_tokens < max_length:
                max_length = logprobs_end = len(prompt) + limits.max_answer_tokens

        answer_format = AnswerFormat()
        banned_token_ids = []
        if isinstance(request.prompt, Chat):
            answer_format = self.formats.answer_format(request.prompt, prompt)
            banned_token_ids = self.template.banned_token_ids(request.prompt, self.vocab_size)
        rules = options.rules(answer_format, banned_token_ids)

        state = RequestState(
            request_id=request.request_id or uuid.uuid4().hex,
            fingerprint=fingerprint,
            params=params,
            prompt_token_ids=prompt,
            num_dropped_messages=num_dropped,
            max_length=max_length,
            stop_token_ids=options.stop_token_ids,
            sampling=build_sampling(params, self.vocab_size, self._options.seeds),
            logits_processing=rules.logits_processing,
            variant=variant,
            cache_salt=cache_salt,
            priority=request.priority,
            first_token_seconds=(request.first_token_target_ms or 0) / 1000,
        )
        add_choices(state, request, self.tokenizer, rules.stop_strings, answer_format, logprobs_end)
        return state
