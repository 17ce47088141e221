"""Gets the very content of an adapter that a request began with, whatever became of its files."""

import logging
from collections.abc import Callable

from nanoserve.common.config.adapter_files import AdapterContent, AdapterFiles, adapter_fault
from nanoserve.common.errors import NanoserveError, quote
from nanoserve.protos.worker_pb2 import AdapterPiece, AdapterQuery, Variant

# Reads from the copy that the request's router holds. It gives an empty piece if it cannot.
ReadAdapterPiece = Callable[[AdapterQuery], AdapterPiece]

_CHANGED = "its files have changed since the request began, or differ between hosts"

log = logging.getLogger(__name__)


def pinned_content(
    variant: Variant, files: AdapterFiles, read_piece: ReadAdapterPiece | None
) -> AdapterContent:
    """Reads the adapter's files. If they do not have the variant's digest, it reads the copy."""
    try:
        content = files.read(variant.adapter)
    except NanoserveError as error:
        problem = error
    else:
        if content.digest == variant.adapter_digest:
            return content
        del content  # it may be large
        problem = adapter_fault(variant.adapter, _CHANGED)
    if read_piece is None:
        raise problem

    copy = _read_copy(variant.adapter_digest, read_piece)
    if copy.digest != variant.adapter_digest:
        raise problem.reworded(f"{problem}; and no copy of what they held arrived in time")
    log.info("loaded an earlier version of the adapter %s from its copy", quote(variant.adapter))
    return copy


def _read_copy(digest: str, read_piece: ReadAdapterPiece) -> AdapterContent:
    """If the copy is missing or breaks off, the result has another digest."""
    data = bytearray()
    while True:
        piece = read_piece(AdapterQuery(digest=digest, offset=len(data)))
        data += piece.data
        if not piece.data or len(data) >= piece.size:
            view = memoryview(data)
            config, weights = view[: piece.config_size], view[piece.config_size :]
            return AdapterContent.of(bytes(config), bytes(weights))
