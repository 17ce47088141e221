"""What the gRPC and the HTTP front share: from a caller's requests to pieces of the answers."""

import threading
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from nanoserve.common.api.chat import Chat
from nanoserve.common.api.completion import Completion
from nanoserve.common.api.request import Request
from nanoserve.common.config.adapter_files import adapter_fault
from nanoserve.common.errors import TURNED_AWAY
from nanoserve.common.telemetry.spans import Recorder
from nanoserve.router.auth import Gate, Tenant
from nanoserve.router.call_record import CallRecord, Observer
from nanoserve.router.cluster.dispatcher import Dispatcher
from nanoserve.router.cluster.served_models import ServedModel
from nanoserve.router.text.pipeline import TextPipeline
from nanoserve.router.text.request_state import Answer
from nanoserve.router.text_threads import LIGHT_BYTES, HeavyWork


class Caller(NamedTuple):
    tenant: Tenant
    record: CallRecord


class Prepared(NamedTuple):
    """A call's answers before they run, and the model that they were prepared for."""

    answers: list[Answer]
    model: ServedModel
    is_pinned: bool  # no other model may answer: the request names a fingerprint, or resumes


@dataclass(frozen=True)
class Core:
    """Admits a call, prepares its requests, and streams their answers."""

    dispatcher: Dispatcher
    gate: Gate
    observer: Observer
    recorder: Recorder
    heavy_work: HeavyWork = field(default_factory=HeavyWork)

    @property
    def model_name(self) -> str:
        return self.dispatcher.models.name

    @property
    def pipeline(self) -> TextPipeline:
        """The text pipeline of the model that gets new requests."""
        return self.dispatcher.models.pipeline

    @contextmanager
    def admit(
        self, call: str, headers: Mapping[str, str], timeout_seconds: float | None = None
    ) -> Iterator[Caller]:
        with (
            self.observer.watch(call, headers, timeout_seconds) as record,
            self.gate.admit(headers.get("authorization", "")) as tenant,
        ):
            yield Caller(tenant, record)

    async def prepare(self, requests: Sequence[Request], size: int, caller: Caller) -> Prepared:
        """`size` is that of the message that they came in. All of them name the same model."""
        tenant, record = caller
        model = self.dispatcher.model(requests[0].fingerprint)
        if requests[0].resumed and not requests[0].fingerprint:
            self.dispatcher.models.check_resume_without_fingerprint()
        pipeline, engine = model.pipeline, model.engine

        def prepare_all() -> list[Answer]:
            with self.recorder.span(f"router {threading.current_thread().name}", "tokenize"):
                return [
                    pipeline.prepare(each, engine.max_seq_len, tenant.name, model.fingerprint)
                    for each in requests
                ]

        # An adapter's files may have to be read.
        names_adapter = requests[0].model not in ("", pipeline.model_name)
        size += LIGHT_BYTES * (names_adapter or any(map(_may_need_a_grammar, requests)))
        record.answers = answers = await self.heavy_work.run(size, prepare_all, tenant.name)
        if names_adapter and not engine.max_loras:
            raise adapter_fault(requests[0].model, "the workers were started without lora_dir")
        record.request_id = record.request_id or answers[0].request_id
        is_pinned = bool(requests[0].fingerprint or requests[0].resumed)
        return Prepared(answers, model, is_pinned)

    async def stream(
        self, prepared: Prepared, caller: Caller
    ) -> AsyncGenerator[tuple[int, Completion], None]:
        """Pieces, each with its answer's index. What comes while the caller is busy is merged.

        A failure of any answer is raised, after the tokens that came before it.
        """
        tenant = caller.tenant
        answers, model, is_pinned = prepared
        charged = sum(each.usage.prompt_tokens + each.usage.completion_tokens for each in answers)
        tenant.tokens.spend(charged)
        generations = [generation for answer in answers for generation in answer.unfinished]
        remaining = len(answers)
        with self.dispatcher.running(generations, caller.record, model, is_pinned) as has_news:
            while remaining:
                await has_news.wait()
                has_news.clear()
                for index, answer in enumerate(answers):
                    for piece in answer.take():
                        tenant.tokens.spend(len(piece.token_ids))
                        remaining -= piece.usage is not None
                        if piece.token_ids or not piece.error:
                            yield index, piece
                        if error := piece.error:
                            tenant.tokens.spend(-charged if error.reason in TURNED_AWAY else 0)
                            raise error


def _may_need_a_grammar(request: Request) -> bool:
    """A few bytes of one can take a second to compile."""
    has_tools = isinstance(request.prompt, Chat) and bool(request.prompt.tools)
    return has_tools or request.sampling.is_constrained
