"""`nanoserve generate` and `nanoserve chat`. Only the answers go to standard output."""

import argparse
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import Any

from nanoserve.cli.connection import client_options
from nanoserve.client import Client
from nanoserve.client_core import PromptOrMessages
from nanoserve.common.api.completion import Completion, join
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.config.files import decode_text
from nanoserve.common.errors import NanoserveError, Reason


def run_generate(arguments: argparse.Namespace) -> None:
    sampling = _sampling_params(arguments)
    with client_options(arguments) as options, Client(**options) as client:
        prompt = _read_stdin() if arguments.prompt is None else arguments.prompt
        _stream_answer(client, prompt, sampling, arguments.adapter)


def run_chat(arguments: argparse.Namespace) -> None:
    sampling = _sampling_params(arguments)
    history = []
    if arguments.system is not None:
        history.append({"role": "system", "content": arguments.system})
    user_messages = _read_messages() if arguments.prompt is None else [arguments.prompt]
    with client_options(arguments) as options, Client(**options) as client:
        for content in user_messages:
            messages = [*history, {"role": "user", "content": content}]
            try:
                answer = _stream_answer(client, messages, sampling, arguments.adapter)
                history = [*messages, {"role": "assistant", "content": answer}]
            except (NanoserveError, KeyboardInterrupt) as error:
                is_interactive = arguments.prompt is None and sys.stdin.isatty()
                if not is_interactive:
                    raise
                # At a terminal, drop the turn that failed, and keep the conversation so far.
                print(f"\n[{str(error) or 'interrupted'}]", file=sys.stderr)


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


def _read_messages() -> Iterator[str]:
    """Yields each line of standard input that is not blank."""
    lines = _read_terminal_lines() if sys.stdin.isatty() else _read_stdin().splitlines()
    for line in lines:
        if line.strip():
            yield line


def _read_terminal_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing)
    print("Ctrl-C stops an answer, and Ctrl-D exits.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if sys.stdout.isatty():
                yield input("> ")
            else:
                # `input` would write its prompt to standard output, among the answers.
                print("> ", end="", file=sys.stderr, flush=True)
                yield input()
    print(file=sys.stderr)


def _stream_answer(
    client: Client, prompt: PromptOrMessages, sampling: SamplingParams, model: str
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
