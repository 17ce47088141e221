"""Tests the keys file, its reloading, and the limits that the router keeps for each key."""

import asyncio
import hashlib
import json
from contextlib import ExitStack
from dataclasses import replace

import pytest

from nanoserve import NanoserveError
from nanoserve.common.config.settings import Settings
from nanoserve.router.auth import AccessControl
from nanoserve.router.keys.call_slots import CallSlots
from nanoserve.router.keys.keys_file import KeyEntry, parse_keys_file

SECRET = "hunter2hunter2"
DIGEST = hashlib.sha256(SECRET.encode()).hexdigest()
FILE = f"""\
# Our teams
search:
  key: {SECRET}
  weight: 3
  tokens_per_minute: 600
  models: [chat, "sql-*"]
  may_outrank: true
équipe "B":
  key: [0123456789, 1e100000]
  requests_per_minute: unlimited
"""


def parse(text, encoding="utf-8"):
    return parse_keys_file(text.encode(encoding), KeyEntry(requests_per_minute=5))


def name_for(access, key, certificate=""):
    try:
        return access.keyring.authenticate({"authorization": f"Bearer {key}"}, certificate).name
    except NanoserveError as error:
        return error.reason


def poll(access, times=2):
    for _ in range(times):
        asyncio.run(access.keyring.file.poll())


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "keys.yaml"
    path.write_text(FILE)
    return path


def test_an_entry_has_its_fields_and_the_settings_rates_as_defaults():
    search, other = parse(FILE)
    assert search == KeyEntry("search", (DIGEST,), (), 3, 5, 600, ("chat", "sql-*"), True)
    digests = tuple(hashlib.sha256(key).hexdigest() for key in (b"0123456789", b"1e100000"))
    assert other == KeyEntry('équipe "B"', digests)


def test_every_way_of_saving_the_file_reads_the_same():
    expected = parse(FILE)
    for encoding in "utf-8-sig", "utf-16":
        assert parse(FILE.replace("\n", "\r\n"), encoding) == expected
    for text in (
        FILE.rstrip().replace("600", "600.0"),
        FILE.replace("  ", "\t"),
        FILE.replace("\n", " \n\n"),
    ):
        assert parse(text) == expected
    as_json = json.dumps({"a": {"key_sha256": DIGEST.upper(), "weight": 0.5}}, indent="\t")
    assert parse(as_json) == [replace(parse(f"a: {{key: {SECRET}}}")[0], weight=0.5)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "has no keys"),
        ("# nothing\n{}", "has no keys"),
        ("KEY", "line 1: the file must map each NAME"),
        ("- key: KEY", "the file must map each NAME"),
        ("a: KEY", "a name needs its fields"),
        ("a:\n  key:KEY", "a name needs its fields"),
        ("a:\n  weight: 2", "needs a key"),
        ("a:\n  key: KEY\n  model: m", "line 3: this is not a field; did you mean models?"),
        ("a:\n  KEY: 1", "line 2: this is not a field; the fields are key, "),
        ("a:\n  key: KEY\n  models:", "models must be a value"),
        ("a:\n  key: KEY\n  models: a, b", "write several as [NAME, NAME]"),
        ("a:\n  key: KEY\n  tokens_per_minute:", "tokens_per_minute must be a positive"),
        ("a:\n  key: KEY\n  tokens_per_minute: 1,000", "in plain digits"),
        ("a:\n  key: KEY\n  weight: KEY", "weight must be from"),
        ("a:\n  key: KEY\n  weight: nan", "weight must be from"),
        ("a:\n  key: KEY\n  may_outrank: maybe", "true or false"),
        ("a:\n  key: KEY\n  key: other-key", "line 3: this name or field is given twice"),
        ("a: {key: KEY}\nb: {key_sha256: DIGEST}", "line 2: this entry shares"),
        ("KEY: {key: KEY}", "has a key as its name"),
        ("a:b: {key: KEY}", "no colon"),
        ("a: {key: short}", "at least 8"),
        ("a:\n  key: KEY,another-key", "write several as [KEY, KEY]"),
        ("a:\n  key: ${TEAM_KEY}", "does not expand"),
        ("a:\n  key: sha256:DIGEST", "belongs in key_sha256"),
        ("a: {key_sha256: KEY}", "64 hexadecimal digits"),
        (f"a: {{key_sha256: {hashlib.sha256().hexdigest()}}}", "digest of an empty key"),
        ('a:\n  key: "KEY', "not valid YAML at line 2"),
        ("a:\n  key: *KEY", "not valid YAML at line 2"),
        ("a:\n  key: !KEY another-key", "quote a value that starts with"),
        ("a: {key: KEY}\0\0", "not valid YAML"),
        ("- " * 2000, "not valid YAML"),
    ],
    ids=lambda text: text[:20],
)
def test_a_mistake_is_refused_by_its_line_and_quotes_no_secret(text, message):
    with pytest.raises(NanoserveError) as caught:
        parse(text.replace("KEY", SECRET).replace("DIGEST", DIGEST))
    assert message in caught.value.message
    assert "hunter" not in caught.value.message


