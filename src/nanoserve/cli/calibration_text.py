"""Two texts that share no token: one to calibrate on, and one to evaluate on."""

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

_OPENING = "The"


def read_windows(
    path: Path, tokenizer: Tokenizer, counts: Sequence[int], size: int
) -> list[Windows]:
    """Spread evenly over the file, whose start is for calibration and whose rest is not."""
    name = f"the calibration file {quote(str(path))}"
    try:
        text = read_text_file(path)
    except (OSError, UnicodeError) as error:
        raise _refusal(f"cannot read {name} as UTF-8 text: {first_line(error)}") from error
    if "\0" in text:
        raise _refusal(f"{name} is not text: it holds a zero byte")
    lengths = _lengths(counts, size)
    token_ids, start = tokenizer.encode_as_text(text), _start(tokenizer)
    if len(token_ids) < (needed := sum(counts)):
        advice = "add text, or lower --calibration-tokens and --evaluation-tokens"
        raise _refusal(f"{name} has {len(token_ids):,} tokens, and {needed:,} are needed; {advice}")
    gap, first, texts = (len(token_ids) - needed) // sum(map(len, lengths)), 0, []
    for own in lengths:
        texts.append(windows := Windows())
        for length in own:
            windows.append([*start, *token_ids[first : first + length - len(start)]])
            first += length + gap
    return texts


def sample_windows(
    settings: Settings, tokenizer: Tokenizer, counts: Sequence[int], size: int
) -> list[Windows]:
    """The model writes them itself."""
    lengths = _lengths(counts, size)
    opening = tokenizer.encode(_OPENING)
    plain = SamplingParams(temperature=1, top_p=1, top_k=0, repetition_penalty=1, ignore_eos=True)
    flat = [length for own in lengths for length in own]
    params = [
        replace(plain, max_tokens=max(length - len(opening), 1), seed=seed)
        for seed, length in enumerate(flat)
    ]
    given = {name: getattr(settings, name) for name in QUANTIZE_SETTINGS}
    with LLM(settings.model, **given) as llm:
        answers = iter(llm.generate([opening] * len(flat), params))
    return [[[*opening, *next(answers).token_ids][:length] for length in own] for own in lengths]


def _start(tokenizer: Tokenizer) -> list[int]:
    """The BOS token, for models that expect one."""
    return tokenizer.encode("")[:1]


def _lengths(counts: Sequence[int], size: int) -> list[list[int]]:
    """Of each text's windows. One of a single token would predict nothing."""
    return [[min(size, count - first) for first in range(0, count - 1, size)] for count in counts]


def _refusal(message: str) -> NanoserveError:
    return NanoserveError(Reason.BAD_FILE, message)
