"""`nanoserve generate` and `nanoserve chat`: only answers go to standard output."""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import fields

from nanoserve.cli.connection import client_options
from nanoserve.client import Client
from nanoserve.client_core import PromptOrMessages
from nanoserve.common.api.completion import join
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.config.files import decode_text
from nanoserve.common.errors import NanoserveError, Reason


def talk(arguments: argparse.Namespace) -> None:
    names = [each.name for each in fields(SamplingParams)]
    sampling = SamplingParams(**{name: getattr(arguments, name, None) for name in names})  # type: ignore[arg-type]
    with client_options(arguments) as options, Client(**options) as client:
        if arguments.command == "generate":
            prompt = _read_prompt() if arguments.prompt is None else arguments.prompt
            _print_answer(client, prompt, sampling, arguments.adapter)
        else:
            _chat(client, arguments, sampling)


def _chat(client: Client, arguments: argparse.Namespace, sampling: SamplingParams) -> None:
    history = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
    for content in _read_messages() if arguments.prompt is None else [arguments.prompt]:
        asked = [*history, {"role": "user", "content": content}]
        try:
            answer = _print_answer(client, asked, sampling, arguments.adapter)
            history = [*asked, {"role": "assistant", "content": answer}]
        except (NanoserveError, KeyboardInterrupt) as error:
            if arguments.prompt is not None or not sys.stdin.isatty():
                raise
            # At a terminal, the conversation so far survives a turn that fails or is cut short.
            print(f"\n[{str(error) or 'interrupted'}]", file=sys.stderr)


def _read_prompt() -> str:
    data = sys.stdin.buffer.read()
    try:
        return decode_text(data)
    except UnicodeError as error:
        raise NanoserveError(Reason.INVALID_FIELD, f"cannot read standard input: {error}") from None


def _read_messages() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from filter(str.strip, _read_prompt().splitlines())
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (gives `input` line editing)
    print("Ctrl-C cuts an answer short, and Ctrl-D leaves.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            # `input` writes its prompt to standard output, which may be a file.
            print(end="" if sys.stdout.isatty() else "> ", file=sys.stderr, flush=True)
            if (line := input("> " if sys.stdout.isatty() else "")).strip():
                yield line
    print(file=sys.stderr)


def _print_answer(
    client: Client, prompt: PromptOrMessages, sampling: SamplingParams, model: str
) -> str:
    start, pieces, times = time.perf_counter(), [], []
    for piece in client.stream(prompt, sampling, model=model):
        pieces.append(piece)
        times.append(time.perf_counter())
        print(piece.reasoning, end="", file=sys.stderr, flush=True)
        print(piece.text, end="", flush=True)
    print(flush=True)
    answer = join(pieces)
    figures = [
        f"{len(answer.token_ids)} tokens",
        f"first token in {(times[0] - start) * 1000:.0f} ms",
    ]
    if len(pieces) > 1:
        later_tokens = len(answer.token_ids) - len(pieces[0].token_ids)
        figures.append(f"then {later_tokens / (times[-1] - times[0]):.1f} tokens/s")
    print(
        f"[{', '.join(figures)}; finish: {answer.finish_reason}; seed {answer.seed}]",
        file=sys.stderr,
    )
    return answer.text
