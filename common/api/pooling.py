"""The validated requests for embeddings and for reranking, and their protobuf messages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

from nanoserve.common.api import checks
from nanoserve.common.api.request import check_routing_fields
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos import inference_pb2 as pb

MAX_INPUTS = 2048  # the texts or documents of one call to a server

EmbeddingInput = str | Sequence[int]

_MAX_COUNT = 2**31 - 1
# The request classes and their protobuf messages have these fields under the same names.
_SHARED_FIELDS = "request_id", "model", "priority", "cache_salt", "fingerprint", "truncate"


class RankedDocument(NamedTuple):
    """A document's place in the caller's list, and how well it answers the query."""

    index: int  # type: ignore[assignment]  # It hides the tuple's method.
    score: float


@dataclass(frozen=True, kw_only=True)
class PoolingRequest:
    """The options that embedding and reranking share. See EmbedRequest in inference.proto."""

    task: ClassVar[str]  # the `Capabilities.task` of a model that can serve it

    request_id: str = ""
    model: str = ""
    priority: int = 0
    cache_salt: str = ""
    fingerprint: str = ""
    truncate: bool = False
    # Every input is truncated to this many tokens, with its special tokens.
    max_input_tokens: int | None = None

    def __post_init__(self) -> None:
        check_routing_fields(self)
        checks.flag("truncate", self.truncate)

    @property
    def num_inputs(self) -> int:
        raise NotImplementedError


@dataclass(frozen=True)
class EmbeddingRequest(PoolingRequest):
    """Texts, or lists of token ids, that each get an embedding."""

    task = "embed"

    inputs: Sequence[EmbeddingInput]
    _: KW_ONLY
    dimensions: int | None = None
    prompt_name: str = ""

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("dimensions", self.dimensions, 1, _MAX_COUNT)
        checks.text("prompt_name", self.prompt_name)
        for index, each in enumerate(self.inputs):
            if isinstance(each, str):
                checks.text(f"inputs[{index}]", each)
            elif isinstance(each, bytes | Mapping) or not isinstance(each, Iterable):
                checks.refuse(f"inputs[{index}]", "a text or a list of token ids", each)
            elif self.prompt_name:
                checks.refuse("prompt_name", "empty with token ids", self.prompt_name)

    @property
    def num_inputs(self) -> int:
        return len(self.inputs)


@dataclass(frozen=True)
class RerankingRequest(PoolingRequest):
    """Documents to score against a query, and to sort."""

    task = "rerank"

    query: str
    documents: Sequence[str]
    _: KW_ONLY
    top_n: int | None = None
    max_document_tokens: int | None = None  # Every document is truncated to this many.

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.integer("top_n", self.top_n, 1, _MAX_COUNT)
        if not checks.text("query", self.query):
            raise NanoserveError(Reason.EMPTY_PROMPT, "the query is empty", field="query")
        for index, document in enumerate(self.documents):
            checks.text(f"documents[{index}]", document)

    @property
    def num_inputs(self) -> int:
        return len(self.documents)


def as_inputs(name: str, value: object, max_count: int | None = None) -> list[EmbeddingInput]:
    """Accepts one text, one list of token ids, or a list of either, and returns such a list."""
    if isinstance(value, str):
        return [value]
    if value is None:
        checks.refuse(name, "a text or a list", value)
    items = checks.items(name, value)
    if items and isinstance(items[0], Integral):
        return [items]
    return checks.items(name, items, max_count)


def embedding_request_from_proto(message: pb.EmbedRequest) -> EmbeddingRequest:
    inputs: list[EmbeddingInput] = []
    for each in checks.items("inputs", message.inputs, MAX_INPUTS):
        inputs.append(each.token_ids.ids if each.HasField("token_ids") else each.text)
    return EmbeddingRequest(
        inputs,
        dimensions=message.dimensions if message.HasField("dimensions") else None,
        prompt_name=message.prompt_name,
        **_shared_fields(message),
    )


def embedding_request_to_proto(request: EmbeddingRequest) -> pb.EmbedRequest:
    message = pb.EmbedRequest(
        dimensions=request.dimensions, prompt_name=request.prompt_name, **_shared_fields(request)
    )
    for index, each in enumerate(request.inputs):
        if isinstance(each, str):
            message.inputs.add(text=each)
        else:
            message.inputs.add(token_ids={"ids": checks.token_ids(f"inputs[{index}]", each)})
    return message


def reranking_request_from_proto(message: pb.RerankRequest) -> RerankingRequest:
    return RerankingRequest(
        message.query,
        checks.items("documents", message.documents, MAX_INPUTS),
        top_n=message.top_n if message.HasField("top_n") else None,
        **_shared_fields(message),
    )


def reranking_request_to_proto(request: RerankingRequest) -> pb.RerankRequest:
    return pb.RerankRequest(
        query=request.query,
        documents=request.documents,
        top_n=request.top_n,
        **_shared_fields(request),
    )


def _shared_fields(source: PoolingRequest | pb.EmbedRequest | pb.RerankRequest) -> dict[str, Any]:
    return {name: getattr(source, name) for name in _SHARED_FIELDS}
