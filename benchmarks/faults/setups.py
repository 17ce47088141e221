"""The servers that are struck, and what their streams ask for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

ADAPTERS = "first", "second", "third"
# This is a link, which leads to each of the others in turn while the streams run.
REPLACED_ADAPTER = "replaced"
_API_KEYS = "key-of-one-team", "key-of-another"
_SCHEMA = {
    "type": "array",
    "items": {
        "type": "object",
        "properties": {"name": {"type": "string", "maxLength": 6}, "ok": {"type": "boolean"}},
        "required": ["name", "ok"],
        "additionalProperties": False,
    },
    "minItems": 2,
}


@dataclass(frozen=True)
class Setup:
    """A model, the flags of its server, and the requests that make use of them."""

    checkpoint: str = "dense"  # one of those in checkpoints.py
    flags: str = ""  # {folder} stands for the folder of the checkpoints
    num_ranks: int = 1
    # A fault in prefill or decode waits for a step that has this. tripwires.py lists the features.
    feature: str = ""
    # The streams take turns through each of these.
    models: Sequence[str] = ("",)
    api_keys: Sequence[str | None] = (None,)
    sampling: Sequence[Mapping[str, Any]] = field(default=({},))


SETUPS = {
    "plain": Setup(
        sampling=(
            {},
            {"n": 3},
            {"stop": ["e", ". "]},
            {"repetition_penalty": 1.3, "frequency_penalty": 0.5, "min_tokens": 8},
        )
    ),
    "ranks": Setup(flags="--tensor-parallel-size 2", num_ranks=2),
    "stages": Setup(flags="--pipeline-parallel-size 2", num_ranks=2),
    # There are more adapters than slots, so they are loaded again and again. Only the later half of
    # the streams, which never resume, name the one that is replaced: its copies die with a router.
    "adapters": Setup(
        flags="--lora-dir {folder}/adapters --max-loras 2",
        feature="an adapter",
        models=("", *ADAPTERS, *ADAPTERS[:2], "", *[REPLACED_ADAPTER] * 5),
    ),
    "grammars": Setup(
        feature="a grammar",
        sampling=(
            {"json_schema": _SCHEMA},
            {"regex": r"([a-z]{2,5} ){8,20}\d+"},
            {"grammar": 'start: item+ "."\nitem: "(" (item | /[xyz]/)+ ")"'},
        ),
    ),
    # With few tokens to choose from, an answer repeats itself, and so n-gram lookup finds drafts.
    "ngram": Setup(
        flags="--speculative-model ngram",
        feature="draft tokens",
        sampling=({"temperature": 0, "allowed_token_ids": [50, 60]}, {"top_k": 2}),
    ),
    "draft-model": Setup(
        checkpoint="target",
        flags="--speculative-model {folder}/draft",
        feature="draft tokens",
    ),
    "hybrid": Setup(checkpoint="hybrid", feature="a recurrent state"),
    "int4": Setup(checkpoint="wide", flags="--quantization int4"),
    "keys": Setup(
        flags=f"--api-keys {','.join(_API_KEYS)} --num-kvcache-blocks 40",
        feature="two keys and a preemption",
        api_keys=_API_KEYS,
    ),
}
