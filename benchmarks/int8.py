"""What int8 costs in perplexity and gains in memory, against 16 bits in the same run."""

import argparse
import math
from pathlib import Path

from benchmarks.contenders import MODEL
from nanoserve import LLM, SamplingParams
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.worker.loading.formats import open_checkpoint

_WINDOW = 1024
_VARIANTS = {
    "16 bits": {},
    "int8 weights": {"quantization": "int8"},
    "int8 KV cache": {"kv_cache_dtype": "int8"},
    "both": {"quantization": "int8", "kv_cache_dtype": "int8"},
}


def compare_accuracy(model: str, text: str, num_windows: int, variants: list[str]) -> None:
    token_ids = Tokenizer(open_checkpoint(model).read_text_assets(vocab_size=0)).encode(text)
    if len(token_ids) < num_windows * _WINDOW:
        raise SystemExit(f"the text has {len(token_ids):,} tokens, which is too few")
    stride = len(token_ids) // num_windows
    windows = [token_ids[i * stride :][:_WINDOW] for i in range(num_windows)]
    first = None
    for name in variants:
        with LLM(model, **_VARIANTS[name]) as llm:
            answers = llm.generate(windows, SamplingParams(max_tokens=1, prompt_logprobs=0), False)
            limits = llm._engine.scheduler.limits
        scores = [each.logprob for answer in answers for each in answer.prompt_logprobs[1:]]
        perplexity = math.exp(-sum(scores) / len(scores))
        first = first or (perplexity, limits)
        print(
            f"{name:14} perplexity {perplexity:.3f} ({perplexity / first[0] - 1:+.2%}) on "
            f"{len(scores):,} tokens; weights {limits.weight_bytes / first[1].weight_bytes:.1%}; "
            f"{first[1].kv_bytes_per_token / limits.kv_bytes_per_token:.2f} times the KV tokens",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("text", type=Path, help="a long file of plain text")
    parser.add_argument("--windows", type=int, default=20, help=f"of {_WINDOW} tokens")
    parser.add_argument("--variants", nargs="+", choices=_VARIANTS, default=list(_VARIANTS))
    arguments = parser.parse_args()
    text = arguments.text.read_text()
    compare_accuracy(arguments.model, text, arguments.windows, arguments.variants)


if __name__ == "__main__":
    main()
