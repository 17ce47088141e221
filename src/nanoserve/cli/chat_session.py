"""The state of `nanoserve chat`, and the commands that change it. They are named as in Ollama."""

import json
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from nanoserve.client import Client
from nanoserve.common.api.chat import Chat, Json
from nanoserve.common.api.sampling_params import SamplingParams, given_fields
from nanoserve.common.errors import invalid_setting, quote, suggestion

_HELP = '''\
/bye, /exit                Leave, as Ctrl-D does. Ctrl-C stops an answer.
/clear                     Forget the conversation, but not the system message.
/list                      List the server's models and adapters.
/load NAME                 Start a new conversation with one of them.
/set system TEXT           Set the system message.
/set parameter NAME VALUE  Set a sampling parameter, such as temperature or max_tokens.
/set think [LEVEL]         Turn reasoning on, and off with /set nothink.
/set format json           Answer in JSON, and freely again with /set noformat.
/set quiet                 Hide the timings, and show them with /set verbose.
/show info|parameters|system
/help, /?                  Show this list.
At a terminal, a text of several lines goes between """ and """.'''
_OLLAMA_PARAMETERS = {"num_predict": "max_tokens", "repeat_penalty": "repetition_penalty"}
_TEXT_PARAMETERS = "regex", "grammar", "truncation_side"
_LIST_PARAMETERS = "stop", "choice", "bad_words"


@dataclass
class ChatSession:
    """One conversation, and the options of its next request."""

    client: Client
    model: str  # empty for the server's default
    sampling: SamplingParams
    system: str | None = None
    reasoning_effort: str | None = None
    shows_timings: bool = True
    is_over: bool = False
    _turns: list[Json] = field(default_factory=list)

    def chat_with(self, message: str) -> Chat:
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        messages = [*system, *self._turns, {"role": "user", "content": message}]
        return Chat(messages, reasoning_effort=self.reasoning_effort)

    def add_turn(self, message: str, answer: str) -> None:
        self._turns.append({"role": "user", "content": message})
        self._turns.append({"role": "assistant", "content": answer})

    def run_command(self, line: str, is_typed: bool) -> bool:
        """Returns False if the line is a message, as "/etc/hosts is empty" and "/no_think" are."""
        commands: dict[str, Callable[[str], None]] = {
            "/bye": self._leave,
            "/exit": self._leave,
            "/clear": self._clear,
            "/list": self._list,
            "/load": self._load,
            "/save": self._save,
            "/set": self._set,
            "/show": self._show,
            "/help": self._help,
            "/?": self._help,
        }
        name, rest = _split_first_word(line)
        if name in commands:
            commands[name](rest)
            return True
        if is_typed and name.startswith("/") and (hint := suggestion(name, commands)):
            raise invalid_setting(f"{quote(name)} is not a command{hint}")
        return False

    def _leave(self, _: str) -> None:
        self.is_over = True

    def _help(self, _: str) -> None:
        _tell(_HELP)

    def _clear(self, _: str) -> None:
        self._turns.clear()
        _tell("The conversation is cleared.")

    def _list(self, _: str) -> None:
        info = self.client.model_info(self.model)
        _tell("\n".join([*info.models, *info.adapters]))

    def _load(self, name: str) -> None:
        if not name:
            raise invalid_setting("write /load NAME, with a name that /list shows")
        self.client.model_info(name)  # raises if it is not served
        self.model = name
        self._turns.clear()
        _tell(f"This is a new conversation with {name}.")

    def _save(self, _: str) -> None:
        raise invalid_setting(
            "a conversation cannot be saved; start with --system and the sampling flags"
        )

    def _set(self, text: str) -> None:
        match _split_first_word(text):
            case "system", message:
                self.system = message or None
            case "parameter", assignment:
                self._set_parameter(*_split_first_word(assignment))
            case "think", level:
                self.reasoning_effort = level or "medium"
            case "nothink", "":
                self.reasoning_effort = "none"
            case "format", "json":
                self.sampling = replace(self.sampling, json_schema={})
            case "noformat", "":
                self.sampling = replace(self.sampling, json_schema=None)
            case ("verbose" | "quiet") as mode, "":
                self.shows_timings = mode == "verbose"
            case _:
                raise invalid_setting(f"cannot set {quote(text)}; /help lists what can be set")
        _tell("Set.")

    def _set_parameter(self, typed_name: str, text: str) -> None:
        name = _OLLAMA_PARAMETERS.get(typed_name, typed_name)
        known = [each.name for each in fields(SamplingParams)]
        if name == "num_ctx":
            raise invalid_setting("the context is sized when the model starts, by --max-seq-len")
        if name == "n":
            raise invalid_setting("a conversation takes one answer at a time")
        if not text:
            raise invalid_setting("write /set parameter NAME VALUE")
        if name not in known:
            hint = suggestion(name, [*known, *_OLLAMA_PARAMETERS])
            raise invalid_setting(f"{quote(name)} is not a sampling parameter{hint}")
        value = _parse_parameter(name, text)
        if typed_name == "num_predict" and value == -1:  # Ollama's "no limit"
            value = None
        self.sampling = replace(self.sampling, **{name: value})

    def _show(self, topic: str) -> None:
        if topic == "system":
            _tell(self.system or "There is no system message.")
            return
        if topic not in ("info", "parameters"):
            raise invalid_setting("write /show info, /show parameters or /show system")
        info = self.client.model_info(self.model)
        if topic == "info":
            names = "model", "max_seq_len", "dtype", "kernels", "fingerprint"
            values = {name: getattr(info, name) for name in names}
        else:
            values = {each.name: value for each, value in info.default_sampling.ListFields()}
            values |= given_fields(self.sampling)
        for name, value in values.items():
            _tell(f"{name}: {value:g}" if isinstance(value, float) else f"{name}: {value}")


def _parse_parameter(name: str, text: str) -> Any:
    try:
        if name in _LIST_PARAMETERS:
            return shlex.split(text)
        if name in _TEXT_PARAMETERS:
            return text
        # JSON has no number without a leading zero, and people type .5 all the same.
        return float(text) if text.startswith(".") else json.loads(text)
    except (ValueError, RecursionError):
        raise invalid_setting(f"{quote(text)} is not a value for {name}") from None


def _split_first_word(text: str) -> tuple[str, str]:
    first, rest, *_ = [*text.strip().split(maxsplit=1), "", ""]
    return first, rest


def _tell(text: str) -> None:
    """Standard output holds only the answers."""
    print(text, file=sys.stderr)
