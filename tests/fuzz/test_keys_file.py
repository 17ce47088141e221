"""Parses damaged keys files. A router reloads that file while it runs, so nothing may escape."""

import json

import yaml

from nanoserve.router.keys.keys_file import KeyEntry, parse_keys_file
from tests.fuzz.mutations import JsonMutator, damage_bytes, damage_text
from tests.fuzz.properties import check_cases, counts

KEYS = {
    "search": {"key": ["first-key", "second-key"], "weight": 2.5, "models": ["chat", "sql-*"]},
    "batch": {"key_sha256": "ab" * 32, "requests_per_minute": 60, "tokens_per_minute": "unlimited"},
    "alerts": {"certificate": "alerts.example", "may_outrank": True},
}
YAML_SIGNS = [
    "&a ",
    "*a",
    "&a [*a]",
    "<<: ",
    "!!binary ",
    "!x ",
    "? ",
    "- ",
    "|",
    "---\n",
    "%YAML 9",
]
YAML_SIGNS += ["\t", "#", '"\\ud800"', '"\\U99999999"', "[" * 300, "\ufeff", ": ", "\n"]
MUTATE = JsonMutator([KEYS])


def parse_damaged(rng, notes):
    write = rng.choice([json.dumps, yaml.safe_dump])
    if rng.random() < 0.5:
        data = write(MUTATE(rng, KEYS, notes)).encode()
    elif rng.random() < 0.7:
        data = damage_text(rng, write(KEYS), YAML_SIGNS).encode()
    else:
        data = damage_bytes(rng, write(KEYS).encode())
    notes.append(data[:500])
    for entry in parse_keys_file(data, KeyEntry()):
        assert entry.key_digests or entry.certificate_names
        assert 0 < entry.weight <= 1000


@counts(50, 4000)
def test_a_keys_file_is_read_or_refused(num_cases):
    check_cases("keys", num_cases, parse_damaged)
