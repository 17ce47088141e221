"""`nanoserve generate` and `nanoserve chat`. Only the answers go to standard output."""

import argparse
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

from nanoserve.cli.chat_session import ChatSession
from nanoserve.cli.connection import client_options
from nanoserve.cli.model_word import place_model_word
from nanoserve.client import Client
from nanoserve.client_core import PromptOrMessages
from nanoserve.common.api.completion import Completion, join
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.config.files import decode_text
from nanoserve.common.errors import NanoserveError, Reason

_QUOTES = '"""'
# The start of a message, or of a system message, that goes on until the closing quotes.
_OPENING_QUOTES = re.compile(rf"(/set\s+system\s+)?{_QUOTES}")


def run_generate(arguments: argparse.Namespace) -> None:
    # A prompt to continue may well look like a name or a path.
    arguments = place_model_word(arguments, may_stand_alone=False)
    sampling = _sampling_params(arguments)
    with client_options(arguments) as options, Client(**options) as client:
        prompt = _read_stdin() if arguments.prompt is None else arguments.prompt
        _stream_answer(client, prompt, sampling, arguments.adapter)


def run_chat(arguments: argparse.Namespace) -> None:
    sampling = _sampling_params(arguments)
    arguments = place_model_word(arguments, may_stand_alone=True)
    with client_options(arguments) as options, Client(**options) as client:
        session = ChatSession(client, arguments.adapter, sampling, arguments.system)
        if arguments.prompt is not None:
            _take_turn(session, arguments.prompt)
            return
        client.model_info(session.model)  # a wrong address or name fails before anyone types
        _converse(session, is_typed=sys.stdin.isatty())


def _converse(session: ChatSession, is_typed: bool) -> None:
    lines = _read_typed_messages() if is_typed else _read_stdin().splitlines()
    for line in filter(str.strip, lines):
        try:
            if is_typed and line.startswith(_QUOTES):
                _take_turn(session, line.removeprefix(_QUOTES))
            elif not session.run_command(line, is_typed):
                _take_turn(session, line)
        except (NanoserveError, KeyboardInterrupt) as error:
            if not is_typed:
                raise
            # At a terminal, drop the turn that failed, and keep the conversation so far.
            print(f"\n[{str(error) or 'interrupted'}]", file=sys.stderr)
        if session.is_over:
            return


def _take_turn(session: ChatSession, message: str) -> None:
    chat = session.chat_with(message)
    answer = _stream_answer(
        session.client, chat, session.sampling, session.model, session.shows_timings
    )
    session.add_turn(message, answer)


def _sampling_params(arguments: argparse.Namespace) -> SamplingParams:
    """Each sampling flag is named after its field. A field without a flag stays unset."""
    given: dict[str, Any] = {
        field.name: getattr(arguments, field.name, None) for field in fields(SamplingParams)
    }
    return SamplingParams(**given)


def _read_stdin() -> str:
    data = sys.stdin.buffer.read()
    try:
        return decode_text(data)
    except UnicodeError as error:
        raise NanoserveError(Reason.INVALID_FIELD, f"cannot read standard input: {error}") from None


def _read_typed_messages() -> Iterator[str]:
    """A message of several lines keeps its opening quotes, which show that it is no command."""
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing)
    print("Ctrl-C stops an answer, /bye exits, and /help lists the commands.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            line = _read_typed_line("> ")
            if opening := _OPENING_QUOTES.match(line):
                text = line[opening.end() :]
                while not text.rstrip().endswith(_QUOTES):
                    text += "\n" + _read_typed_line("... ")
                line = (opening[1] or _QUOTES) + text.rstrip().removesuffix(_QUOTES).strip("\n")
            yield line
    print(file=sys.stderr)


def _read_typed_line(prompt: str) -> str:
    if sys.stdout.isatty():
        return input(prompt)
    # `input` would write its prompt to standard output, among the answers.
    print(prompt, end="", file=sys.stderr, flush=True)
    return input()


def _stream_answer(
    client: Client,
    prompt: PromptOrMessages,
    sampling: SamplingParams,
    model: str,
    shows_timings: bool = True,
) -> str:
    """Prints the answer as it arrives, followed by its timings, and returns its text."""
    start = time.perf_counter()
    pieces = []
    arrival_seconds = []
    for piece in client.stream(prompt, sampling, model=model):
        pieces.append(piece)
        arrival_seconds.append(time.perf_counter() - start)
        print(piece.reasoning, end="", file=sys.stderr, flush=True)
        print(piece.text, end="", flush=True)
    print(flush=True)
    answer = join(pieces)
    if shows_timings:
        speed = _describe_speed(pieces, arrival_seconds)
        print(f"[{speed}; finish: {answer.finish_reason}; seed {answer.seed}]", file=sys.stderr)
    return answer.text


def _describe_speed(pieces: Sequence[Completion], arrival_seconds: Sequence[float]) -> str:
    num_tokens = sum(len(piece.token_ids) for piece in pieces)
    text = f"{num_tokens} tokens, first token in {arrival_seconds[0] * 1000:.0f} ms"
    if len(pieces) > 1:
        decode_tokens = num_tokens - len(pieces[0].token_ids)
        decode_seconds = arrival_seconds[-1] - arrival_seconds[0]
        text += f", then {decode_tokens / decode_seconds:.1f} tokens/s"
    return text
