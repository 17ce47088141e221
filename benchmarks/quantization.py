"""Measures what each way of quantizing costs in perplexity, and saves in memory.

Text is scored as llama.cpp's llama-perplexity scores it: the start of the file is cut into windows,
and only the second half of each counts. The first variant is the baseline for the others.
"""

import argparse
import array
import math
import re
import statistics
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.peers import install
from benchmarks.support.limits import NUM_CORES
from benchmarks.support.models import MODEL
from nanoserve import LLM, SamplingParams
from nanoserve.router.text.tokenizer import Tokenizer
from nanoserve.worker.loading.formats import open_checkpoint

_WINDOW_TOKENS = 512
_FIRST_SCORED = _WINDOW_TOKENS // 2 + 1
# llama-perplexity's file of logits has this many bytes before the token ids.
_LOGITS_HEADER_BYTES = 20

# These variants serve the 16-bit model with some settings.
_SETTINGS: dict[str, dict[str, str]] = {
    "16-bit": {},
    "int8": {"quantization": "int8"},
    "int8-kv": {"kv_cache_dtype": "int8"},
    "int8+int8-kv": {"quantization": "int8", "kv_cache_dtype": "int8"},
    "int4": {"quantization": "int4"},
}
_CALIBRATED = "calibrated"
_GGUF = "Q4_K_M"
_LLAMA_CPP = "llama.cpp"


@dataclass(frozen=True)
class VariantResult:
    """The predictions and the memory use of one variant."""

    logprobs: list[float]  # of the scored tokens
    likeliest_ids: list[int]  # at the same positions
    weight_bytes: int
    kv_bytes_per_token: int

    @property
    def perplexity(self) -> float:
        return math.exp(-statistics.fmean(self.logprobs))


def read_windows(model: str, text: Path, num_windows: int) -> list[list[int]]:
    """Each window holds the text's own tokens, but for a BOS token that replaces the first."""
    tokenizer = Tokenizer(open_checkpoint(model).read_text_assets(vocab_size=0))
    bos = tokenizer.encode("")[:1]  # empty if the model expects no BOS token
    # Reading bytes keeps the line ends as llama.cpp sees them.
    token_ids = bos + tokenizer.encode_as_text(text.read_bytes().decode())
    if len(token_ids) <= num_windows * _WINDOW_TOKENS:
        raise SystemExit(f"the text has {len(token_ids):,} tokens, which is too few")
    starts = range(0, num_windows * _WINDOW_TOKENS, _WINDOW_TOKENS)
    return [bos + token_ids[start + len(bos) : start + _WINDOW_TOKENS] for start in starts]


def measure(model: str | Path, windows: list[list[int]], **settings: str) -> VariantResult:
    params = SamplingParams(max_tokens=1, prompt_logprobs=1)
    with LLM(str(model), **settings) as llm:
        answers = llm.generate(windows, params, use_tqdm=False)
        sizes = llm._engine.scheduler.limits  # The public API does not give the KV's size.
    logprobs = []
    likeliest_ids = []
    for answer in answers:
        for entry in answer.prompt_logprobs[_FIRST_SCORED:]:
            assert entry.logprob is not None
            logprobs.append(entry.logprob)
            likeliest_ids.append(entry.top[0].token_id)
    return VariantResult(logprobs, likeliest_ids, sizes.weight_bytes, sizes.kv_bytes_per_token)


def measure_calibrated(model: str, windows: list[list[int]]) -> VariantResult:
    """The model generates its own calibration text, so it never sees the windows."""
    with TemporaryDirectory() as folder:
        command = sys.executable, "-m", "nanoserve", "quantize", model, "--bits", "4", "-o", folder
        subprocess.run(command, check=True, stdout=sys.stderr)
        return measure(folder, windows)


