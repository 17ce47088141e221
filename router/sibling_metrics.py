"""Gathers the metrics of routers that share their ports, since a scrape reaches any one of them.

Each router gives its own on a Unix socket in their private folder. The series get a `router` label,
and are not added up here, because a sum that falls when one router restarts would mislead rate().
"""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import closing
from pathlib import Path

from prometheus_client import Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

_TIMEOUT_SECONDS = 2


class SiblingMetrics:
    """One router's part in that exchange."""

    def __init__(self, folder: Path, index: int, render_own: Callable[[], bytes]) -> None:
        self._folder = folder
        self._index = index
        self._render_own = render_own

    async def serve(self) -> None:
        path = self._folder / f"metrics.{self._index}"
        async with await asyncio.start_unix_server(self._answer, path) as server:
            await server.serve_forever()

    async def render_all(self) -> bytes:
        paths = sorted(self._folder.glob("metrics.*"))
        texts = await asyncio.gather(*map(_read, paths))
        by_router = {path.suffix[1:]: text for path, text in zip(paths, texts, strict=True)}
        return await asyncio.to_thread(generate_latest, _LabelledMetrics(by_router))

    def _answer(self, _: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.write(self._render_own())
        writer.close()


async def _read(path: Path) -> str:
    """A router that is down or stuck has no metrics in this scrape."""
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            reader, writer = await asyncio.open_unix_connection(path)
            with closing(writer):
                return (await reader.read()).decode()
    except OSError:
        return ""


class _LabelledMetrics(Collector):
    """Several routers' texts as one set of metrics, in which each family appears once."""

    def __init__(self, text_by_router: dict[str, str]) -> None:
        self._text_by_router = text_by_router

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for router, text in self._text_by_router.items():
            for family in text_string_to_metric_families(text):
                for sample in family.samples:
                    sample.labels["router"] = router
                if family.name in families:
                    families[family.name].samples += family.samples
                else:
                    families[family.name] = family
        return families.values()
