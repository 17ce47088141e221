"""Compares clusters with speculative decoding and without, on real chats and standard workloads."""

from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from functools import partial

from benchmarks.support.comparison import Side, compare
from benchmarks.support.models import SMALL_MODEL
from benchmarks.support.targets import (
    CPU_WORKLOADS,
    NanoserveTarget,
    serve_nanoserve,
    workload_rounds,
)
from nanoserve import Client, SamplingParams

_BASELINE = "no speculation"

_NOTICE = """Dear residents,

The water supply to the north side of the building will be turned off on Tuesday from nine in \
the morning until about two in the afternoon, while the main valve in the cellar is replaced. \
Please fill a few bottles the evening before, and do not start washing machines or dishwashers \
on Tuesday morning. When the water comes back it may run brown for a minute or two, which is \
harmless. If your taps are still dry on Tuesday evening, call the caretaker, whose number is \
on the board in the entrance hall."""
_CODE = '''def total_price(items, tax_rate):
    """Returns the price of all the items, with tax."""
    result = 0
    for item in items:
        if item["count"] <= 0:
            raise ValueError("the count must be positive")
        price = item["price"] * item["count"]
        if item.get("discount"):
            price = price * (1 - item["discount"])
        result = result + price
    return round(result * (1 + tax_rate), 2)
'''
_PROMPTS = {
    "editing": f"{_NOTICE}\n\nWrite this letter again, with Tuesday changed to Friday.",
    "quoting": f"{_NOTICE}\n\nQuote the letter above word for word.",
    "code": f"```python\n{_CODE}```\nRename `result` to `subtotal`, and show the whole function.",
    "new code": "Write a Python class for a stack, with push, pop and peek methods.",
    "summary": f"{_NOTICE}\n\nSummarize this letter in your own words.",
    "story": "Write a short story about a lighthouse.",
    "essay": "Explain how vaccines work, and why some need a second dose.",
    "schema": "Describe a customer of a bookshop, as JSON.",
}
_CUSTOMER_FIELDS = {
    **dict.fromkeys(["first_name", "last_name", "city", "country"], "string"),
    **dict.fromkeys(["age", "orders_this_year"], "integer"),
    **dict.fromkeys(["favourite_author", "favourite_genre"], "string"),
    **dict.fromkeys(["has_loyalty_card", "wants_newsletter"], "boolean"),
}
_CUSTOMER = {
    "type": "object",
    "properties": {name: {"type": kind} for name, kind in _CUSTOMER_FIELDS.items()},
    "required": list(_CUSTOMER_FIELDS),
    "additionalProperties": False,
}


def add_arguments(parser: ArgumentParser) -> None:
    names = [*_PROMPTS, *CPU_WORKLOADS]
    parser.add_argument("--drafters", nargs="+", default=["ngram", SMALL_MODEL])
    parser.add_argument("--cases", nargs="+", choices=names, default=names)


def run(arguments: Namespace) -> None:
    with ExitStack() as stack:
        servers = {}
        for drafter in "none", *arguments.drafters:
            # Drafts are chosen from timings taken at start-up, so suspending a server is harmless.
            server = serve_nanoserve(arguments.model, "--speculative-model", drafter)
            servers[_BASELINE if drafter == "none" else drafter] = stack.enter_context(server)
        for name in arguments.cases:
            if name in _PROMPTS:
                _compare_on_chat(name, servers, arguments.rounds)
            else:
                _compare_on_workload(name, servers, arguments.rounds)


def _compare_on_chat(name: str, servers: dict[str, NanoserveTarget], num_rounds: int) -> None:
    messages = [{"role": "user", "content": _PROMPTS[name]}]
    schema = _CUSTOMER if name == "schema" else None
    params = SamplingParams(max_tokens=200, temperature=0, json_schema=schema)
    distinct_answers = set()

    def chat(client: Client, round_number: int) -> int:
        # The salt keeps a round from finding the prompt in the prefix cache.
        answer = client.generate(messages, params, cache_salt=f"{name}{round_number}")
        distinct_answers.add(tuple(answer.token_ids))
        return len(answer.token_ids)

    sides = [
        Side(drafter, partial(chat, server.client), _baseline_of(drafter), server.process)
        for drafter, server in servers.items()
    ]
    compare(name, sides, range(num_rounds))
    assert len(distinct_answers) == 1, "speculation changed a token"


def _compare_on_workload(name: str, servers: dict[str, NanoserveTarget], num_rounds: int) -> None:
    sides = [server.as_side(drafter, _baseline_of(drafter)) for drafter, server in servers.items()]
    compare(name, sides, workload_rounds(name, num_rounds))


def _baseline_of(drafter: str) -> str | None:
    return None if drafter == _BASELINE else _BASELINE