def llama_cpp_perplexity(program: Path, gguf: Path, text: Path, windows: list[list[int]]) -> float:
    """It tokenizes the text itself, so this checks its tokens in the file of logits."""
    with TemporaryDirectory() as folder:
        logits = Path(folder) / "logits"
        command: list[str | Path] = [program, "--model", gguf, "--file", text]
        command += ["--save-all-logits", logits, "--threads", str(NUM_CORES)]
        command += ["--ctx-size", str(_WINDOW_TOKENS), "--chunks", str(len(windows))]
        run = subprocess.run(command, capture_output=True, text=True, errors="replace")
        estimate = re.search(r"Final estimate: PPL = ([\d.]+)", run.stdout + run.stderr)
        if estimate is None:
            raise SystemExit(f"llama-perplexity failed:\n{run.stderr[-2000:]}")
        their_ids = array.array("i")
        with logits.open("rb") as file:
            file.seek(_LOGITS_HEADER_BYTES)
            their_ids.fromfile(file, len(windows) * _WINDOW_TOKENS)
    for index, window in enumerate(windows):
        start = index * _WINDOW_TOKENS
        # The file has the tokens from before a BOS token replaced the first of each later window.
        skipped = 1 if index else 0
        if their_ids[start + skipped : start + _WINDOW_TOKENS].tolist() != window[skipped:]:
            raise SystemExit(f"llama.cpp has other tokens in window {index}")
    return float(estimate[1])


def report(name: str, result: VariantResult, baseline: VariantResult) -> None:
    """The ± is the change's standard error, from the differences between the same tokens."""
    change = result.perplexity / baseline.perplexity - 1
    logprob_pairs = zip(result.logprobs, baseline.logprobs, strict=True)
    differences = [ours - theirs for ours, theirs in logprob_pairs]
    standard_error = (1 + change) * statistics.stdev(differences) / math.sqrt(len(differences))
    id_pairs = zip(result.likeliest_ids, baseline.likeliest_ids, strict=True)
    agreement = statistics.fmean(ours == theirs for ours, theirs in id_pairs)
    weight_share = result.weight_bytes / baseline.weight_bytes
    kv_capacity = baseline.kv_bytes_per_token / result.kv_bytes_per_token
    print(
        f"{name:12} perplexity {result.perplexity:.3f} ({change:+.2%} ± {standard_error:.2%});"
        f" top-1 agreement {agreement:.1%};"
        f" weights {result.weight_bytes / 2**20:,.1f} MiB ({weight_share:.1%});"
        f" {kv_capacity:.2f} times the KV tokens",
        flush=True,
    )


def report_llama_cpp(perplexity: float, gguf: Path, ours: VariantResult | None) -> None:
    size = gguf.stat().st_size / 2**20
    line = f"{_LLAMA_CPP:12} perplexity {perplexity:.3f}; file {size:,.1f} MiB"
    if ours:
        line += f"; nanoserve's on the same file differs by {ours.perplexity / perplexity - 1:+.2%}"
    print(line)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", default=MODEL)
    add("text", type=Path, help="a long file of plain text")
    add("--windows", type=int, default=40, help=f"of {_WINDOW_TOKENS} tokens each")
    variants = [*_SETTINGS, _CALIBRATED, _GGUF, _LLAMA_CPP]
    add(
        "--variants",
        nargs="+",
        choices=variants,
        default=variants,
        help=f"{_CALIBRATED} runs `nanoserve quantize --bits 4`; {_LLAMA_CPP} runs {_GGUF}'s file",
    )
    add(
        "--checkpoints",
        nargs="+",
        default=[],
        metavar="MODEL",
        help="quantized copies of the model to measure too, which were not calibrated on this text",
    )
    add("--gguf", type=Path, help=f"{_GGUF}'s file; by default llama.cpp's tools make it")
    add("--llama-perplexity", type=Path, help="the program; by default it is built from source")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    model = arguments.model
    windows = read_windows(model, arguments.text, arguments.windows)
    gguf = arguments.gguf
    if gguf is None and {_GGUF, _LLAMA_CPP} & set(arguments.variants):
        gguf = install.gguf_file(model, _GGUF)
    print(f"{len(windows) * (_WINDOW_TOKENS - _FIRST_SCORED):,} tokens are scored", flush=True)

    results: dict[str, VariantResult] = {}
    own_variants = [name for name in arguments.variants if name != _LLAMA_CPP]
    for name in own_variants + arguments.checkpoints:
        if name in _SETTINGS:
            results[name] = measure(model, windows, **_SETTINGS[name])
        elif name == _CALIBRATED:
            results[name] = measure_calibrated(model, windows)
        else:
            results[name] = measure(gguf if name == _GGUF else name, windows)
        report(name, results[name], baseline=next(iter(results.values())))

    if _LLAMA_CPP in arguments.variants:
        program = arguments.llama_perplexity or install.llama_cpp_program("llama-perplexity")
        perplexity = llama_cpp_perplexity(program, gguf, arguments.text, windows)
        report_llama_cpp(perplexity, gguf, results.get(_GGUF))


if __name__ == "__main__":
    main()