def test_a_bad_file_or_a_key_with_two_uses_stops_the_start(path):
    settings = Settings(keys_file=str(path))
    for changes, message in [
        ({"keys_file": f"{path}.missing"}, "cannot read .* No such file"),
        ({"keys_file": str(path.parent)}, "not a regular file"),
        ({"admin_key": SECRET}, "line 2: this entry shares .* with admin_key"),
        ({"metrics_key": SECRET}, "with metrics_key"),
        ({"api_keys": SECRET}, "with api_keys"),
    ]:
        with pytest.raises(NanoserveError, match=message):
            AccessControl(replace(settings, **changes))


def test_the_settings_keys_have_stable_names_beside_the_files(path):
    access = AccessControl(Settings(keys_file=str(path), api_keys="bbbbbbbbbb,aaaaaaaaaa"))
    assert name_for(access, "aaaaaaaaaa") == "key-1db1a8dc69f9"
    assert name_for(access, SECRET) == "search"
    assert name_for(access, DIGEST) == name_for(access, "") == "UNAUTHENTICATED"
    shares = [(each.share.weight, each.share.may_outrank) for each in access.keyring]
    assert shares == [(1, False), (1, False), (3, True), (1, False)]
    # The variable that clients read must not keep a revoked key alive.
    access = AccessControl(Settings(keys_file=str(path), api_key="a-revoked-key"))
    assert name_for(access, "a-revoked-key") == "UNAUTHENTICATED"
    assert AccessControl(Settings()).keyring.authenticate({}).share is None


def test_a_certificate_stands_in_for_a_key(path):
    path.write_text(FILE + "batch:\n  certificate: batch.example\n")
    with pytest.raises(NanoserveError, match="needs tls_client_ca"):
        AccessControl(Settings(keys_file=str(path)))
    access = AccessControl(Settings(keys_file=str(path), tls_client_ca="ca.pem"))
    assert name_for(access, "EMPTY", "batch.example") == "batch"
    assert name_for(access, SECRET, "batch.example") == "search"
    assert name_for(access, "EMPTY", "other.example") == "UNAUTHENTICATED"
    with pytest.raises(NanoserveError, match="the API key is missing"):
        access.keyring.authenticate({"origin": "https://any.example"}, "batch.example")


def test_a_rotation_keeps_the_balance_and_so_does_a_removal(path):
    access = AccessControl(Settings(keys_file=str(path)), clock=lambda: 0)
    tenant = access.keyring.authenticate({"x-api-key": SECRET})
    tenant.token_limit.spend(1199)
    assert tenant.token_limit.wait_seconds == 60

    path.write_text(FILE.replace(SECRET, "a-newer-key").replace("600", "300"))
    poll(access, times=1)
    assert name_for(access, SECRET) == "search"  # the file may still be being written
    poll(access, times=1)
    assert name_for(access, SECRET) == "UNAUTHENTICATED"
    assert access.keyring.authenticate({"x-api-key": "a-newer-key"}) is tenant
    assert tenant.token_limit.wait_seconds == 180

    for text in "other: {key: another-key}\n", FILE:
        path.write_text(text)
        poll(access)
    assert access.keyring.authenticate({"x-api-key": SECRET}).token_limit.wait_seconds == 60


def test_a_bad_reload_leaves_the_old_keys_and_logs_once(path, caplog):
    access = AccessControl(Settings(keys_file=str(path)))
    cut_in_a_key = FILE[: FILE.index(SECRET) + 9]
    for text in "", cut_in_a_key, FILE.replace("weight", "wieght"), None:
        caplog.clear()
        if text is None:
            path.unlink()
        else:
            path.write_text(text)
        poll(access, times=4)
        assert access.keyring.file.is_stale
        assert name_for(access, SECRET) == "search"
        assert caplog.text.count("the old one stays in force") == 1
        assert "hunter" not in caplog.text
    path.write_text(FILE)
    poll(access)
    assert not access.keyring.file.is_stale


def test_the_swap_of_a_mounted_secret_is_followed(tmp_path):
    """Kubernetes links each file through ..data, and renames a new link over that."""
    for version in "first", "second":
        (tmp_path / version).mkdir()
        (tmp_path / version / "keys.yaml").write_text(f"{version}: {{key: {SECRET}}}")
        (tmp_path / f"..{version}").symlink_to(version)
    (tmp_path / "..first").rename(tmp_path / "..data")
    (tmp_path / "keys.yaml").symlink_to("..data/keys.yaml")
    access = AccessControl(Settings(keys_file=str(tmp_path / "keys.yaml")))
    (tmp_path / "..second").rename(tmp_path / "..data")
    poll(access)
    assert name_for(access, SECRET) == "second"


def fill(slots, stack, tenant, is_shared=True):
    while slots.has_room(tenant, is_shared):
        stack.enter_context(slots.holding(tenant))
    return slots.by_tenant[tenant]


def test_a_key_alone_gets_nearly_all_open_calls_and_floods_leave_room_for_another():
    with ExitStack() as stack:
        assert fill(CallSlots(4096), stack, "the only key", is_shared=False) == 4096
        assert fill(CallSlots(2), stack, "a") == 1
        slots = CallSlots(4096)
        assert [fill(slots, stack, name) for name in "abcde"] == [3848, 117, 27, 21, 17]


def test_two_keys_that_flood_come_to_hold_equal_parts():
    slots = CallSlots(256)
    calls = []
    for _ in range(1000):
        for tenant in "ab":  # the first always asks first
            while slots.has_room(tenant, True):
                calls.append(ExitStack())
                calls[-1].enter_context(slots.holding(tenant))
        calls.pop(0).close()
    assert min(slots.by_tenant.values()) > 100
