"""Bounds the fields of a protobuf message before it is decoded.

An empty sub-message is two bytes on the wire and 100 in memory, and decoding holds the GIL.
"""

from typing import Any

from google.protobuf.message import Message

from nanoserve.common.api import checks

MAX_FIELDS = 1 << 18  # A packed list of numbers is one field.
_VARINT = 0
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}  # in bytes, by wire type
_MAX_VARINT_BYTES = 10


def check_field_count(data: bytes, message_class: type[Message]) -> None:
    """Passes over damage, which the decoder reports."""
    if len(data) <= 2 * MAX_FIELDS:
        return  # A field has two bytes at least.
    num_fields = 0
    unread: list[tuple[int, int, Any]] = [(0, len(data), message_class.DESCRIPTOR)]
    while unread and num_fields <= MAX_FIELDS:
        position, end, message_type = unread.pop()
        while position < end and num_fields <= MAX_FIELDS:
            num_fields += 1
            tag, position = _read_varint(data, position)
            wire_type = tag & 7
            if wire_type == _VARINT:
                _, position = _read_varint(data, position)
            elif wire_type == _LENGTH_DELIMITED:
                length, position = _read_varint(data, position)
                field = message_type.fields_by_number.get((tag >> 3) & 0x1FFFFFFF)
                if field and field.message_type:
                    unread.append((position, min(position + length, end), field.message_type))
                position += length
            else:
                position += _FIXED_SIZES.get(wire_type, 0)
    checks.at_most("the message", "the number of the message's fields", num_fields, MAX_FIELDS)


def _read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Returns the number, and the position after it."""
    value = 0
    shift = 0
    for byte in data[position : position + _MAX_VARINT_BYTES]:
        position += 1
        value |= (byte & 0x7F) << shift
        shift += 7
        if byte < 0x80:
            break
    return value, position
