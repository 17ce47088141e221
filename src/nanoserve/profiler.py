"""An in-process engine's profile."""

import os
from pathlib import Path

from nanoserve.common.telemetry.profile import ProfileSummary, summarize, timeline
from nanoserve.common.telemetry.spans import Recorder


class Profiler:
    """`llm.profiler`. It needs `profile=True`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def summary(self) -> ProfileSummary:
        """Since the start, or the last reset."""
        return summarize(self._recorder.kept.copy())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline that ui.perfetto.dev opens."""
        Path(path).write_text(timeline(self._recorder.kept.copy()))

    def reset(self) -> None:
        self._recorder.kept.clear()
