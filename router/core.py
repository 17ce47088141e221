"""What the gRPC and HTTP APIs share. Each calls `authorize`, then `prepare`, then runs the call."""

import secrets
import threading
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from nanoserve.common.api.chat import Chat
from nanoserve.common.api.completion import Completion, join
from nanoserve.common.api.request import Request
from nanoserve.common.config.adapter_files import adapter_fault
from nanoserve.common.telemetry.spans import Recorder
from nanoserve.protos.inference_pb2 import GenerateRequest
from nanoserve.router.auth import AccessControl
from nanoserve.router.call_record import CallRecord, CallReporter
from nanoserve.router.cluster.catalog import Catalog
from nanoserve.router.cluster.deployments import Deployment, Deployments
from nanoserve.router.cluster.placement import affinity_of
from nanoserve.router.cluster.streams import ModelCall
from nanoserve.router.fair_budget import FairBudget, buffer_budget
from nanoserve.router.keys.receipts import Receipt
from nanoserve.router.keys.tenant import Tenant
from nanoserve.router.sibling_metrics import SiblingMetrics
from nanoserve.router.text.call_limits import CallLimits
from nanoserve.router.text_threads import MAX_SMALL_BYTES, TextThreads

_BYTES_PER_CHOICE = 64  # Preparing a choice takes as long as tokenizing this much text.


class Caller(NamedTuple):
    """Who made a call that was authorized, and the record of that call."""

    tenant: Tenant
    record: CallRecord
    models: Catalog  # those that it may use


