"""Picks a replica: the one that has seen this conversation, unless it is too busy.

Every router ranks the replicas alike for a given key (rendezvous hashing), so routers need not
talk to each other, and a replica that comes or goes moves only its own share of the keys.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Protocol, TypeVar

from nanoserve.common.chat import Chat
from nanoserve.common.request import Prompt

_MOST_OVER_MEAN = 1.25
_KEY_TOKENS = 256  # of a prompt that is not a chat, in which no turn can be seen


class Replica(Protocol):
    address: str

    @property
    def num_sequences(self) -> int: ...


Candidate = TypeVar("Candidate", bound=Replica)


def affinity_key(prompt: Prompt, token_ids: Sequence[int], cache_salt: str) -> bytes:
    """The same for all the turns of a chat. It goes past the system message, which many share."""
    opening: list[object] = []
    if isinstance(prompt, Chat):
        for message in prompt.messages:
            opening.append(message["content"])
            if message["role"] == "user":
                break
    else:
        opening += token_ids[:_KEY_TOKENS]
    return hashlib.sha256(json.dumps([cache_salt, opening]).encode()).digest()


def choose(key: bytes, replicas: Sequence[Candidate]) -> Candidate:
    mean = (sum(each.num_sequences for each in replicas) + 1) / len(replicas)
    most = math.ceil(_MOST_OVER_MEAN * mean)
    return max(
        (each for each in replicas if each.num_sequences < most),
        key=lambda each: hashlib.sha256(key + each.address.encode()).digest(),
    )
