"""The X-Request-Id header, which labels a call in its reply, its log line and its trace."""

import string
from collections.abc import Mapping
from urllib.parse import quote

from nanoserve.common.api.request import MAX_LABEL_LENGTH

REQUEST_ID_HEADER = "x-request-id"


def request_id_in(headers: Mapping[str, str]) -> str:
    """Returns the caller's id as it can be sent back, or "" if there is none.

    An odd id is not refused, because it cannot change the answer, and a proxy may have added it.
    """
    # The HTTP server has decoded the header's bytes as Latin-1.
    return as_header_value(headers.get(REQUEST_ID_HEADER, ""), "latin-1")


def as_header_value(label: str, encoding: str = "utf-8") -> str:
    """Percent-encodes all but printable ASCII, which is all that both HTTP and gRPC can carry."""
    data = label[:MAX_LABEL_LENGTH].encode(encoding, "replace")
    return quote(data, safe=string.punctuation + " ")[:MAX_LABEL_LENGTH].strip()
