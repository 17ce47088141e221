"""`LLM`, which runs a model in the user's own process and returns whole answers.

Its methods also take what vLLM's do. `**unsupported` holds the keywords that are refused.
"""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import cycle
from numbers import Integral
from typing import TYPE_CHECKING, Any

from nanoserve.blocking_call import BlockingCall, UseTqdm, defer_ctrl_c
from nanoserve.common.api import checks
from nanoserve.common.api.chat import Chat, Json
from nanoserve.common.api.completion import Completion, GenerationError
from nanoserve.common.api.pooling import (
    EmbeddingInput,
    EmbeddingRequest,
    PoolingRequest,
    RankedDocument,
    RerankingRequest,
    as_inputs,
)
from nanoserve.common.api.request import MAX_LABEL_LENGTH, Request
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.cluster.protocol import pooled_values
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.llm_engine import LLMEngine
from nanoserve.router.text.pooling import ranking
from nanoserve.router.text.request_state import RequestState
from nanoserve.vllm_api.inputs import PromptDict, unpack_prompt
from nanoserve.vllm_api.lora import LoRARequest
from nanoserve.vllm_api.outputs import (
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
    build_output,
)
from nanoserve.vllm_api.unsupported import ATTRIBUTES, refuse_keywords

OnePrompt = str | Sequence[int] | PromptDict
Messages = Sequence[Json] | Chat
# Each of these is one value for all the prompts, or a list with one for each.
Params = SamplingParams | Sequence[SamplingParams] | None
Models = str | Sequence[str]
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Priorities = int | Sequence[int] | None

# A thread that waits for another's steps wakes this often, to notice Ctrl-C.
_WAKE_SECONDS = 0.1


