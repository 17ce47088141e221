"""Measures what int8 costs in perplexity and saves in memory, against 16 bits in the same run."""

import argparse
import math
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.support.models import MODEL
from nanoserve import LLM, SamplingParams
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.worker.loading.formats import open_checkpoint

_WINDOW_TOKENS = 1024
# The settings of each variant. The first variant that runs is the baseline for the others.
_VARIANTS: dict[str, dict[str, str]] = {
    "16 bits": {},
    "int8 weights": {"quantization": "int8"},
    "int8 KV cache": {"kv_cache_dtype": "int8"},
    "both": {"quantization": "int8", "kv_cache_dtype": "int8"},
}


@dataclass(frozen=True)
class VariantResult:
    """The accuracy and the memory use of one variant."""

    perplexity: float
    num_tokens: int  # the number of logprobs behind the perplexity
    weight_bytes: int
    kv_bytes_per_token: int


def choose_windows(model: str, text: str, num_windows: int) -> list[list[int]]:
    """Tokenizes the text, and returns windows that are spread evenly over it."""
    tokenizer = Tokenizer(open_checkpoint(model).read_text_assets(vocab_size=0))
    token_ids = tokenizer.encode(text)
    if len(token_ids) < num_windows * _WINDOW_TOKENS:
        raise SystemExit(f"the text has {len(token_ids):,} tokens, which is too few")
    stride = len(token_ids) // num_windows
    starts = [index * stride for index in range(num_windows)]
    return [token_ids[start : start + _WINDOW_TOKENS] for start in starts]


def measure(model: str, windows: list[list[int]], settings: dict[str, str]) -> VariantResult:
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    with LLM(model, **settings) as llm:
        answers = llm.generate(windows, params, use_tqdm=False)
        sizes = llm._engine.scheduler.limits  # The public API does not give the KV's size.
    logprobs = []
    for answer in answers:
        # A window's first token has no logprob, because nothing comes before it.
        for entry in answer.prompt_logprobs[1:]:
            assert entry.logprob is not None
            logprobs.append(entry.logprob)
    perplexity = math.exp(-statistics.fmean(logprobs))
    return VariantResult(perplexity, len(logprobs), sizes.weight_bytes, sizes.kv_bytes_per_token)


def report(name: str, result: VariantResult, baseline: VariantResult) -> None:
    perplexity_change = result.perplexity / baseline.perplexity - 1
    weight_share = result.weight_bytes / baseline.weight_bytes
    kv_capacity = baseline.kv_bytes_per_token / result.kv_bytes_per_token
    print(
        f"{name:14} perplexity {result.perplexity:.3f} ({perplexity_change:+.2%})"
        f" on {result.num_tokens:,} tokens; weights {weight_share:.1%};"
        f" {kv_capacity:.2f} times the KV tokens",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("text", type=Path, help="a long file of plain text")
    parser.add_argument("--windows", type=int, default=20, help=f"of {_WINDOW_TOKENS} tokens each")
    parser.add_argument("--variants", nargs="+", choices=_VARIANTS, default=list(_VARIANTS))
    arguments = parser.parse_args()
    windows = choose_windows(arguments.model, arguments.text.read_text(), arguments.windows)
    results = []
    for name in arguments.variants:
        results.append(measure(arguments.model, windows, _VARIANTS[name]))
        report(name, results[-1], baseline=results[0])


if __name__ == "__main__":
    main()
