"""Receipts, with which a client proves that the stream it resumes has been paid for.

Each message of a stream carries a MAC of the key's name, the request, its seed and all the token
ids so far. So a receipt lets a caller go on with one answer that it really got, and with nothing
else. Any router that has the same secret accepts it, and none has to remember the stream.
"""

import hashlib
import hmac
import logging
import secrets
from array import array
from collections.abc import Sequence
from dataclasses import replace

from nanoserve.common.cluster.link_security import derive_secret, link_key
from nanoserve.common.config.settings import Settings
from nanoserve.common.errors import NanoserveError
from nanoserve.protos.inference_pb2 import GenerateRequest

_RECEIPT_BYTES = 12

log = logging.getLogger(__name__)


def receipt_secret(settings: Settings) -> bytes:
    """Derives the secret from the cluster key, or else from the one that this host keeps.

    With no folder to keep a key in, only this process knows its receipts.
    """
    try:
        cluster_key = link_key(replace(settings, trust_network=False), "127.0.0.1:0")
    except NanoserveError as error:
        cluster_key = None
        log.info("a stream that resumes on another router may be charged again: %s", error)
    return derive_secret(cluster_key or secrets.token_hex(32), "receipts")


class Receipt:
    """The receipt of one stream, which grows as the stream's tokens are sent.

    It is the XOR of one MAC for each choice that has tokens. So a message costs one short hash,
    however many choices there are, and the order of their messages does not matter.
    """

    def __init__(self, secret: bytes, tenant: str, request: GenerateRequest, seed: int) -> None:
        """Starts from the token ids with which the request resumes, if it does."""
        first_request = GenerateRequest()
        first_request.CopyFrom(request)
        first_request.sampling.seed = seed
        first_request.ClearField("request_id")
        first_request.ClearField("fingerprint")
        first_request.ClearField("resume_token_ids")
        first_request.ClearField("resume_choices")
        first_request.ClearField("resume_receipt")
        signed = f"{tenant}:".encode() + first_request.SerializeToString(deterministic=True)
        self._key = hmac.digest(secret, signed, "sha256")
        self._choices: dict[int, tuple[hashlib.blake2s, int]] = {}  # each one's hash, and its value
        self._value = 0

        resumed = [choice.token_ids for choice in request.resume_choices]
        for index, token_ids in enumerate(resumed or [request.resume_token_ids]):
            self.add(index, token_ids)
        self.is_resumed = bool(self._choices)
        self.is_paid = self.is_resumed and hmac.compare_digest(
            request.resume_receipt, self._value.to_bytes(_RECEIPT_BYTES)
        )

    def add(self, index: int, token_ids: Sequence[int]) -> bytes:
        """Appends tokens to one choice, and returns the receipt for all that the stream has."""
        if token_ids:
            mac, old_value = self._choices.get(index) or (self._start_choice(index), 0)
            mac.update(array("I", token_ids))
            value = int.from_bytes(mac.digest())
            self._choices[index] = mac, value
            self._value ^= old_value ^ value
        return self._value.to_bytes(_RECEIPT_BYTES)

    def _start_choice(self, index: int) -> hashlib.blake2s:
        return hashlib.blake2s(key=self._key, salt=index.to_bytes(8), digest_size=_RECEIPT_BYTES)
