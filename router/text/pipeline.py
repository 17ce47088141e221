"""From a request to an answer that is ready to submit. Every front goes through here."""

import hashlib
import uuid
from collections.abc import Sequence, Sized
from dataclasses import replace
from functools import partial
from itertools import count

from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat
from nanoserve.common.api.request import ChoiceSoFar, Prompt, Request
from nanoserve.common.api.sampling_params import SamplingParams, set_fields
from nanoserve.common.cluster.fingerprint import digest, model_fingerprint, with_adapter
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.protos.scheduler_pb2 import Submission
from nanoserve.protos.worker_pb2 import Capabilities, TextAssets, Variant
from nanoserve.router.cluster.placement import affinity_of
from nanoserve.router.text.answer_format import AnswerFormat
from nanoserve.router.text.answer_parser import AnswerParser
from nanoserve.router.text.chat_template import ChatTemplate
from nanoserve.router.text.choice_state import Generation
from nanoserve.router.text.detokenizer import StopStrings
from nanoserve.router.text.generation_config import GenerationConfig
from nanoserve.router.text.options import TextOptions
from nanoserve.router.text.request_state import Answer
from nanoserve.router.text.sampling import sampling_for, shaping_for
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.router.text.truncation import fit

_MAX_DETOKENIZE_IDS = 1 << 20
_MAX_TOKENS_OVER_CHOICES = 1 << 21  # each choice holds a copy of the prompt
_MAX_PROMPT_LOGPROBS = 1 << 17
_SEED_STRIDE = 0x9E3779B97F4A7C15  # between choices, so that neighbouring seeds share none


