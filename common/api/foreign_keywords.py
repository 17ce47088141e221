"""Answers the keywords of vLLM's and transformers' sampling that SamplingParams does not have."""

import inspect
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from typing import Any, TypeVar

from nanoserve.common.api import checks
from nanoserve.common.errors import suggestion

_NO_BEAMS = "there is no beam search, so sample several answers with n"
_NO_PROCESSORS = "use logit_bias, bad_words, allowed_token_ids or a constraint"
# Each has the value that turns it off, which is accepted, as None is, and what to do instead.
_UNSUPPORTED: dict[str, tuple[object, str]] = {
    # vLLM's
    "best_of": (1, "set n and logprobs=0, and pick an answer by its cumulative_logprob"),
    "use_beam_search": (False, _NO_BEAMS),
    "length_penalty": (1, _NO_BEAMS),
    "early_stopping": (False, _NO_BEAMS),
    "logits_processors": ([], _NO_PROCESSORS),
    "extra_args": ({}, _NO_PROCESSORS),
    "logprob_token_ids": ([], "use logprobs, which reports the top tokens"),
    "flat_logprobs": (False, "read logprobs[position][token_id]"),
    "thinking_token_budget": (-1, "use max_tokens, or the chat's reasoning_effort"),
    "output_kind": (None, "generate returns whole answers, and a stream returns what is new"),
    # transformers'
    "max_new_tokens": (None, "use max_tokens"),
    "min_new_tokens": (None, "use min_tokens"),
    "num_return_sequences": (1, "use n"),
    "num_beams": (1, _NO_BEAMS),
    "do_sample": (None, "temperature=0 is greedy decoding, and any other samples"),
}

Class = TypeVar("Class", bound=type[Any])


def explains_foreign_keywords(cls: Class) -> Class:
    """Makes a dataclass's constructor say what to use in place of a keyword that it lacks."""
    initialize: Callable[..., None] = cls.__init__
    known = frozenset(inspect.signature(cls).parameters)

    @wraps(initialize)
    def initialize_checked(self: object, *arguments: object, **keywords: object) -> None:
        for name in [name for name in keywords if name not in known]:
            _check_foreign(cls.__name__, name, keywords, known)
            del keywords[name]
        initialize(self, *arguments, **keywords)

    cls.__init__ = initialize_checked
    return cls


def _check_foreign(
    class_name: str, name: str, keywords: Mapping[str, object], known: Collection[str]
) -> None:
    if name not in _UNSUPPORTED:
        hint = suggestion(name, known)
        raise TypeError(f"{class_name} got an unexpected keyword argument {name!r}{hint}")
    off_value, advice = _UNSUPPORTED[name]
    if name == "best_of":
        off_value = keywords.get("n") or 1  # the best n of n answers are all of them
    if keywords[name] not in (None, off_value):
        raise checks.invalid(name, f"{class_name} does not take {name}; {advice}")
