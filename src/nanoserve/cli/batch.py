"""`nanoserve batch`: answers a file of requests, and writes results in OpenAI's batch format."""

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

from nanoserve.cli.batch_files import INVALID_BYTES_MARK, BatchInput, BatchOutput, InputLine
from nanoserve.cli.connection import client_options
from nanoserve.client import AsyncClient
from nanoserve.common.api import checks
from nanoserve.common.api.completion import Completion
from nanoserve.common.api.request import MAX_REQUEST_BYTES, Request
from nanoserve.common.cluster.fingerprint import without_adapter
from nanoserve.common.errors import NanoserveError, Reason, quote
from nanoserve.router.api.openai.replies import Body, Reply
from nanoserve.router.api.openai.requests import OpenAiCall, parse_call

Result = TypeVar("Result")

_IS_CHAT_BY_URL = {"/v1/chat/completions": True, "/v1/completions": False}
# These errors are not a line's fault. They stop the run, and the next run tries the line again.
_FATAL_REASONS = (
    Reason.UNAVAILABLE,
    Reason.UNAUTHENTICATED,
    Reason.PERMISSION_DENIED,
    Reason.MODEL_CHANGED,
)
# Results are written in order, so finished lines wait in a window behind a slow one. The window
# holds several times `concurrency` lines, so that one long answer does not leave the server idle.
_WINDOW_FACTOR = 4
_MAX_WINDOW_CHARACTERS = 64 << 20
_MAX_JITTER_SECONDS = 30


def run_batch(arguments: argparse.Namespace) -> None:
    checks.integer("--concurrency", arguments.concurrency, 1, 4096)
    checks.integer("--priority", arguments.priority, -(2**31), 2**31 - 1)
    with (
        closing(BatchInput(arguments.input)) as source,
        closing(BatchOutput(arguments.output)) as output,
    ):
        total = source.count()
        lines = output.skip_done(source.lines())
        first_line = list(islice(lines, 1))
        # Even with no line left to do, the server is needed to check the earlier results' model.
        if first_line or output.earlier_models:
            with (
                client_options(arguments) as options,
                tqdm(total=total, initial=output.num_written, unit=" lines") as progress,
            ):
                client = AsyncClient(**options)
                runner = _BatchRunner(client, arguments.concurrency, arguments.priority, progress)
                asyncio.run(runner.run(chain(first_line, lines), output))
    if output.num_failed:
        message = f"{output.num_failed:,} of {output.num_written:,} lines failed"
        raise NanoserveError(Reason.BAD_FILE, f"{message}; each has its `error` in the output")


