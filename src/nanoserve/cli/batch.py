"""`nanoserve batch`: a file of requests in, and a file of results in OpenAI's batch format out."""

import argparse
import asyncio
import random
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from tqdm import tqdm

from nanoserve.cli.batch_files import DAMAGE, Input, Line, Output
from nanoserve.cli.connection import client_options
from nanoserve.client import AsyncClient
from nanoserve.common.api import checks
from nanoserve.common.api.completion import Completion
from nanoserve.common.api.request import Request
from nanoserve.common.cluster.fingerprint import without_adapter
from nanoserve.common.cluster.network import MAX_REQUEST_BYTES
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.openai.replies import Body, Reply
from nanoserve.router.api.openai.requests import Call, parse_call

Result = TypeVar("Result")

_IS_CHAT = {"/v1/chat/completions": True, "/v1/completions": False}
# These are no fault of a line's, so they stop the run, and the next run tries the line again.
_FATAL = Reason.UNAVAILABLE, Reason.UNAUTHENTICATED, Reason.PERMISSION_DENIED, Reason.MODEL_CHANGED
# Lines in memory, for each one that may be running: one long answer must not idle the rest.
_WINDOW_FACTOR = 4
_WINDOW_CHARACTERS = 64 << 20


def run_batch(arguments: argparse.Namespace) -> None:
    checks.integer("--concurrency", arguments.concurrency, 1, 4096)
    checks.integer("--priority", arguments.priority, -(2**31), 2**31 - 1)
    with closing(Input(arguments.input)) as source, closing(Output(arguments.output)) as output:
        total, lines = source.count(), output.skip_done(source.lines())
        first = list(islice(lines, 1))
        if first or output.earlier_models:  # a whole output must still be this model's
            with (
                client_options(arguments) as options,
                tqdm(total=total, initial=output.num_written, unit=" lines") as bar,
            ):
                batch = _Batch(
                    AsyncClient(**options), arguments.concurrency, arguments.priority, bar
                )
                asyncio.run(batch.run(chain(first, lines), output))
    if output.num_failed:
        message = f"{output.num_failed:,} of {output.num_written:,} lines failed"
        raise NanoserveError(Reason.BAD_FILE, f"{message}; each has its `error` in the output")


