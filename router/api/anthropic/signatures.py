"""The `signature` of a thinking block, which clients send back without reading it.

Ours proves nothing. It carries the reasoning when the caller asked not to be shown that, so that
the model still has it in the next turn.
"""

import base64

from nanoserve.common.api import checks

_PREFIX = "nanoserve:"


def make_signature(hidden_reasoning: str) -> str:
    """It is never empty, because clients drop a thinking block that has no signature."""
    return _PREFIX + base64.b64encode(hidden_reasoning.encode()).decode()


def read_signature(name: str, signature: str) -> str:
    """Returns the hidden reasoning. Another server's signature has none that we can read."""
    if not signature.startswith(_PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(_PREFIX), validate=True).decode()
    except ValueError:
        checks.refuse(name, "as this server sent it", signature)
