"""Picks a replica: the one that has seen this conversation, unless it is too busy.

Every router ranks the replicas alike for a given key (rendezvous hashing), so routers need not
talk to each other, and a replica that comes or goes moves only its own share of the keys.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from nanoserve.common.api.chat import Chat
from nanoserve.common.api.request import Prompt

_MOST_OVER_MEAN = 1.25
# Under light load, chance alone often passes that bound, and a move would cost far more than a few
# more sequences in a batch do.
_SLACK_FOR_HISTORY = 4
_KEY_TOKENS = 256  # of a prompt that is not a chat, in which no turn can be seen


class Replica(Protocol):
    address: str

    @property
    def num_sequences(self) -> int: ...


Candidate = TypeVar("Candidate", bound=Replica)


class Affinity(NamedTuple):
    key: bytes = b""
    has_history: bool = False  # earlier turns, which only the key's replica has cached


def affinity_of(prompt: Prompt, token_ids: Sequence[int], cache_salt: str) -> Affinity:
    """A chat's key is the same in every turn. It goes past the system message, which many share."""
    opening: list[object] = list(token_ids[:_KEY_TOKENS])
    has_history = False
    if isinstance(prompt, Chat):
        roles = [message["role"] for message in prompt.messages]
        count = roles.index("user") + 1 if "user" in roles else 1
        opening = [message["content"] for message in prompt.messages[:count]]
        has_history = "assistant" in roles[count:]
    return Affinity(
        hashlib.sha256(json.dumps([cache_salt, opening]).encode()).digest(), has_history
    )


def choose(affinity: Affinity, replicas: Sequence[Candidate]) -> Candidate:
    mean = (sum(each.num_sequences for each in replicas) + 1) / len(replicas)
    slack = _SLACK_FOR_HISTORY if affinity.has_history else 0
    most = max(_MOST_OVER_MEAN * mean, math.ceil(mean), mean + slack)
    return max(
        (each for each in replicas if each.num_sequences + 1 <= most),
        key=lambda each: hashlib.sha256(affinity.key + each.address.encode()).digest(),
    )
