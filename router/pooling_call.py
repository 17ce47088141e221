"""Runs a call for embeddings or for reranking through the core, for gRPC and HTTP alike."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from nanoserve.common.api import checks
from nanoserve.common.api.completion import Usage
from nanoserve.common.api.pooling import EmbeddingRequest, PoolingRequest
from nanoserve.router.cluster.placement import Affinity
from nanoserve.router.cluster.streams import ModelCall
from nanoserve.router.cluster.versions import ServedModel
from nanoserve.router.core import Caller, Core
from nanoserve.router.text.request_state import RequestState

# A reranker reads the query once for each document, so the body's size does not bound the tokens.
MAX_CALL_TOKENS = 1 << 21
# A call's inputs run in batches of about this many steps, or of at most this many inputs. So a
# search query waits for one batch of a large indexing call, and not for all of it.
_STEPS_PER_BATCH = 4
_MAX_BATCH_INPUTS = 256
_MAX_SLEEP_SECONDS = 1  # so that a paused call soon sees a rate that has been raised
_BYTES_PER_INPUT = 128  # Preparing an input takes as long as tokenizing this much text.


@dataclass(frozen=True)
class PooledCall:
    """A finished call. The same model has computed all its inputs."""

    request_id: str
    model: ServedModel
    inputs: Sequence[RequestState]

    @property
    def usage(self) -> Usage:
        usages = [each.usage for each in self.inputs]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in usages),
            completion_tokens=0,
            cached_tokens=sum(usage.cached_tokens for usage in usages),
        )

    def embeddings(self, dimensions: int | None) -> Iterator[bytes]:
        """Yields each input's embedding, as little-endian float32."""
        pooling = self.model.pipeline.pooling
        return (pooling.embedding(each, dimensions) for each in self.inputs)


async def run_pooling(
    core: Core, request: PoolingRequest, num_bytes: int, caller: Caller
) -> PooledCall:
    """Checks every input before any of them runs. `num_bytes` is the size of the call's message."""
    tenant, record, _ = caller
    record.request_id = request.request_id or record.request_id
    deployment = await core.route(request.model, request.task, caller)
    model = deployment.dispatcher.model_for_new_call(request.fingerprint)

    def tokenize() -> list[RequestState]:
        with core.tokenizing():
            return _prepare(request, model, tenant.name)

    cost = num_bytes + request.num_inputs * _BYTES_PER_INPUT
    inputs = await core.text_threads.run(cost, tokenize, tenant.name)
    record.requests = inputs

    has_started = False
    for batch in _batches(inputs, _STEPS_PER_BATCH * model.capabilities.max_num_batched_tokens):
        if has_started:
            await _pause_for_rate(caller)
        # Once a call has started, it is never refused, and never moves to another model.
        call = ModelCall(
            record,
            model,
            is_pinned=bool(request.fingerprint),
            requests=batch,
            affinities=[Affinity()] * len(batch),
            has_started=has_started,
        )
        async with aclosing(core.stream(call, caller)) as pieces:
            async for _ in pieces:
                pass  # The results stay in the inputs' states.
        model = call.model
        has_started = True
    return PooledCall(record.request_id, model, inputs)


async def _pause_for_rate(caller: Caller) -> None:
    """Holds back a call's next batch while its key is far past its token rate."""
    while seconds := caller.tenant.input_pause_seconds:
        seconds = min(seconds, _MAX_SLEEP_SECONDS)
        await asyncio.sleep(seconds)
        caller.record.paused_seconds += seconds


def _prepare(request: PoolingRequest, model: ServedModel, tenant: str) -> list[RequestState]:
    inputs = []
    num_tokens = 0
    pooling = model.pipeline.pooling
    for state in pooling.prepare(request, model.capabilities, model.fingerprint, tenant):
        inputs.append(state)
        num_tokens += state.num_prompt_tokens
        if num_tokens > MAX_CALL_TOKENS:
            field = "inputs" if isinstance(request, EmbeddingRequest) else "documents"
            measure = f"the tokens of the call's first {len(inputs):,} inputs"
            checks.at_most(field, measure, num_tokens, MAX_CALL_TOKENS)
    return inputs


def _batches(inputs: Sequence[RequestState], max_tokens: int) -> Iterator[list[RequestState]]:
    batch: list[RequestState] = []
    num_tokens = 0
    for each in inputs:
        batch.append(each)
        num_tokens += each.num_prompt_tokens
        if num_tokens >= max_tokens or len(batch) == _MAX_BATCH_INPUTS:
            yield batch
            batch = []
            num_tokens = 0
    if batch:
        yield batch
