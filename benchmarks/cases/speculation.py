"""Speed with speculation over speed without, on real prompts and standard workloads."""

import argparse
import statistics
import time
from contextlib import ExitStack

from benchmarks.contenders import MODEL, WORKLOADS, nanoserve, speeds
from nanoserve import Client, SamplingParams
from nanoserve.bench.workloads import SHAPES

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
PROMPTS = {
    "editing": f"{_NOTICE}\n\nWrite this letter again, with Tuesday changed to Friday.",
    "quoting": f"{_NOTICE}\n\nQuote the letter above word for word.",
    "code": f"```python\n{_CODE}```\nRename `result` to `subtotal`, and show the whole function.",
    "new code": "Write a Python class for a stack, with push, pop and peek methods.",
    "summary": f"{_NOTICE}\n\nSummarize this letter in your own words.",
    "story": "Write a short story about a lighthouse.",
}


def chat_rate(client: Client, prompt: str, salt: str, answers: set[tuple[int, ...]]) -> float:
    """Tokens/s, with the prompt's time."""
    start, params = time.perf_counter(), SamplingParams(max_tokens=200, temperature=0)
    answer = client.generate([{"role": "user", "content": prompt}], params, cache_salt=salt)
    answers.add(tuple(answer.token_ids))
    return len(answer.token_ids) / (time.perf_counter() - start)


def report(name: str, drafters: list[str], rounds: list[list[float]]) -> None:
    line = f"{name:9} {statistics.median(each[0] for each in rounds):6.1f} tokens/s"
    for column, drafter in enumerate(drafters, 1):
        ratios = sorted(each[column] / each[0] for each in rounds)
        line += f"; {drafter} {statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    small = "HuggingFaceTB/SmolLM2-135M-Instruct"
    parser.add_argument("--drafters", nargs="+", default=["ngram", small])
    parser.add_argument(
        "--cases", nargs="+", choices=[*PROMPTS, *WORKLOADS], default=[*PROMPTS, *WORKLOADS]
    )
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    with ExitStack() as stack:
        flags = [(), *(("--speculative-model", each) for each in arguments.drafters)]
        engines = [stack.enter_context(nanoserve(arguments.model, *own)) for own in flags]
        clients = [each.stream.client for each in engines]
        for name in arguments.cases:
            numbers, answers = range(arguments.rounds), set()
            if name in PROMPTS:
                rounds = [
                    [chat_rate(c, PROMPTS[name], f"{name}{n}", answers) for c in clients]
                    for n in numbers
                ]
                assert len(answers) == 1, "speculation changed a token"
            else:  # one at a time, as a server that is suspended would misjudge its steps
                rounds = [[speeds([e], SHAPES[name].draw(n))[0] for e in engines] for n in numbers]
            report(name, arguments.drafters, rounds)


if __name__ == "__main__":
    main()