class LLM(LLMEngine):
    """`LLM(model, **settings)`: the model is a Hugging Face name or a folder.

    Calls from several threads share their batches. The oldest call's thread steps the engine for
    all of them, while the others wait.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        super().__init__(model, **settings)
        self._calls: list[BlockingCall] = []  # oldest first; changed only under the lock

    def generate(
        self,
        prompts: OnePrompt | Iterable[OnePrompt] | None = None,
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        *,
        model: Models = "",
        priority: Priorities = 0,
        lora_request: Adapters = None,
        **unsupported: object,
    ) -> list[RequestOutput]:
        """Continues strings or lists of token ids, and returns the answers in the prompts' order.

        If a prompt is refused, nothing runs. If one fails while it runs, the others finish, and a
        GenerationError holds all the answers. `model` names an adapter, or `lora_request` gives its
        folder. These two, `sampling_params` and `priority` take one value, or one for each prompt.
        """
        refuse_keywords("generate", unsupported)  # older scripts give prompt_token_ids= alone
        items: list[Any]
        if isinstance(prompts, str | Mapping | None):
            items = [prompts]
        else:
            items = checks.items("prompts", prompts)
            if items and isinstance(items[0], Integral):  # these are the token ids of one prompt
                items = [items]
        return self._generate(items, sampling_params, model, priority, lora_request, use_tqdm)

    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: Params = None,
        use_tqdm: UseTqdm = True,
        *,
        model: Models = "",
        priority: Priorities = 0,
        lora_request: Adapters = None,
        tools: Sequence[Json] | None = None,
        chat_template_kwargs: Json | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        **unsupported: object,
    ) -> list[RequestOutput]:
        """Works as `generate` does, for one chat or a list of chats.

        A chat is a list of {"role": ..., "content": ...} messages, or a Chat. The keywords from
        `tools` on apply to every chat, over a Chat's own options.
        """
        refuse_keywords("chat", unsupported)
        items: list[Any]
        if isinstance(messages, Chat):
            items = [messages]
        else:
            items = checks.items("messages", messages)
            if not items or isinstance(items[0], Mapping):  # these are the messages of one chat
                items = [items]
        variables = checks.json_object("chat_template_kwargs", chat_template_kwargs or {})
        if add_generation_prompt is not None:
            flag = checks.flag("add_generation_prompt", add_generation_prompt)
            variables.setdefault("add_generation_prompt", flag)
        chats = [_as_chat(item, tools, variables, continue_final_message) for item in items]
        return self._generate(chats, sampling_params, model, priority, lora_request, use_tqdm)

    def embed(
        self,
        prompts: EmbeddingInput | PromptDict | Iterable[EmbeddingInput | PromptDict],
        use_tqdm: UseTqdm = True,
        *,
        truncate: bool = False,
        dimensions: int | None = None,
        prompt_name: str = "",
        **unsupported: object,
    ) -> list[EmbeddingRequestOutput]:
        """Returns an embedding for each text or list of token ids, in order.

        An input that is too long is refused, unless `truncate` is set. `dimensions` keeps only the
        first numbers, and `prompt_name` picks one of the model's own prompts, such as "query".
        """
        refuse_keywords("embed", unsupported)
        items = [prompts] if isinstance(prompts, Mapping) else as_inputs("inputs", prompts)
        unpacked = [unpack_prompt(item) for item in items]
        request = EmbeddingRequest(
            [each.prompt for each in unpacked],
            truncate=truncate,
            dimensions=dimensions,
            prompt_name=prompt_name,
        )
        salts = [checks.text("cache_salt", each.cache_salt, MAX_LABEL_LENGTH) for each in unpacked]
        embeddings = []
        for state in self._pool("embed", [request], use_tqdm, salts):
            values = pooled_values(self._pipeline.pooling.embedding(state, dimensions))
            embeddings.append(EmbeddingRequestOutput(values, state.prompt_token_ids))
        return embeddings

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        use_tqdm: UseTqdm = True,
        *,
        truncate: bool = False,
        top_n: int | None = None,
    ) -> list[RankedDocument]:
        """Scores each document against the query, and returns the `top_n` best, the best first."""
        listed = checks.items("documents", documents)
        request = RerankingRequest(query, listed, truncate=truncate, top_n=top_n)
        return ranking(self._pool("rerank", [request], use_tqdm), top_n)

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        /,
        *,
        use_tqdm: UseTqdm = True,
        truncate: bool = False,
        **unsupported: object,
    ) -> list[ScoringRequestOutput]:
        """Scores each document, in order, against one query or against a query of its own.

        With a model that embeds, the score is the cosine of the two embeddings.
        """
        refuse_keywords("score", unsupported)
        firsts: list[Any] = as_inputs("queries", queries)
        seconds: list[Any] = as_inputs("documents", documents)
        if len(firsts) not in (1, len(seconds)):
            message = f"there are {len(firsts)} queries and {len(seconds)} documents"
            raise checks.invalid("queries", f"{message}; give one query, or one for each")
        if self._capabilities.task == "embed":
            vectors = self.embed([*firsts, *seconds], use_tqdm, truncate=truncate)
            pairs = zip(cycle(vectors[: len(firsts)]), vectors[len(firsts) :], strict=False)
            scores = [_cosine(*pair) for pair in pairs]
        else:
            requests = [
                RerankingRequest(query, [document], truncate=truncate)
                for query, document in zip(cycle(firsts), seconds, strict=False)
            ]
            states = self._pool("rerank", requests, use_tqdm)
            scores = [pooled_values(state.choices[0].pooled)[0] for state in states]
        return [ScoringRequestOutput(ScoringOutput(score)) for score in scores]

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns a copy of the defaults from the model's generation_config.json."""
        return replace(self._pipeline.generation_config.defaults)

    if not TYPE_CHECKING:  # a type checker would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if name in ATTRIBUTES:
                raise AttributeError(f"nanoserve's LLM has no {name}; {ATTRIBUTES[name]}")
            return self.__getattribute__(name)  # raises the usual error

    def _generate(
        self,
        items: list[Any],
        params: Params,
        models: Models,
        priorities: Priorities,
        adapters: Adapters,
        use_tqdm: UseTqdm,
    ) -> list[RequestOutput]:
        self._check_task("generate")
        all_params = _one_per_prompt("sampling_params", params, len(items))
        all_models = self._model_names(models, adapters, len(items))
        all_priorities = _one_per_prompt("priorities", priorities or 0, len(items))
        default_params = SamplingParams()
        texts = []

        def unpack(index: int) -> Request:
            prompt, text, cache_salt = unpack_prompt(items[index])
            texts.append(text)
            return Request(
                prompt,
                default_params if all_params[index] is None else all_params[index],
                model=all_models[index],
                priority=all_priorities[index],
                cache_salt=cache_salt,
            )

        requests: list[RequestState] = []
        try:
            for request in self._prepare(map(unpack, range(len(items)))):
                requests.append(request)  # The count names a prompt that fails.
        except NanoserveError as error:
            raise error.reworded(f"prompt {len(requests)}: {error}") from None

        outputs = []
        for index, answer in enumerate(self._run(requests, use_tqdm)):
            tokenizer = self._pipeline.tokenizer if isinstance(items[index], Chat) else None
            outputs.append(build_output(answer, requests[index], texts[index], tokenizer))
        if failure := _summarize_failures(outputs):
            raise GenerationError(failure.reason, failure.message, list(outputs))
        return outputs

    def _model_names(self, models: Models, adapters: Adapters, num_prompts: int) -> list[str]:
        if adapters is None:
            return _one_per_prompt("models", models, num_prompts)
        if models:
            raise checks.invalid("lora_request", "model and lora_request cannot go together")
        listed = _one_per_prompt("lora_requests", adapters, num_prompts)
        return ["" if each is None else self._adapter_links.name_of(each) for each in listed]

    def _pool(
        self,
        task: str,
        requests: Sequence[PoolingRequest],
        use_tqdm: UseTqdm,
        cache_salts: Sequence[str] = (),
    ) -> list[RequestState]:
        """Runs the requests' inputs, each with its salt if any, and returns their states."""
        self._check_task(task)
        limits = self._engine.scheduler.limits
        states: list[RequestState] = []
        with self._recorder.span("text", "tokenize"):
            for request in requests:
                states += self._pipeline.pooling.prepare(request, limits, self._fingerprint)
        for state, cache_salt in zip(states, cache_salts, strict=False):
            state.cache_salt += cache_salt  # The requests have none, so this follows the tenant.
        if error := _summarize_failures(self._run(states, use_tqdm)):
            raise error
        return states

    def _run(self, requests: list[RequestState], use_tqdm: UseTqdm) -> list[Completion]:
        blocking_call = BlockingCall(requests, self._capabilities.task, use_tqdm)
        with closing(blocking_call) as call, defer_ctrl_c() as interrupts:
            try:
                with self._lock:
                    self._calls.append(call)
                    for request in requests:
                        self._submit(request, call.unread)
                while not call.is_done and not interrupts:
                    self._step_or_wait(call)
            finally:
                self._end_call(call)
        return call.answers()

    def _step_or_wait(self, call: BlockingCall) -> None:
        is_oldest = self._calls[0] is call
        if not is_oldest:
            call.wake_up.wait(_WAKE_SECONDS)
            call.wake_up.clear()
            return
        with self._lock:
            self._run_step()
            for open_call in self._calls:
                open_call.collect_pieces()

    def _end_call(self, call: BlockingCall) -> None:
        """Aborts the call's unfinished requests, and leaves the stepping to the next call."""
        with self._lock:
            for request_id in call.request_ids:
                self._end_request(request_id)
            if call in self._calls:
                self._calls.remove(call)
            if self._calls:
                self._calls[0].wake_up.set()