@dataclass(frozen=True)
class Core:
    """Authorizes a call, prepares its requests, and streams their answers."""

    models: Deployments
    access_control: AccessControl
    reporter: CallReporter
    recorder: Recorder
    receipt_secret: bytes = field(default_factory=secrets.token_bytes, repr=False, kw_only=True)
    text_threads: TextThreads = field(default_factory=TextThreads)
    buffers: FairBudget = field(default_factory=buffer_budget)
    siblings: SiblingMetrics | None = None  # if other routers share the ports

    @contextmanager
    def authorize(
        self, call_name: str, headers: Mapping[str, str], record: CallRecord
    ) -> Iterator[Caller]:
        """Checks the caller's key and limits, and reports the call when the block ends."""
        with self.reporter.track(call_name, headers, record):
            tenant = self.access_control.keyring.authenticate(headers, record.certificate_name)
            record.tenant = tenant
            with self.access_control.admit(tenant):
                yield Caller(tenant, record, Catalog(self.models, tenant))

    async def route(self, name: str, task: str, caller: Caller) -> Deployment:
        """Finds the model that is to run a call, and counts the call under that model's name."""
        find = partial(caller.models.find, name, task)
        may_be_slow = self.models.is_adapter(name)
        deployment = await self.text_threads.run(0, find, caller.tenant.name, may_be_slow)
        caller.record.model = deployment.name
        deployment.check_room(caller.tenant.name, self.access_control.is_shared)
        return deployment

    def tokenizing(self) -> AbstractContextManager[object]:
        """Records a span on the current thread's track."""
        return self.recorder.span(f"router {threading.current_thread().name}", "tokenize")

    async def prepare(
        self,
        requests: Sequence[Request],
        num_bytes: int,
        caller: Caller,
        repeats_prompt: bool = False,
    ) -> ModelCall:
        """Tokenizes a call's requests, which differ only in their prompts.

        `num_bytes` is the size of the message that they came in. `repeats_prompt` means that
        the reply has a prompt's logprobs once for each of its choices.
        """
        tenant, record, _ = caller
        first = requests[0]
        limits = CallLimits(len(requests), first.sampling, repeats_prompt)
        deployment = await self.route(first.model, "generate", caller)
        model = deployment.dispatcher.model_for_new_call(first.fingerprint)
        if first.resumed and not first.fingerprint:
            deployment.versions.check_resume_without_fingerprint()
        capabilities = model.capabilities
        call = ModelCall(record, model, is_pinned=bool(first.fingerprint or first.resumed))

        def tokenize() -> None:
            with self.tokenizing():
                states = model.pipeline.prepare_all(
                    requests, capabilities.max_seq_len, tenant.name, model.fingerprint, limits
                )
                for request, state in zip(requests, states, strict=True):
                    salt = f"{state.variant.adapter}/{state.cache_salt}"
                    call.add(state, affinity_of(request.prompt, state.prompt_token_ids, salt))

        names_adapter = self.models.is_adapter(first.model)
        cost = num_bytes + len(requests) * (first.sampling.n or 1) * _BYTES_PER_CHOICE
        if names_adapter or _is_slow_for_its_size(first):
            cost += MAX_SMALL_BYTES
        # A chat's template is a program, so no chat is rendered on the event loop.
        is_chat = isinstance(first.prompt, Chat)
        await self.text_threads.run(cost, tokenize, tenant.name, may_be_slow=is_chat)

        record.requests = call.requests
        if names_adapter and not capabilities.max_loras:
            raise adapter_fault(
                first.model, "the workers were started without lora_dir or lora_modules"
            )
        return call

    def open_receipt(self, request: GenerateRequest, call: ModelCall) -> Receipt | None:
        """Honours the receipt of a resumed call, and returns the one that its stream is to carry.

        A call that resumes without a good receipt gets none, as nothing vouches for its ids.
        """
        tenant = call.record.tenant
        seed = call.requests[0].sampling.seed
        receipt = Receipt(self.receipt_secret, tenant.name, request, seed)
        if receipt.is_resumed:
            call.record.resumed = "with receipt" if receipt.is_paid else "without receipt"
        if receipt.is_paid:
            call.is_paid = True
            tenant.request_limit.spend(-1)
        return receipt if receipt.is_paid or not receipt.is_resumed else None

    def running(self, call: ModelCall) -> AbstractContextManager[None]:
        """Runs and bills a call while the block lasts, whether or not its output is read."""
        deployment = self.models.by_name[call.model.name]
        tenant = call.record.tenant
        # Calls that arrive together all pass these checks before any of them has been counted.
        if not (call.has_started or call.is_paid):
            tenant.token_limit.check()
            deployment.check_room(tenant.name, self.access_control.is_shared)
        return deployment.running(call)

    async def complete(self, call: ModelCall) -> list[Completion]:
        """Runs a call, and returns each request's whole answer. It raises at the first failure.

        The output is taken only at the end, because a piece for each token takes far more memory.
        """
        with self.running(call):
            unfinished = [choice for each in call.requests for choice in each.unfinished_choices]
            while unfinished:
                await call.has_output.wait()
                call.has_output.clear()
                for choice in unfinished:
                    if choice.error:
                        raise choice.error
                unfinished = [choice for choice in unfinished if not choice.finish_reason]
        return [join(request.take()) for request in call.requests]

    async def stream(
        self, call: ModelCall, caller: Caller
    ) -> AsyncGenerator[tuple[int, Completion], None]:
        """Runs a call, and yields each piece of output with the index of its request.

        Tokens that arrive while the caller is busy are merged into one piece. If a request
        fails, its error is raised after the tokens that came before it.
        """
        num_unfinished = len(call.requests)
        with self.running(call):
            while num_unfinished:
                await call.has_output.wait()
                call.has_output.clear()
                for index, request in enumerate(call.requests):
                    for piece in request.take():
                        if piece.usage is not None:  # only a request's last piece has it
                            num_unfinished -= 1
                        if piece.token_ids or not piece.error:
                            yield index, piece
                        if piece.error:
                            raise piece.error


def _is_slow_for_its_size(request: Request) -> bool:
    """Whether a few bytes may take long, as they do if a grammar is to be compiled."""
    has_tools = isinstance(request.prompt, Chat) and bool(request.prompt.tools)
    sampling = request.sampling
    return has_tools or sampling.is_constrained or bool(sampling.bad_words or request.resumed)
