"""Parses the file of the setting `keys_file`, which docs/keys.md describes.

A key may stand anywhere in a mistyped file, even as a name. So no error quotes any of the file's
text. Each gives the line instead.
"""

import hashlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import yaml

from nanoserve.common.config.files import decode_text
from nanoserve.common.config.setting_checks import SettingSpec
from nanoserve.common.errors import NanoserveError, invalid_setting, suggestion

_MAX_NAME_LENGTH = 64
_MIN_KEY_LENGTH = 8
_STANDARD_TAGS = "tag:yaml.org,2002:"
_NULL_TAG = f"{_STANDARD_TAGS}null"
_MERGE_TAG = f"{_STANDARD_TAGS}merge"

_RATE = SettingSpec(int, (), "")
_SCALAR_FIELDS = {
    "weight": (SettingSpec(float, (), "", minimum=0.001, maximum=1000), "from 0.001 to 1000"),
    "requests_per_minute": (_RATE, "a positive integer in plain digits, or unlimited"),
    "tokens_per_minute": (_RATE, "a positive integer in plain digits, or unlimited"),
    "may_outrank": (SettingSpec(bool, (), ""), "true or false"),
}
_CREDENTIAL_FIELDS = "key", "key_sha256", "certificate"
_FIELDS = *_CREDENTIAL_FIELDS, *_SCALAR_FIELDS, "models"


@dataclass(frozen=True)
class KeyEntry:
    """One name in the keys file: how its callers are known, and what they may do."""

    name: str = ""
    key_digests: tuple[str, ...] = ()
    certificate_names: tuple[str, ...] = ()
    weight: float = 1
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    models: tuple[str, ...] | None = None  # names or patterns; None allows every model
    may_outrank: bool = False


