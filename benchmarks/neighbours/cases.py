"""What the noisy key sends."""

from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.neighbours.calls import encode_head, encode_post, random_text
from benchmarks.neighbours.noise import Flood, Held, Noise, Ordinary, Repeated
from benchmarks.neighbours.server import METERED_KEY, NOISY_KEY, Setup

ORDINARY = Ordinary(NOISY_KEY, prompt_tokens=64, output_tokens=128)
# The prompt's and the answer's tokens of each kind of work whose shares are measured.
SHARED_WORK = {"shares-decode": (16, 256), "shares-prompt": (512, 4)}

# Each of the template's loops runs once for each letter of the chat's first message, unless that
# is short. It does not call `range`, whose steps are easy to count.
_LOOPS = (
    "{% set text = messages[0].content %}{% if text | length > 32 %}"
    "{% for a in text %}{% for b in text %}{% for c in text %}{% endfor %}{% endfor %}{% endfor %}"
    "{% endif %}"
)


@dataclass(frozen=True)
class SizedCall:
    """A call that one client repeats. If it is refused, so is its largest size that is accepted."""

    request: Callable[[int], bytes]
    size: int
    unit: str


@dataclass(frozen=True)
class Case:
    """One input. `noise` takes the tokens a second that the server did when it was merely full."""

    description: str
    noise: Callable[[float], Noise] | SizedCall
    setup: Setup = field(default_factory=Setup)
    duration: int = 1  # in units of --seconds


def _completion(key: str = NOISY_KEY, **body: object) -> bytes:
    return encode_post(key, "/v1/completions", body)


def _hold_all_slots(priority: int) -> Noise:
    request = _completion(prompt="a", n=128, max_tokens=4000, ignore_eos=True, priority=priority)
    return Repeated([request], num_clients=2)


def _flood(capacity: float) -> Noise:
    return Flood(ORDINARY, 10 * capacity)


def _long_prompt(num_bytes: int) -> bytes:
    return _completion(prompt="1" * num_bytes)


def _tokenize(num_bytes: int) -> bytes:
    body = {"prompt": "1" * num_bytes, "return_token_strs": True}
    return encode_post(NOISY_KEY, "/tokenize", body)


def _guided_choice(num_bytes: int) -> bytes:
    choices = [random_text(96) for _ in range(num_bytes // 100 + 1)]
    return _completion(prompt=["a"] * 256, guided_choice=choices)


def _prompt_logprobs(num_ids: int) -> bytes:
    prompts = [list(random_text(num_ids).encode()) for _ in range(4)]
    return _completion(prompt=prompts, prompt_logprobs=20, max_tokens=1)


def _many_choices(num_ids: int) -> bytes:
    return _completion(prompt=list(random_text(num_ids).encode()), n=128, max_tokens=1)


def _schema(num_strings: int) -> bytes:
    """The names are random, so that no cache of compiled grammars has the schema."""
    properties = {random_text(8): {"type": "string"} for _ in range(num_strings)}
    return _completion(prompt="a", n=128, guided_json={"type": "object", "properties": properties})


def _looping_chat(num_letters: int) -> bytes:
    body = {"messages": [{"role": "user", "content": "a" * num_letters}], "max_tokens": 1}
    return encode_post(NOISY_KEY, "/v1/chat/completions", body)


def _unread(key: str, max_tokens: int) -> Noise:
    request = _completion(
        key, prompt="a", n=64, max_tokens=max_tokens, ignore_eos=True, stream=True
    )
    return Held(request, num_connections=8, seconds_apart=0.5)


def _unfinished_body() -> bytes:
    return encode_head(NOISY_KEY, "/v1/completions", 8_000_000) + b" " * 7_900_000


CASES = {
    "slots": Case("two calls with n: 128 and max_tokens: 4000", lambda _: _hold_all_slots(0)),
    "priority": Case("the same, with a priority of -2^31", lambda _: _hold_all_slots(-(2**31))),
    "flood": Case(
        "ordinary requests at ten times the capacity of a model of 57M parameters",
        _flood,
        Setup(hidden_size=1536),
        duration=6,  # so that the queue fills
    ),
    # The tiny model is so fast that this is more requests than one router can even refuse.
    "flood-router": Case("the same, at ten times the tiny model's capacity", _flood),
    "prompt": Case('a prompt of "1"s', SizedCall(_long_prompt, 8_000_000, "bytes")),
    # The dearest refusal is of the largest prompt that only the tokenizer shows to be too long.
    "prompts": Case(
        "prompts that are too long, of 4 MB, 2 MB and so on down to 16 kB",
        lambda _: Repeated([_long_prompt(8_000_000 >> shift) for shift in range(1, 10)]),
    ),
    "tokenize": Case("/tokenize with return_token_strs", SizedCall(_tokenize, 8_000_000, "bytes")),
    "choice": Case("256 prompts with a guided_choice", SizedCall(_guided_choice, 900_000, "bytes")),
    "logprobs": Case(
        "4 prompts with prompt_logprobs: 20", SizedCall(_prompt_logprobs, 6000, "ids each")
    ),
    "choices": Case("a long prompt, with n: 128", SizedCall(_many_choices, 8000, "ids")),
    "schema": Case("a schema, with n: 128", SizedCall(_schema, 2000, "optional strings")),
    "bodies": Case(
        "100 connections that each send 7.9 MB of a declared 8 MB",
        lambda _: Held(_unfinished_body(), 100),
    ),
    "unread": Case(
        "8 streams of 12,800 tokens that are never read, from a key with 20,000 tokens a minute",
        lambda _: _unread(METERED_KEY, 200),
    ),
    "unread-long": Case(
        "8 streams of 512,000 tokens that are never read", lambda _: _unread(NOISY_KEY, 8000)
    ),
    "header": Case(
        "100 connections that send half a header, with no key",
        lambda _: Held(b"POST /v1/completions HTTP/1.1\r\nhost: 127.0.0.1\r\ncontent-", 100),
    ),
    "idle": Case(
        "400 idle connections under ulimit -n 256",
        lambda _: Held(b"", 400),
        Setup(max_open_files=256),
    ),
    "template": Case(
        "a chat template that loops for the cube of the message's length",
        SizedCall(_looping_chat, 4000, "letters"),
        Setup(template_start=_LOOPS),
    ),
}
