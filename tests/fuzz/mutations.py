"""Damages valid inputs by their structure, so that most of each stays valid and is read."""

import copy
import json
import math
from collections import defaultdict

from google.protobuf.descriptor import FieldDescriptor

ODD_INTEGERS = [0, 1, -1, 2, 3, 7, 255, 256, 259, 4096, 2**31 - 1, 2**31, -(2**31), 2**32, 2**63]
ODD_INTEGERS += [2**64, 10**9, 10**400]
ODD_FLOATS = [0.0, -0.0, 0.5, 1.0, -1.5, 1e-30, 1e-320, 1e30, 1e308, math.inf, -math.inf, math.nan]
ODD_STRINGS = ["", " ", "\n", "\0", "\ud800", "é🦙", "%s {0} {{ 1 }}", '"\\', "(", "[a-", "*", ".."]
ODD_STRINGS += ["1", "-1", "null", "{}", "[" * 2000, "<|end|>", "<think>", "x\n" * 999, "9" * 5000]
_NESTED = json.loads("[" * 150 + "]" * 150)
ODD_CONTAINERS = [[], {}, [[]], [{}], [None], [""], {"": 1}, {"type": None}, _NESTED]


def odd_value(rng):
    kinds = [None, True, False], ODD_INTEGERS, ODD_FLOATS, ODD_STRINGS, ODD_CONTAINERS
    return copy.deepcopy(rng.choice(rng.choice(kinds)))


