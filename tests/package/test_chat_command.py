"""`nanoserve chat`: which word is the model, and the commands of a conversation."""

import io
import json
import os
import pty
import subprocess

import pytest

from nanoserve import Client, NanoserveError
from nanoserve.cli import connection
from nanoserve.cli.model_word import looks_like_model, place_model_word
from nanoserve.cli.parser import build_parser
from nanoserve.cli.talk import run_chat
from tests.support.local import greedy
from tests.support.servers import NANOSERVE

GREEDY = "--temperature", "0", "--max-tokens", "6", "--ignore-eos"
PARSER = build_parser()


@pytest.fixture(autouse=True)
def default_server(tiny_server, monkeypatch):
    monkeypatch.setattr(connection, "DEFAULT_SERVER", tiny_server.address)


@pytest.fixture
def answer(tiny_server):
    """Answers turns that alternate between the user and the assistant."""
    with Client(tiny_server.address) as client:

        def answer(*turns, system=None, max_tokens=6):
            messages = [{"role": "system", "content": system}] if system else []
            roles = ["user", "assistant"] * len(turns)
            messages += [{"role": r, "content": t} for r, t in zip(roles, turns, strict=False)]
            return client.generate(messages, greedy(max_tokens)).text

        yield answer


@pytest.fixture
def chat(monkeypatch, capsys):
    """Runs the command in this process, with these lines piped to it."""

    def chat(*lines, words=()):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(lines).encode())))
        run_chat(PARSER.parse_args(["chat", *words, *GREEDY]))
        return capsys.readouterr()

    return chat


@pytest.mark.parametrize(
    ("words", "runs", "requests", "prompt"),
    [
        ([], None, "", None),
        (["Hello"], None, "", "Hello"),
        (["Is a/b a model?"], None, "", "Is a/b a model?"),
        (["tiny"], None, "tiny", None),
        (["tiny", "--seed", "1", "Hello"], None, "tiny", "Hello"),
        (["owner/model"], "owner/model", "", None),
        (["./m", "Hello", "--adapter", "sql"], "./m", "sql", "Hello"),
        (["a/b", "Hello", "--dtype", "half"], "a/b", "", "Hello"),
        (["owner/model", "--server", "{server}"], None, "owner/model", None),
        (["and/or", "--model", "m"], "m", "", "and/or"),
        (["tiny", "--name", "tiny"], None, "tiny", "tiny"),
    ],
)
def test_a_word_is_a_served_model_a_model_to_run_or_a_message(
    tiny_server, words, runs, requests, prompt
):
    words = [word.format(server=tiny_server.address) for word in words]
    placed = place_model_word(PARSER.parse_args(["chat", *words]), may_stand_alone=True)
    assert (placed.model, placed.adapter, placed.prompt) == (runs, requests, prompt)


def test_a_single_word_to_continue_is_never_a_model():
    placed = place_model_word(PARSER.parse_args(["generate", "src/a.py"]), may_stand_alone=False)
    assert (placed.model, placed.prompt) == (None, "src/a.py")


def test_what_looks_like_a_model(tiny_model):
    models = "01-ai/Yi-6B a/b-GGUF:Q4_K_M hf.co/a/b llama3.2:1b gemma3 ./m ~/m /data/m m.gguf"
    assert all(map(looks_like_model, [*models.split(), tiny_model]))
    messages = (
        "Hi",
        "2/3",
        "12:30",
        "Why?",
        "/bye",
        "R2D2",
        "Note:",
        ".",
        "什么是TCP/IP",
        "a" * 99999,
    )
    assert not any(map(looks_like_model, messages))


def test_a_served_name_starts_a_conversation_and_an_unknown_one_is_refused(
    chat, answer, tiny_server
):
    assert chat("one", words=["tiny"]).out == answer("one") + "\n"
    with pytest.raises(NanoserveError, match="'llama3:1b' is not served here; 'tiny' is"):
        chat(words=["llama3:1b", "--server", tiny_server.address])
    for line in "Hello there", "Hello there --model m", "How are you":
        with pytest.raises(NanoserveError, match="put a prompt of several words in quotes"):
            chat(words=line.split())


def test_commands_change_the_conversation_and_never_reach_the_model(chat, answer):
    printed = chat(
        *("/help", "/set system Be brief.", "one", "two", "/clear"),
        *("/set parameter num_predict 3", "/set quiet", "/etc/hosts", "/load tiny", "three"),
        *("/show parameters", "/show system", "/show info", "/list", "/bye", "never sent"),
    )
    first = answer("one", system="Be brief.")
    answers = [first, answer("one", first, "two", system="Be brief.")]
    answers += [answer(text, system="Be brief.", max_tokens=3) for text in ("/etc/hosts", "three")]
    assert printed.out == "".join(f"{text}\n" for text in answers)
    assert printed.err.count("first token in") == 2
    for shown in "/set parameter NAME", "max_tokens: 3\n", "top_p: 1\n", "Be brief.", "model: tiny":
        assert shown in printed.err


def test_the_format_and_the_reasoning_can_be_set(chat, monkeypatch):
    requests = []
    monkeypatch.setattr(
        "nanoserve.cli.talk._stream_answer", lambda _, *request: requests.append(request) or ""
    )
    chat(
        *("/set format json", "/set think high", "/set parameter stop 'a b' c", "one"),
        *("/set noformat", "/set nothink", "/set parameter top_p .5", "two"),
    )
    (first_chat, first, *_), (second_chat, second, *_) = requests
    assert (first_chat.reasoning_effort, second_chat.reasoning_effort) == ("high", "none")
    assert (json.loads(first.json_schema), first.stop) == ({}, ("a b", "c"))
    assert (second.json_schema, second.top_p) == (None, 0.5)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/set parameter temperature -1", "temperature must be a number from 0"),
        ("/set parameter temperature hot", "'hot' is not a value for temperature"),
        ("/set parameter temprature 1", "did you mean temperature"),
        ("/set parameter num_ctx 4096", "--max-seq-len"),
        ("/set parameter n 2", "one answer at a time"),
        ("/set wordwrap", "/help lists what can be set"),
        ("/load other", "'other' is not served here"),
        ("/save mine", "cannot be saved"),
    ],
)
def test_a_mistaken_command_says_what_to_do(chat, line, words):
    with pytest.raises(NanoserveError, match=words):
        chat(line)


def test_a_terminal_takes_several_lines_and_survives_a_mistake(tiny_server, answer):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b'/claer\n/set system """a\nb"""\n"""\n/bye\n\nc\n"""\n/bye\n')
    command = [*NANOSERVE, "chat", "tiny", "--server", tiny_server.address, *GREEDY]
    result = subprocess.run(command, stdin=terminal, capture_output=True, timeout=60)
    os.close(keyboard)
    os.close(terminal)
    assert result.returncode == 0
    assert result.stdout.decode() == answer("/bye\n\nc", system="a\nb") + "\n"
    assert b"did you mean /clear?" in result.stderr


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_the_http_port_is_recognised(tiny_server, scheme):
    address = scheme + tiny_server.http.removeprefix("http://")
    with Client(address, retry_seconds=0) as client, pytest.raises(NanoserveError) as caught:
        client.model_info()
    assert str(caught.value).startswith(f"{address} is an HTTP address; give the gRPC address")
    assert "start a server" not in str(caught.value)