class _Batch:
    """One run. Every answer in its output comes from one model, or from that model's adapters."""

    def __init__(
        self, client: AsyncClient, concurrency: int, priority: int, bar: "tqdm[Any]"
    ) -> None:
        self._client, self._priority, self._bar = client, priority, bar
        self._turns = asyncio.Semaphore(concurrency)
        self._window_lines = _WINDOW_FACTOR * concurrency
        self._model = ""
        self._fingerprints: dict[str, str] = {}  # by the name of the model or of an adapter

    async def run(self, lines: Iterator[Line], output: Output) -> None:
        window: deque[tuple[asyncio.Task[Body], int]] = deque()
        characters = 0
        async with self._client:
            await self._identify_models(output)
            output.mend()
            try:
                while True:
                    has_room = len(window) < self._window_lines and characters < _WINDOW_CHARACTERS
                    if has_room and (line := next(lines, None)):
                        window.append((asyncio.create_task(self._result(line)), len(line.text)))
                        characters += len(line.text)
                    elif window:
                        task, size = window.popleft()
                        output.append(await task)
                        characters -= size
                    else:
                        return
            finally:
                for task, _ in window:
                    task.cancel()
                await asyncio.gather(*(task for task, _ in window), return_exceptions=True)

    async def _identify_models(self, output: Output) -> None:
        """Refuses an output in which another model has answered."""
        info = await self._patiently(self._client.model_info)
        self._model = info.model
        self._fingerprints[info.model] = info.fingerprint
        for (name, fingerprint), number in output.earlier_models.items():
            if name in info.adapters:
                adapter = await self._patiently(partial(self._client.model_info, name))
                self._fingerprints[name] = adapter.fingerprint
            current = self._fingerprints.get(name)
            if not fingerprint:
                is_same = current is not None
            elif current:
                is_same = fingerprint == current
            else:  # the same files under another name, or an adapter that has been removed
                is_same = without_adapter(fingerprint) == info.fingerprint
            if not is_same:
                theirs = f"{quote(name)} {quote(fingerprint)}" if fingerprint else quote(name)
                ours = f"{quote(info.model)} {quote(current or info.fingerprint)}"
                raise output.refusal(number, f"is from another model: {theirs}, and not {ours}")

    async def _result(self, line: Line) -> Body:
        record: Body = {"id": line.id, "custom_id": None, "response": None, "error": None}
        async with self._turns:
            try:
                entry = _entry(line)
                record["custom_id"] = entry.pop("custom_id", None)
                checks.text("the line", line.text)  # only now, so that a damaged one keeps its id
                body = await self._reply(self._call(entry, line))
                record["response"] = {"status_code": 200, "request_id": body["id"], "body": body}
            except NanoserveError as error:
                if error.reason in _FATAL:
                    raise
                record["error"] = {
                    "code": error.reason,
                    "message": error.message,
                    "line": line.number,
                }
                self._bar.write(f"nanoserve: line {line.number}: {error}", sys.stderr)
        self._bar.update()
        return record

    def _call(self, entry: dict[str, Any], line: Line) -> Call:
        body, is_chat = entry, "messages" in entry
        if entry.keys() & {"url", "body"}:
            given = checks.mapping("the line", entry, ("method", "url", "body"))
            if given.get("method", "POST") != "POST":
                checks.refuse("method", "POST", given["method"])
            if (url := given.get("url")) not in list(_IS_CHAT):
                checks.refuse("url", " or ".join(_IS_CHAT), url)
            body, is_chat = given.get("body", {}), _IS_CHAT[str(url)]
        call = parse_call(body, is_chat, self._priority)
        if call.is_streamed:
            checks.refuse("stream", "false in a batch", True)
        return replace(call, id=body.get("request_id") or line.id)

    async def _reply(self, call: Call) -> Body:
        answers, texts = [], []
        for request in call.requests:
            answers.append(await self._patiently(partial(self._answer, request)))
            if call.echoes:
                texts.append(await self._patiently(partial(self._text, request.prompt)))
        return Reply(call, request.model or self._model, texts).whole(answers)

    async def _answer(self, request: Request) -> Completion:
        name = request.model or self._model
        answer = await self._client.generate(
            request.prompt,
            request.sampling,
            model=request.model,
            request_id=request.request_id,
            priority=request.priority,
            first_token_target_ms=request.first_token_target_ms,
            cache_salt=request.cache_salt,
            fingerprint=self._fingerprints[self._model],
        )
        if self._fingerprints.setdefault(name, answer.fingerprint) != answer.fingerprint:
            message = f"the adapter {quote(name)} has changed during the run"
            raise NanoserveError(Reason.MODEL_CHANGED, message)
        return answer

    async def _text(self, prompt: Any) -> str:
        return prompt if isinstance(prompt, str) else await self._client.detokenize(prompt)

    async def _patiently(self, call: Callable[[], Awaitable[Result]]) -> Result:
        """Waits out refusals, longer each time. Many lines get the same advice, hence jitter."""
        spread = 1.0
        while True:
            try:
                return await call()
            except NanoserveError as error:
                if error.retry_after is None:
                    raise
                self._bar.set_postfix_str(f"has had to wait: {error}")
                await asyncio.sleep(error.retry_after + random.uniform(0, spread))
                spread = min(2 * spread, 30)


def _entry(line: Line) -> dict[str, Any]:
    readable = checks.text("the line", line.text.replace(DAMAGE, "\ufffd"), MAX_REQUEST_BYTES)
    entry = checks.parse_json("the line", readable)
    if not isinstance(entry, dict):
        checks.refuse("the line", "a JSON object", entry)
    if not isinstance(label := entry.get("custom_id"), str | int | None):
        checks.refuse("custom_id", "a string or an integer", label)
    return {name: value for name, value in entry.items() if value is not None}