class TextPipeline:
    """A model's tokenizer, chat template and generation settings. Threads may share it."""

    def __init__(self, assets: TextAssets, options: TextOptions) -> None:
        self.model_name = options.model_name
        self.tokenizer = Tokenizer(assets)
        templates = dict(assets.chat_templates)
        if options.chat_template is not None:
            templates = {"default": options.chat_template}
        self.template = ChatTemplate(
            templates, self.tokenizer, options.tool_format, options.allow_control_tokens
        )
        self.vocab_size = min(assets.vocab_size, self.tokenizer.size)
        overrides = options.generation_overrides
        self.generation = GenerationConfig(assets, self.vocab_size, overrides, self.model_name)
        own_settings = self.template.source, options.allow_control_tokens, options.tool_format
        self._own_terms = {"router settings": digest([*own_settings, overrides])}
        self._ids = count()
        self._adapters = options.adapters

    def fingerprint(self, engine: Capabilities, model: str = "") -> str:
        """The base model's on that engine, or that of the adapter which `model` names."""
        base = model_fingerprint({**engine.fingerprint_parts, **self._own_terms})
        return with_adapter(base, self._variant(model).adapter_digest)

    @property
    def adapter_names(self) -> list[str]:
        return [n for n in self._adapters.names() if n != self.model_name] if self._adapters else []

    def check_model(self, name: str) -> str:
        """Returns the name, or the default's."""
        if name and name != self.model_name and name not in (adapters := self.adapter_names):
            message = f"model {quote(name)} is not served here; {quote(self.model_name)} is"
            others = f", with the adapters {quote(adapters)}" if adapters else ""
            raise NanoserveError(Reason.UNKNOWN_MODEL, message + others)
        return name or self.model_name

    def encode(self, prompt: Prompt, max_seq_len: int | None = None) -> Sequence[int]:
        if isinstance(prompt, Chat):
            prompt = self.template.encode(prompt)
        elif isinstance(prompt, str):
            prompt = self.tokenizer.encode(checks.text("prompt", prompt))
        if max_seq_len and isinstance(prompt, Sized):  # before each id of a huge list is looked at
            _max_length(len(prompt), None, max_seq_len)
        return checks.token_ids("token_ids", prompt, self.vocab_size)

    def decode(self, token_ids: object) -> str:
        limits = self.vocab_size, _MAX_DETOKENIZE_IDS
        return self.tokenizer.decode(checks.token_ids("token_ids", token_ids, *limits))

    def prepare(
        self, request: Request, max_seq_len: int, tenant: str = "", fingerprint: str = ""
    ) -> Answer:
        """`fingerprint` is the base model's. Different tenants never share cached blocks."""
        variant = self._variant(request.model)
        own_fingerprint = with_adapter(fingerprint, variant.adapter_digest)
        if request.fingerprint not in ("", fingerprint, own_fingerprint):
            name = quote(request.model or self.model_name)
            message = f"{name} is now {own_fingerprint}, and not {quote(request.fingerprint)}"
            raise NanoserveError(Reason.MODEL_CHANGED, f"the model has changed: {message}")
        params = replace(self.generation.defaults, **set_fields(request.sampling))
        prompt, num_dropped = self._fit_prompt(request.prompt, params.max_tokens, max_seq_len)
        _check_size(len(prompt), params)
        form = AnswerFormat()
        if isinstance(request.prompt, Chat):
            form = self.template.answer_format(request.prompt, prompt)
        own_stops = checks.token_ids("stop_token_ids", params.stop_token_ids, self.vocab_size)
        stop_ids = set(own_stops)
        if not params.ignore_eos:
            stop_ids.update(self.generation.eos_token_ids)
        shared = Submission(
            token_ids=prompt,
            num_prompt_tokens=len(prompt),
            max_length=_max_length(len(prompt), params.max_tokens, max_seq_len),
            stop_token_ids=[token_id for token_id in stop_ids if token_id < self.vocab_size],
            sampling=sampling_for(params, self.vocab_size),
            logits_processing=shaping_for(
                params,
                form,
                self.tokenizer,
                self.vocab_size,
                may_stop=bool(stop_ids),
                generation_config=self.generation,
                num_prompt_tokens=len(prompt),
            ),
            logprobs=params.logprobs,
            cache_salt=f"{tenant}:{request.cache_salt}",
            priority=request.priority,
            first_token_seconds=(request.first_token_target_ms or 0) / 1000,
            variant=variant,
        )
        stop_strings = list(params.stop or ())
        if not (
            params.ignore_eos or shared.logits_processing.grammar
        ):  # a grammar knows where it ends
            stop_strings += self.generation.stop_strings
        stop = StopStrings(stop_strings, self.tokenizer.unseen_tokens_in(stop_strings))
        request_id = request.request_id or uuid.uuid4().hex
        answer = Answer(request_id, shared.sampling.seed, own_fingerprint, [], num_dropped)
        for so_far in request.resumed or [ChoiceSoFar()] * (params.n or 1):
            answer.choices.append(self._choice(answer, shared, params, stop, form, so_far))
        affinity = affinity_of(request.prompt, prompt, f"{variant.adapter}/{shared.cache_salt}")
        for choice in answer.choices:
            choice.affinity = affinity
        if params.prompt_logprobs is not None and not request.resumed:
            answer.choices[0].submission.prompt_logprobs = params.prompt_logprobs
        return answer

    def _variant(self, model: str) -> Variant:
        if self.check_model(model) == self.model_name or not self._adapters:
            return Variant()
        return Variant(adapter=model, adapter_digest=self._adapters.digest(model))

    def _fit_prompt(
        self, prompt: Prompt, max_tokens: int | None, max_seq_len: int
    ) -> tuple[Sequence[int], int]:
        num_dropped = 0
        if isinstance(prompt, Chat) and prompt.drop_oldest_turns:
            room = max_tokens or max(max_seq_len // 8, 1)
            encode = partial(self.template.encode, prompt)
            prompt, num_dropped = fit(prompt.messages, encode, max_seq_len - room)
        # Some tokenizers add a BOS even to no text at all.
        is_blank = isinstance(prompt, str) and not prompt
        if is_blank or not (token_ids := self.encode(prompt, max_seq_len)):
            raise NanoserveError(Reason.EMPTY_PROMPT, "the prompt is empty")
        return token_ids, num_dropped

    def _choice(
        self,
        answer: Answer,
        shared: Submission,
        params: SamplingParams,
        stop: StopStrings,
        form: AnswerFormat,
        so_far: ChoiceSoFar,
    ) -> Generation:
        index, submission = len(answer.choices), Submission(id=next(self._ids))
        submission.MergeFrom(shared)
        submission.sampling.seed = (answer.seed + index * _SEED_STRIDE + 2**63) % 2**64 - 2**63
        parser = None
        if form != AnswerFormat():
            # The same after a resume, which repeats the request's id.
            call_id = hashlib.sha256(f"{answer.seed} {index} {answer.request_id}".encode())
            parser = AnswerParser(form, f"call_{call_id.hexdigest()[:20]}")
        generation = Generation(submission, params, stop, self.tokenizer, parser)
        room = shared.max_length - shared.num_prompt_tokens
        resumed = checks.token_ids("resume_token_ids", so_far.token_ids, self.vocab_size, room)
        if so_far.is_finished:
            submission.token_ids.extend(resumed)
            generation.finish_reason = "stop"
        elif len(resumed) == room:
            message = f"resume_token_ids has {len(resumed):,} ids, and the answer ends at {room:,}"
            raise NanoserveError(Reason.INVALID_FIELD, message)
        elif resumed:
            generation.replay(resumed)
        return generation


def _check_size(num_prompt_tokens: int, params: SamplingParams) -> None:
    num_scores = 0 if params.prompt_logprobs is None else params.prompt_logprobs + 1
    for what, factor, limit in (
        ("n", params.n or 1, _MAX_TOKENS_OVER_CHOICES),
        ("prompt_logprobs + 1", num_scores, _MAX_PROMPT_LOGPROBS),
    ):
        if (size := factor * num_prompt_tokens) > limit:
            checks.refuse(f"the prompt's length times {what}", f"{limit:,} at most", size)


def _max_length(num_prompt_tokens: int, max_tokens: int | None, max_seq_len: int) -> int:
    if num_prompt_tokens + (max_tokens or 1) > max_seq_len:
        answer = f"max_tokens is {max_tokens:,}" if max_tokens else "the answer needs 1"
        message = f"the prompt has {num_prompt_tokens:,} tokens and {answer}; "
        # Libraries for OpenAI's API know this failure by these words.
        limit = f"this model's maximum context length is {max_seq_len:,} (max_seq_len)"
        raise NanoserveError(Reason.PROMPT_TOO_LONG, message + limit)
    return max_seq_len if max_tokens is None else num_prompt_tokens + (max_tokens or 1)
