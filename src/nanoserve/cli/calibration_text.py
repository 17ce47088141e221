"""The texts of `nanoserve quantize`: those to calibrate on, and a separate one to evaluate on.

A text is a list of windows of token ids, and the model reads each window on its own. The functions
here return one text for each of `token_counts`.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from nanoserve.cli.parser import QUANTIZE_SETTINGS
from nanoserve.common.api.sampling_params import SamplingParams
from nanoserve.common.config.files import read_text_file
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError, Reason, first_line, quote
from nanoserve.llm import LLM
from nanoserve.router.text.tokenizer import Tokenizer

Windows = list[list[int]]

# The prompt from which the model generates its own text.
_PROMPT = "The"


def read_windows(
    path: Path, tokenizer: Tokenizer, token_counts: Sequence[int], window_size: int
) -> list[Windows]:
    """Takes windows that are spread evenly over a file, and that do not overlap."""
    name = f"the calibration file {quote(str(path))}"
    try:
        content = read_text_file(path)
    except (OSError, UnicodeError) as error:
        message = f"cannot read {name} as UTF-8 text: {first_line(error)}"
        raise NanoserveError(Reason.BAD_FILE, message) from error
    if "\0" in content:
        raise NanoserveError(Reason.BAD_FILE, f"{name} is not text: it holds a zero byte")
    token_ids = tokenizer.encode_as_text(content)
    num_needed = sum(token_counts)
    if len(token_ids) < num_needed:
        message = (
            f"{name} has {len(token_ids):,} tokens, and {num_needed:,} are needed; "
            "add text, or lower --calibration-tokens and --evaluation-tokens"
        )
        raise NanoserveError(Reason.BAD_FILE, message)

    lengths_by_text = [_window_lengths(count, window_size) for count in token_counts]
    num_windows = sum(len(lengths) for lengths in lengths_by_text)
    gap = (len(token_ids) - num_needed) // num_windows
    bos = tokenizer.encode("")[:1]  # empty if the model expects no BOS token
    texts = []
    start = 0
    for lengths in lengths_by_text:
        windows = []
        for length in lengths:
            windows.append([*bos, *token_ids[start : start + length - len(bos)]])
            start += length + gap
        texts.append(windows)
    return texts


def generate_windows(
    settings: Settings, tokenizer: Tokenizer, token_counts: Sequence[int], window_size: int
) -> list[Windows]:
    """Lets the model generate each window, with a seed of its own."""
    lengths_by_text = [_window_lengths(count, window_size) for count in token_counts]
    all_lengths = [length for lengths in lengths_by_text for length in lengths]
    prompt = tokenizer.encode(_PROMPT)
    # These override generation_config.json, so that the text follows the model's own distribution.
    plain = SamplingParams(temperature=1, top_p=1, top_k=0, repetition_penalty=1, ignore_eos=True)
    params = [
        replace(plain, max_tokens=max(length - len(prompt), 1), seed=seed)
        for seed, length in enumerate(all_lengths)
    ]
    llm_settings = {name: getattr(settings, name) for name in QUANTIZE_SETTINGS}
    with LLM(settings.model, **llm_settings) as llm:
        answers = iter(llm.generate([prompt] * len(params), params))

    texts = []
    for lengths in lengths_by_text:
        windows = []
        for length in lengths:
            token_ids = [*prompt, *next(answers).token_ids]
            windows.append(token_ids[:length])
        texts.append(windows)
    return texts


def _window_lengths(num_tokens: int, window_size: int) -> list[int]:
    """Leaves out a last window of a single token, which would have no next token to predict."""
    starts = range(0, num_tokens - 1, window_size)
    return [min(window_size, num_tokens - start) for start in starts]