def digest_of(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def parse_keys_file(
    data: bytes, defaults: KeyEntry, taken: Mapping[str, str] | None = None
) -> list[KeyEntry]:
    """Returns the file's entries. A field that an entry leaves out comes from `defaults`.

    `taken` has the names and key digests that settings use already, each with its setting.
    """
    root = _compose(data)
    if root is None or root.tag == _NULL_TAG or not root.value:
        raise invalid_setting("keys_file has no keys")
    owners = dict(taken or {})
    entries = []
    for name, (name_node, node) in _mapping(
        root, "the file must map each NAME to its fields"
    ).items():
        # A colon ends the name in a cache salt.
        if not (0 < len(name) <= _MAX_NAME_LENGTH and name.isprintable()) or ":" in name:
            limits = f"1 to {_MAX_NAME_LENGTH} printable characters, and no colon"
            raise _error(name_node, f"a name must have {limits}")
        entry = _parse_entry(replace(defaults, name=name), name_node, node)
        # Each kind of value has its own spelling here, so that a name may equal a certificate's.
        certificates = [f"certificate:{each}" for each in entry.certificate_names]
        for value in dict.fromkeys([name, *entry.key_digests, *certificates]):
            if value in owners:
                problem = f"this entry shares its name, a key or a certificate with {owners[value]}"
                raise _error(name_node, problem)
            owners[value] = f"the entry at line {name_node.start_mark.line + 1}"
        entries.append(entry)
    for entry in entries:
        if digest_of(entry.name) in owners:
            raise invalid_setting(f"keys_file: {owners[entry.name]} has a key as its name")
    return entries


def _compose(data: bytes) -> yaml.Node | None:
    """Every value stays text, because YAML would read a key such as 0123456789 as a number."""
    try:
        # YAML forbids tabs as indentation, and no value here can hold one.
        root: yaml.Node | None = yaml.compose(decode_text(data).expandtabs(), yaml.SafeLoader)
    except UnicodeError:
        raise invalid_setting("keys_file is not Unicode text; save it as UTF-8") from None
    except (yaml.YAMLError, RecursionError, ValueError, OverflowError) as error:
        # PyYAML raises the last two for an escape that is beyond Unicode.
        mark = getattr(error, "problem_mark", None)
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        advice = "write FIELD: VALUE, indent evenly, and quote a value that has special signs"
        raise invalid_setting(f"keys_file is not valid YAML{where}; {advice}") from None
    return root


def _mapping(node: yaml.Node, problem: str) -> dict[str, tuple[yaml.Node, yaml.Node]]:
    """Returns the nodes of each name and its value, by the name's text."""
    if not isinstance(node, yaml.MappingNode):
        raise _error(node, problem)
    pairs: dict[str, tuple[yaml.Node, yaml.Node]] = {}
    for name_node, value_node in node.value:
        if not isinstance(name_node, yaml.ScalarNode):
            raise _error(name_node, problem)
        if name_node.tag == _MERGE_TAG:
            raise _error(name_node, "YAML's << is not supported; write the fields out")
        if name_node.value in pairs:
            raise _error(name_node, "this name or field is given twice")
        pairs[name_node.value] = name_node, value_node
    return pairs


def _parse_entry(entry: KeyEntry, name_node: yaml.Node, node: yaml.Node) -> KeyEntry:
    problem = "a name needs its fields, such as key: KEY, on indented lines below it"
    for field, (field_node, value) in _mapping(node, problem).items():
        if field not in _FIELDS:
            advice = suggestion(field, _FIELDS) or f"; the fields are {', '.join(_FIELDS)}"
            raise _error(field_node, f"this is not a field{advice}")
        if field in _SCALAR_FIELDS:
            entry = replace(entry, **{field: _scalar(field, value)})
        elif field == "models":
            entry = replace(entry, models=_texts(field, value))
            if any(", " in name for name in entry.models or ()):
                raise _error(value, "this is one name with a comma; write several as [NAME, NAME]")
        elif field == "certificate":
            entry = replace(entry, certificate_names=_texts(field, value))
        else:
            entry = replace(entry, key_digests=(*entry.key_digests, *_digests(field, value)))
    if not (entry.key_digests or entry.certificate_names):
        raise _error(name_node, "this entry needs a key, a key_sha256 or a certificate")
    return entry


def _scalar(field: str, node: yaml.Node) -> Any:
    spec, limits = _SCALAR_FIELDS[field]
    if isinstance(node, yaml.ScalarNode):
        if spec is _RATE and node.value.lower() == "unlimited":
            return None
        try:
            # A program that writes JSON may give a whole number a decimal point.
            return spec.check(field, node.value.removesuffix(".0"))
        except NanoserveError:
            pass  # Its message quotes the value.
    raise _error(node, f"{field} must be {limits}")


def _texts(field: str, node: yaml.Node) -> tuple[str, ...]:
    """Reads one value, or a list of them."""
    items = node.value if isinstance(node, yaml.SequenceNode) else [node]
    for item in items:
        if not isinstance(item, yaml.ScalarNode) or item.tag == _NULL_TAG or not item.value.strip():
            raise _error(item, f"{field} must be a value or a list of values, none of them empty")
        if not item.tag.startswith(_STANDARD_TAGS):
            raise _error(item, "quote a value that starts with !")
        if re.search(r"\$\{\w+\}|^\$[A-Z_]+$", item.value):
            raise _error(item, f"{field} names a variable, and this file does not expand them")
    return tuple(item.value.strip() for item in items)


def _digests(field: str, node: yaml.Node) -> Collection[str]:
    texts = _texts(field, node)
    if field == "key_sha256":
        digests = [text.lower() for text in texts]
        if not all(re.fullmatch("[0-9a-f]{64}", digest) for digest in digests):
            raise _error(node, "key_sha256 must be 64 hexadecimal digits")
        # An unset variable hashes to one of these, and the first would admit calls without a key.
        if {digest_of(""), digest_of("\n")} & set(digests):
            raise _error(node, "key_sha256 is the digest of an empty key")
        return digests
    # Whoever may read a digest must not be able to call with it.
    if any(key.lower().startswith("sha256:") for key in texts):
        raise _error(node, "a digest belongs in key_sha256, without a prefix")
    # A key travels in a header. With a comma, it is more likely a list in the style of api_keys.
    if not all(
        re.fullmatch(rf"[!-~]{{{_MIN_KEY_LENGTH},}}", key) and "," not in key for key in texts
    ):
        limits = f"at least {_MIN_KEY_LENGTH} printable ASCII characters, without spaces or commas"
        raise _error(node, f"a key must be {limits}; write several as [KEY, KEY]")
    return [digest_of(key) for key in texts]


def _error(node: yaml.Node, problem: str) -> NanoserveError:
    return invalid_setting(f"keys_file, line {node.start_mark.line + 1}: {problem}")