def similar_value(rng, value):
    """Returns another value of the same type, which a check of types alone lets through."""
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        near = [value + 1, value - 1, value * 2, value // 2, -value]
        return rng.choice(rng.choice([near, ODD_INTEGERS]))
    if isinstance(value, float):
        return rng.choice([value * 2, value / 2, -value, *ODD_FLOATS])
    if isinstance(value, str):
        is_whole = rng.random() < 0.4
        return rng.choice(ODD_STRINGS) if is_whole else damage_text(rng, value, ODD_STRINGS)
    if isinstance(value, list):
        return copy.deepcopy(rng.choice([value * 2, value[::-1], value[1:], value[:1], []]))
    return odd_value(rng)


def damage_text(rng, text, insertions):
    """Cuts the text, or drops, repeats or inserts a piece. It works on bytes too."""
    start = rng.randint(0, len(text))
    end = min(start + rng.choice([0, 1, 1, 2, 5, 20]), len(text))
    head, piece, tail = text[:start], text[start:end], text[end:]
    insertion = rng.choice(insertions)
    return rng.choice([head, head + tail, head + piece * 3 + tail, *[head + insertion + tail] * 3])


def damage_bytes(rng, data, within=None):
    """Mostly overwrites, so that what follows keeps its place. `within` limits where it does."""
    at = rng.randrange(max(min(within or len(data), len(data)), 1))
    patches = [b"\0", b"\1", b"\x7f", b"\x80", b"\xff", b"\xff" * 8, b"\0" * 4, rng.randbytes(1)]
    if rng.random() < 0.2:
        return damage_text(rng, data, patches)
    patch = rng.choice(patches)
    return data[:at] + patch + data[at + len(patch) :]


def places_in(value, path=()):
    """Yields the path, the container and the key of each value inside. A long one is sampled."""
    if isinstance(value, dict | list) and len(path) < 20:
        keys = list(value) if isinstance(value, dict) else range(len(value))
        if len(keys) > 100:
            keys = [*keys[:3], *keys[-3:]]
        for key in keys:
            yield (*path, key), value, key
            yield from places_in(value[key], (*path, key))


class JsonMutator:
    """Damages JSON values. It also grafts in the fields of `examples`, to reach their readers."""

    def __init__(self, examples):
        # By the name of an object's own key, such as "messages": the fields that such objects have.
        self._fields = defaultdict(list)
        for example in examples:
            for path, container, key in places_in(example):
                if isinstance(container, dict):
                    self._fields[_last_name(path[:-1])].append((key, container[key]))

    def __call__(self, rng, value, notes):
        root = [copy.deepcopy(value)]
        for _ in range(rng.choice([1, 1, 1, 2, 3])):
            self._change(rng, root, notes)
        return root[0]

    def _change(self, rng, root, notes):
        path, container, key = rng.choice(list(places_in(root)))
        old = container[key]
        fields = self._fields.get(_last_name(path[:-1]))
        action = rng.choice(
            ["odd", "odd", "similar", "similar", "similar", "drop", "graft", "graft"]
        )
        if action == "graft" and isinstance(container, dict) and fields:
            key, new = copy.deepcopy(rng.choice(fields))
            if rng.random() < 0.4:
                new = similar_value(rng, new)
        elif action == "drop" and container is not root:
            del container[key]
            notes.append((*path[1:], "is dropped"))
            if isinstance(container, dict) and rng.random() < 0.2:
                container[rng.choice(ODD_STRINGS)] = old
            return
        elif action == "odd":
            new = rng.choice([odd_value(rng), odd_value(rng), [old], None])
        elif _holds_json(old) and rng.random() < 0.7:
            new = json.dumps(self(rng, json.loads(old), notes))
        else:
            new = similar_value(rng, old)
        container[key] = new
        notes.append((*path[1:-1], key, ascii(new)[:150]))


def _last_name(path):
    return next((key for key in reversed(path) if isinstance(key, str)), "")


def _holds_json(value):
    try:
        return isinstance(json.loads(value), dict)
    except (TypeError, ValueError, RecursionError):
        return False


def damage_message(rng, message, mutate_json, notes):
    """Changes one field of a protobuf message, at any depth, whether or not the field is set."""
    target = rng.choice(list(_messages_in(message)))
    set_fields = [field for field, _ in target.ListFields()]
    field = rng.choice([*target.DESCRIPTOR.fields, *set_fields * 2])
    old = getattr(target, field.name)
    new = "cleared"
    if rng.random() < 0.15:
        target.ClearField(field.name)
    elif field.message_type and field.message_type.GetOptions().map_entry:
        key, value = (_odd_scalar(rng, each) for each in field.message_type.fields)
        old[key] = new = value
    elif field.message_type:
        new = "an empty message"
        if field.is_repeated:
            old.add()
        else:
            old.SetInParent()
    elif field.is_repeated:
        new = [_odd_scalar(rng, field)] * rng.choice([1, 2, 70])
        old.extend(new)
    else:
        new = _odd_scalar(rng, field)
        if _holds_json(old):
            new = json.dumps(mutate_json(rng, json.loads(old), notes))
        setattr(target, field.name, new)
    notes.append((field.full_name, ascii(new)[:150]))


def _messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type and not field.message_type.GetOptions().map_entry:
            for inner in value if field.is_repeated else [value]:
                yield from _messages_in(inner)


_SMALL_INTEGERS = [number for number in ODD_INTEGERS if -(2**31) <= number < 2**31]
_ODD_SCALARS = {
    FieldDescriptor.CPPTYPE_BOOL: [True, False],
    FieldDescriptor.CPPTYPE_DOUBLE: ODD_FLOATS,
    FieldDescriptor.CPPTYPE_ENUM: _SMALL_INTEGERS,
    FieldDescriptor.CPPTYPE_INT32: _SMALL_INTEGERS,
    FieldDescriptor.CPPTYPE_INT64: [*_SMALL_INTEGERS, 2**63 - 1, -(2**63)],
    FieldDescriptor.CPPTYPE_UINT32: [number % 2**32 for number in _SMALL_INTEGERS],
    FieldDescriptor.CPPTYPE_STRING: [text for text in ODD_STRINGS if text != "\ud800"],
}


def _odd_scalar(rng, field):
    if field.type == FieldDescriptor.TYPE_BYTES:
        return rng.randbytes(rng.choice([0, 1, 16, 40, 5000]))
    return rng.choice(_ODD_SCALARS[field.cpp_type])