def _one_per_prompt(name: str, given: object, num_prompts: int) -> list[Any]:
    """Repeats a single value for every prompt, or checks that a list has one value for each."""
    if not isinstance(given, list | tuple):
        return [given] * num_prompts
    if len(given) != num_prompts:
        message = f"there are {num_prompts} prompts and {len(given)} {name}"
        raise NanoserveError(Reason.INVALID_FIELD, message)
    return list(given)


def _as_chat(
    given: Messages, tools: Sequence[Json] | None, variables: Json, continues: bool
) -> Chat:
    if not isinstance(given, Chat):
        return Chat(
            given, tools=tools or (), template_arguments=variables, continue_final_message=continues
        )
    if not (tools or variables or continues):
        return given
    return replace(
        given,
        tools=tools or given.tools,
        template_arguments={**(given.template_arguments or {}), **variables},
        continue_final_message=continues or given.continue_final_message,
    )


def _summarize_failures(answers: Sequence[Completion]) -> NanoserveError | None:
    errors = [(index, answer.error) for index, answer in enumerate(answers) if answer.error]
    if not errors:
        return None
    index, error = errors[0]
    summary = f"{len(errors):,} of {len(answers):,} requests failed"
    return error.reworded(f"{summary}; prompt {index}: {error}")


def _cosine(first: Sequence[float], second: Sequence[float]) -> float:
    lengths = math.hypot(*first) * math.hypot(*second)
    return sum(x * y for x, y in zip(first, second, strict=True)) / (lengths or 1)