class _BatchRunner:
    """Sends the lines to a server, and makes sure that no model changes during the run."""

    def __init__(
        self, client: AsyncClient, concurrency: int, priority: int, progress: "tqdm[Any]"
    ) -> None:
        self._client = client
        self._default_priority = priority
        self._progress = progress
        self._in_flight = asyncio.Semaphore(concurrency)
        self._max_window_lines = _WINDOW_FACTOR * concurrency
        self._base_model = ""  # the server's default
        self._base_adapters: set[str] = set()
        self._fingerprints: dict[str, str] = {}  # by the name of a model or of an adapter

    async def run(self, lines: Iterator[InputLine], output: BatchOutput) -> None:
        async with self._client:
            await self._check_earlier_models(output)
            output.repair_last_line()
            await self._answer_in_order(lines, output)

    async def _answer_in_order(self, lines: Iterator[InputLine], output: BatchOutput) -> None:
        # The lines that have been read and not yet written, each with the task that answers it.
        window: deque[tuple[InputLine, asyncio.Task[Body]]] = deque()
        window_characters = 0
        try:
            while True:
                has_room = (
                    len(window) < self._max_window_lines
                    and window_characters < _MAX_WINDOW_CHARACTERS
                )
                line = next(lines, None) if has_room else None
                if line:
                    window.append((line, asyncio.create_task(self._answer_line(line))))
                    window_characters += len(line.text)
                elif window:
                    oldest_line, task = window.popleft()
                    output.append(await task)
                    window_characters -= len(oldest_line.text)
                else:
                    return
        finally:
            tasks = [task for _, task in window]
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _check_earlier_models(self, output: BatchOutput) -> None:
        """Learns the server's fingerprints, and rejects an output that another model wrote."""
        info = await self._retry_while_busy(self._client.model_info)
        self._base_model = info.model
        self._base_adapters = set(info.adapters)
        self._fingerprints[info.model] = info.fingerprint
        for (name, fingerprint), line_number in output.earlier_models.items():
            await self._learn_fingerprint(name)
            current = self._fingerprints.get(name)
            if not fingerprint:
                # The first release wrote no fingerprints, so only the name can be compared.
                is_same = current is not None
            elif current:
                is_same = fingerprint == current
            else:
                # This is the same model under another name, or an adapter that has been removed.
                is_same = without_adapter(fingerprint) == info.fingerprint
            if not is_same:
                theirs = f"{quote(name)} {quote(fingerprint)}" if fingerprint else quote(name)
                ours = (
                    f"{quote(name if current else info.model)} {quote(current or info.fingerprint)}"
                )
                problem = f"is from another model: {theirs}, and not {ours}"
                raise output.line_error(line_number, problem)

    async def _learn_fingerprint(self, name: str) -> None:
        """Does nothing for a name that the server does not serve."""
        try:
            info = await self._retry_while_busy(partial(self._client.model_info, name))
            self._fingerprints.setdefault(name, info.fingerprint)
        except NanoserveError as error:
            if error.reason is not Reason.UNKNOWN_MODEL:
                raise

    async def _answer_line(self, line: InputLine) -> Body:
        """Returns the line's record for the output, which has either a response or an error."""
        record: Body = {"id": line.id, "custom_id": None, "response": None, "error": None}
        async with self._in_flight:
            try:
                entry = _parse_line(line)
                record["custom_id"] = entry.pop("custom_id", None)
                # Invalid bytes are rejected only here, so that the error has the line's custom_id.
                checks.text("the line", line.text)
                body = await self._reply_body(self._to_call(entry, line))
                record["response"] = {"status_code": 200, "request_id": body["id"], "body": body}
            except NanoserveError as error:
                if error.reason in _FATAL_REASONS:
                    raise
                record["error"] = {
                    "code": error.reason,
                    "message": error.message,
                    "line": line.number,
                }
                self._progress.write(f"nanoserve: line {line.number}: {error}", sys.stderr)
        self._progress.update()
        return record

    def _to_call(self, entry: dict[str, Any], line: InputLine) -> OpenAiCall:
        """An entry is in OpenAI's batch format, with a `url` and a `body`, or is a plain body."""
        if "url" in entry or "body" in entry:
            given = checks.mapping("the line", entry, ("method", "url", "body"))
            if given.get("method", "POST") != "POST":
                checks.refuse("method", "POST", given["method"])
            url = given.get("url")
            if not isinstance(url, str) or url not in _IS_CHAT_BY_URL:
                checks.refuse("url", " or ".join(_IS_CHAT_BY_URL), url)
            body = given.get("body", {})
            is_chat = _IS_CHAT_BY_URL[url]
        else:
            body = entry
            is_chat = "messages" in entry
        call = parse_call(body, is_chat, self._default_priority)
        if call.is_streamed:
            checks.refuse("stream", "false in a batch", True)
        return replace(call, id=body.get("request_id") or line.id)

    async def _reply_body(self, call: OpenAiCall) -> Body:
        """Builds the same body that the router's HTTP API would return."""
        answers = []
        echoed_prompts = []
        for request in call.requests:
            answers.append(await self._retry_while_busy(partial(self._generate, request)))
            if call.echoes:
                text = await self._retry_while_busy(partial(self._prompt_text, request))
                echoed_prompts.append(text)
        model = call.requests[-1].model or self._base_model
        return Reply(call, model, echoed_prompts).whole(answers)

    async def _generate(self, request: Request) -> Completion:
        name = request.model or self._base_model
        base_name = self._base_model if name in self._base_adapters else name
        answer = await self._client.generate(
            request.prompt,
            request.sampling,
            model=request.model,
            request_id=request.request_id,
            priority=request.priority,
            first_token_target_ms=request.first_token_target_ms,
            cache_salt=request.cache_salt,
            fingerprint=without_adapter(self._fingerprints.get(base_name, "")),
        )
        # The server has checked a base model that was known. The rest is checked here.
        expected = self._fingerprints.setdefault(name, answer.fingerprint)
        if answer.fingerprint != expected:
            kind = "model" if without_adapter(expected) == expected else "adapter"
            message = f"the {kind} {quote(name)} has changed during the run"
            raise NanoserveError(Reason.MODEL_CHANGED, message)
        return answer

    async def _prompt_text(self, request: Request) -> str:
        prompt: Any = request.prompt
        if isinstance(prompt, str):
            return prompt
        return await self._client.detokenize(prompt, request.model)

    async def _retry_while_busy(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Many lines get the same `retry_after`, so each adds a jitter that grows every time."""
        max_jitter = 1.0
        while True:
            try:
                return await attempt()
            except NanoserveError as error:
                if error.retry_after is None:
                    raise
                self._progress.set_postfix_str(f"has had to wait: {error}")
                await asyncio.sleep(error.retry_after + random.uniform(0, max_jitter))
                max_jitter = min(2 * max_jitter, _MAX_JITTER_SECONDS)


def _parse_line(line: InputLine) -> dict[str, Any]:
    """Returns the line's JSON object without its nulls. Invalid bytes are tolerated here."""
    text = line.text.replace(INVALID_BYTES_MARK, "\ufffd")
    checks.text("the line", text, MAX_REQUEST_BYTES)
    entry = checks.parse_json("the line", text)
    if not isinstance(entry, dict):
        checks.refuse("the line", "a JSON object", entry)
    custom_id = entry.get("custom_id")
    if not isinstance(custom_id, str | int | None):
        checks.refuse("custom_id", "a string or an integer", custom_id)
    return {name: value for name, value in entry.items() if value is not None}
