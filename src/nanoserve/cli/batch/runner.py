"""Runs the lines that have no result yet, many at once."""

import asyncio
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

from nanoserve.cli.batch import records
from nanoserve.cli.batch.calls import BatchCaller
from nanoserve.cli.batch.output import BatchOutput
from nanoserve.cli.batch.source import BatchInput, BatchLine
from nanoserve.client import AsyncClient
from nanoserve.common.errors import NanoserveError, Reason

# These errors are not a line's fault. They stop the run, and the next run tries the line again.
_FATAL_REASONS = (
    Reason.UNAVAILABLE,
    Reason.UNAUTHENTICATED,
    Reason.PERMISSION_DENIED,
    Reason.MODEL_CHANGED,
)
_MAX_CHARACTERS_IN_FLIGHT = 64 << 20


class BatchRunner:
    """Saves each result as soon as it arrives, so a slow line holds up no other."""

    def __init__(self, source: BatchInput, output: BatchOutput, concurrency: int) -> None:
        self._source = source
        self._output = output
        self._concurrency = concurrency

    async def run(self, client: AsyncClient, priority: int) -> None:
        plan = self._output.plan
        async with client:
            caller = BatchCaller(client, priority)
            await caller.connect()
            for result in plan.first_result_of_each_model():
                await caller.check_same_model(result)
            self._output.start()
            lines = (line for line in self._source.lines() if line.position not in plan.kept)
            unit = f" {self._source.format.row_name}s"
            # `disable=None` shows the bar only on a terminal.
            with tqdm(total=plan.num_lines, initial=len(plan.kept), unit=unit, disable=None) as bar:
                await self._answer_all(lines, caller, bar)

    async def _answer_all(
        self, lines: Iterator[BatchLine], caller: BatchCaller, bar: "tqdm[Any]"
    ) -> None:
        sizes: dict[asyncio.Task[None], int] = {}  # of the lines in flight
        ended: asyncio.Queue[asyncio.Task[None]] = asyncio.Queue()
        num_characters = 0
        try:
            while True:
                has_room = (
                    len(sizes) < self._concurrency and num_characters < _MAX_CHARACTERS_IN_FLIGHT
                )
                line = next(lines, None) if has_room else None
                if line:
                    task = asyncio.create_task(self._answer(line, caller))
                    task.add_done_callback(ended.put_nowait)
                    sizes[task] = line.size
                    num_characters += line.size
                elif sizes:
                    task = await ended.get()
                    num_characters -= sizes.pop(task)
                    task.result()  # this raises a fatal error
                    bar.update()
                else:
                    return
        finally:
            for task in sizes:
                task.cancel()
            await asyncio.gather(*sizes, return_exceptions=True)

    async def _answer(self, line: BatchLine, caller: BatchCaller) -> None:
        try:
            if line.error:
                raise line.error
            record = records.answered(line, await caller.reply(line))
        except NanoserveError as error:
            if error.reason in _FATAL_REASONS:
                raise
            record = records.refused(line, error)
            place = f"{self._source.format.row_name} {line.number}"
            tqdm.write(f"nanoserve: {place}: {record['error']['message']}", sys.stderr)
        self._output.save(line, record)
