"""Prefix-aware routing: a request goes to the replica that has its prefix, unless that is too busy.

This is rendezvous hashing with a bound on the load. Every router orders the replicas in the same
way for a given key, so routers need not talk to each other, and a replica that comes or goes
moves only its own share of the keys.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

from nanoserve.common.api.chat import Chat
from nanoserve.common.api.request import Prompt

_MAX_LOAD_OVER_MEAN = 1.25
# A chat with history may put its replica this many sequences over the mean. Under light load,
# chance alone often passes the bound above, and computing the history again elsewhere would cost
# far more than a few extra sequences in a batch do.
_SLACK_FOR_HISTORY = 4
# A prompt that is not a chat has no visible turns, so its key is made of its first tokens.
_NUM_KEY_TOKENS = 256


class Replica(Protocol):
    """What `choose` needs to know about a replica."""

    address: str

    @property
    def num_sequences(self) -> int: ...


AnyReplica = TypeVar("AnyReplica", bound=Replica)


class Affinity(NamedTuple):
    """What ties a request to a replica. Requests with equal keys prefer the same one."""

    key: bytes = b""
    has_history: bool = False  # the chat has earlier turns, which only that replica has cached


def affinity_of(prompt: Prompt, token_ids: Sequence[int], cache_salt: str) -> Affinity:
    """Returns a key that stays the same in every turn of a chat.

    It covers the messages up to the user's first, because many chats share a system message.
    """
    if isinstance(prompt, Chat):
        roles = [message["role"] for message in prompt.messages]
        num_key_messages = roles.index("user") + 1 if "user" in roles else 1
        prefix = [message["content"] for message in prompt.messages[:num_key_messages]]
        has_history = "assistant" in roles[num_key_messages:]
    else:
        prefix = list(token_ids[:_NUM_KEY_TOKENS])
        has_history = False
    key = hashlib.sha256(json.dumps([cache_salt, prefix]).encode()).digest()
    return Affinity(key, has_history)


def choose(affinity: Affinity, replicas: Sequence[AnyReplica]) -> AnyReplica:
    """Returns the replica that the key prefers, among those that have room for a sequence."""
    mean_load = (sum(replica.num_sequences for replica in replicas) + 1) / len(replicas)
    slack = _SLACK_FOR_HISTORY if affinity.has_history else 0
    # The ceiling makes sure that the least loaded replica always has room.
    max_load = max(_MAX_LOAD_OVER_MEAN * mean_load, math.ceil(mean_load), mean_load + slack)
    with_room = [replica for replica in replicas if replica.num_sequences + 1 <= max_load]

    def preference(replica: Replica) -> bytes:
        return hashlib.sha256(affinity.key + replica.address.encode()).digest()

    return max(with_room, key=preference)
