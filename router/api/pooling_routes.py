"""OpenAI's /v1/embeddings, and /v1/rerank in the shape that Cohere's and Jina's APIs share."""

import base64
from collections.abc import Mapping
from typing import Any

from starlette.routing import Route

from nanoserve.common.api import checks
from nanoserve.common.api.pooling import MAX_INPUTS, EmbeddingRequest, RerankingRequest, as_inputs
from nanoserve.common.cluster.protocol import pooled_values
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.router.api.http_call import Body, HttpCall, LargeBody, post_route
from nanoserve.router.api.large_json import LazyList
from nanoserve.router.api.openai.errors import OPENAI
from nanoserve.router.core import Caller, Core
from nanoserve.router.pooling_call import PooledCall, run_pooling
from nanoserve.router.text.pooling import ranking

# These go into the request under their own names.
_REQUEST_FIELDS = "model", "request_id", "priority", "cache_salt", "fingerprint"
# `truncate` is ours, `truncation` is Jina's and Voyage's, and `truncate_prompt_tokens` is vLLM's.
_TRUNCATION_FIELDS = "truncate", "truncation", "truncate_prompt_tokens"
_SHARED_FIELDS = *_REQUEST_FIELDS, *_TRUNCATION_FIELDS, "user"
EMBEDDING_FIELDS = *_SHARED_FIELDS, "input", "encoding_format", "dimensions", "prompt_name"
_RERANK_OPTIONS = "top_n", "return_documents", "max_tokens_per_doc", "rank_fields"
RERANK_FIELDS = *_SHARED_FIELDS, "query", "documents", *_RERANK_OPTIONS

_WHOLE_CONTEXT = -1  # as the value of truncate_prompt_tokens
_MAX_COUNT = 2**31 - 1


class PoolingRoutes:
    """Answers POST /v1/embeddings and POST /v1/rerank."""

    def __init__(self, core: Core) -> None:
        self._core = core

    def routes(self) -> list[Route]:
        return [
            post_route(self._core, "/v1/embeddings", "embed", self._embed, OPENAI),
            post_route(self._core, "/v1/rerank", "rerank", self._rerank, OPENAI),
            # Cohere's current clients call this path.
            post_route(self._core, "/v2/rerank", "rerank", self._rerank, OPENAI),
        ]

    async def _embed(self, http_call: HttpCall, caller: Caller) -> LargeBody:
        request, is_base64 = await http_call.process_body(caller, parse_embedding_call)
        pooled = await run_pooling(self._core, request, http_call.num_bytes, caller)
        rows = enumerate(pooled.embeddings(request.dimensions))
        items = (embedding_item(index, row, is_base64) for index, row in rows)
        body = _describe_call(pooled) | {"data": LazyList(items, batch_size=1)}
        return LargeBody(body, sum(len(each.choices[0].pooled) for each in pooled.inputs))

    async def _rerank(self, http_call: HttpCall, caller: Caller) -> LargeBody:
        request, returns_documents = await http_call.process_body(caller, _parse_rerank_call)
        pooled = await run_pooling(self._core, request, http_call.num_bytes, caller)
        results = []
        for index, score in ranking(pooled.inputs, request.top_n):
            result: Body = {"index": index, "relevance_score": score}
            if returns_documents:
                result["document"] = {"text": request.documents[index]}
            results.append(result)
        return LargeBody(_describe_call(pooled) | {"results": results}, http_call.num_bytes)


def parse_embedding_call(body: object) -> tuple[EmbeddingRequest, bool]:
    """Also returns whether the embeddings are wanted in base64."""
    given = checks.mapping("the request", body, EMBEDDING_FIELDS)
    encoding_format = given.get("encoding_format", "float")
    if encoding_format not in ("float", "base64"):
        checks.refuse("encoding_format", "'float' or 'base64'", encoding_format)
    request = EmbeddingRequest(
        as_inputs("input", given.get("input"), MAX_INPUTS),
        dimensions=given.get("dimensions"),
        prompt_name=given.get("prompt_name", ""),
        **_parse_shared_fields(given),
    )
    return request, encoding_format == "base64"


def _parse_rerank_call(body: object) -> tuple[RerankingRequest, bool]:
    """Also returns whether the reply should repeat the documents."""
    given = checks.mapping("the request", body, RERANK_FIELDS)
    if given.get("rank_fields", ["text"]) != ["text"]:
        checks.refuse("rank_fields", "['text']", given["rank_fields"])
    if "documents" not in given:
        checks.refuse("documents", "a list", None)
    documents = checks.items("documents", given["documents"], MAX_INPUTS)
    max_tokens = checks.integer(
        "max_tokens_per_doc", given.get("max_tokens_per_doc"), 1, _MAX_COUNT
    )
    if max_tokens:
        given.setdefault("truncate", True)
    request = RerankingRequest(
        checks.text("query", given.get("query")),
        [_document_text(index, document) for index, document in enumerate(documents)],
        top_n=given.get("top_n"),
        max_document_tokens=max_tokens,
        **_parse_shared_fields(given),
    )
    return request, checks.flag("return_documents", given.get("return_documents", True))


def _document_text(index: int, document: Any) -> Any:
    """A document is a string, or an object. As with Cohere, only an object's `text` is ranked."""
    if not isinstance(document, Mapping):
        return document
    if "text" not in document or "image" in document:
        message = f"documents[{index}] must have a 'text', and only text is supported"
        raise NanoserveError(Reason.INVALID_FIELD, message, field=f"documents[{index}]")
    return document["text"]


def _parse_shared_fields(given: Mapping[str, Any]) -> dict[str, Any]:
    fields = {name: given[name] for name in _REQUEST_FIELDS if name in given}
    flags = [checks.flag(name, given.get(name)) for name in ("truncate", "truncation")]
    length = given.get("truncate_prompt_tokens")
    fields["truncate"] = any(flags) or length == _WHOLE_CONTEXT
    if length != _WHOLE_CONTEXT:
        fields["max_input_tokens"] = checks.integer("truncate_prompt_tokens", length, 1, _MAX_COUNT)
    return fields


def embedding_item(index: int, row: bytes, is_base64: bool) -> Body:
    """Returns an entry of the reply's `data`. `row` is little-endian float32."""
    embedding = base64.b64encode(row).decode() if is_base64 else pooled_values(row)
    return {"object": "embedding", "index": index, "embedding": embedding}


def _describe_call(pooled: PooledCall) -> Body:
    model = pooled.model
    num_tokens = pooled.usage.prompt_tokens
    return pooling_reply_fields(pooled.request_id, model.name, model.fingerprint, num_tokens)


def pooling_reply_fields(request_id: str, model: str, fingerprint: str, num_tokens: int) -> Body:
    return {
        "id": request_id,
        "object": "list",
        "model": model,
        "system_fingerprint": fingerprint,
        "usage": {"prompt_tokens": num_tokens, "total_tokens": num_tokens},
    }
