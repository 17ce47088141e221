"""Translates a chat's `reasoning_effort` into the variables that its template reads."""

from collections.abc import Callable

from nanoserve.common.api.chat import Json
from nanoserve.common.errors import NanoserveError, Reason

# Templates have these names for a boolean that turns reasoning on, and for a level of effort.
_FLAG_NAMES = "enable_thinking", "thinking"
_EFFORT_NAMES = "reasoning_effort", "reasoning_strength"
_LEVELS = "minimal", "low", "medium", "high", "xhigh", "max"
_UNKNOWN_LEVEL = "unheardof"
# A model starts to reason with one of these.
OPENING_MARKERS = "<think>", "[THINK]"


class ReasoningSwitch:
    """How one template turns reasoning on and off, found by rendering a sample with each way."""

    def __init__(self, render_sample: Callable[[Json], str]) -> None:
        """`render_sample` takes the template's variables."""

        def render(name: str, value: object) -> str | None:
            try:
                return render_sample({name: value})
            except NanoserveError:
                return None

        flags = [name for name in _FLAG_NAMES if render(name, True) != render(name, False)]
        self._flag_name = flags[0] if flags else None
        efforts = [name for name in _EFFORT_NAMES if render(name, "low") != render(name, "high")]
        self._effort_name = efforts[0] if efforts else _EFFORT_NAMES[0]
        self._levels = [level for level in _LEVELS if render(self._effort_name, level) is not None]

        # A template that treats "none" like any unknown word does not turn reasoning off for it.
        as_none = render(self._effort_name, "none")
        as_unknown = render(self._effort_name, _UNKNOWN_LEVEL) or ""
        self._knows_none = as_none not in (None, as_unknown.replace(_UNKNOWN_LEVEL, "none"))
        self.can_turn_off = bool(flags) or self._knows_none
        opens_reasoning = as_unknown.rstrip().endswith(OPENING_MARKERS)
        self._always_reasons = not self.can_turn_off and (bool(efforts) or opens_reasoning)

    def variables(self, effort: str | None) -> dict[str, object]:
        if effort is None:
            return {}
        if effort == "none" and self._always_reasons:
            problem = "reasoning_effort is 'none', but this chat template cannot turn reasoning off"
            raise NanoserveError(Reason.CHAT_TEMPLATE, problem, field="reasoning_effort")
        variables: dict[str, object] = {}
        if self._flag_name:
            variables[self._flag_name] = effort != "none"
        if effort != "none" or self._knows_none:
            variables[self._effort_name] = self._nearest_level(effort)
        return variables

    def _nearest_level(self, effort: str) -> str:
        """Templates raise on a level that they lack. Of two as near, the higher one is chosen."""
        if effort not in _LEVELS:
            return effort

        def distance(level: str) -> int:
            return abs(_LEVELS.index(level) - _LEVELS.index(effort))

        return min(reversed(self._levels), key=distance, default=effort)
