"""Reads the profile of an engine that runs in the user's own process."""

import os
from pathlib import Path

from nanoserve.common.telemetry.profile import ProfileSummary, summarize, timeline
from nanoserve.common.telemetry.spans import Recorder


class Profiler:
    """This is `llm.profiler`. Its methods raise unless the engine was made with `profile=True`."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def summary(self) -> ProfileSummary:
        """Sums up the steps since the start, or since the last reset."""
        return summarize(self._recorder.kept.copy())

    def export(self, path: str | os.PathLike[str]) -> None:
        """Writes a timeline that ui.perfetto.dev opens."""
        Path(path).write_text(timeline(self._recorder.kept.copy()))

    def reset(self) -> None:
        """Forgets all that has been recorded."""
        self._recorder.kept.clear()
