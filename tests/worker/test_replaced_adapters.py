"""A request finishes on the adapter that it began with, whatever happens to the files."""

import gc
import os
import shutil
from pathlib import Path

import pytest

from nanoserve import LLM, Client
from nanoserve.common.api.completion import join
from nanoserve.common.config.adapter_files import CONFIG, WEIGHTS, AdapterFiles
from nanoserve.protos.worker_pb2 import AdapterPiece, AdapterQuery
from nanoserve.router.text import adapter_copies
from nanoserve.router.text.adapter_copies import AdapterCopies
from nanoserve.scheduler_svc.server.adapter_relay import AdapterRelay
from nanoserve.scheduler_svc.server.outbox import Outbox
from tests.support.adapters import replace_adapter, save_adapter
from tests.support.local import greedy
from tests.support.replicas import router_for, wait_for_links
from tests.support.servers import status_of, wait_for

PROMPT = list(range(40))
CHANGES = {
    "renamed": lambda folder: replace_adapter(folder, "old", by="new"),
    "overwritten": lambda folder: shutil.copytree(
        folder / "new", folder / "old", dirs_exist_ok=True
    ),
    "deleted": lambda folder: shutil.rmtree(folder / "old"),
}


@pytest.fixture(scope="module")
def originals(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    save_adapter(folder / "old", tiny_model, seed=1)
    save_adapter(folder / "new", tiny_model, seed=2, r=6)
    return folder


@pytest.fixture
def folder(originals, tmp_path):
    return shutil.copytree(originals, tmp_path / "adapters")


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The folder for this process's temporary files."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


def num_copies(temporary, pid=None):
    descriptors = Path(f"/proc/{pid or os.getpid()}/fd").iterdir()
    return sum(Path(os.path.realpath(each)).parent == temporary for each in descriptors)


def finish(llm, request_ids, pieces=()):
    pieces = list(pieces)
    while not llm.is_finished():
        pieces += llm.step()
    return [join([each for each in pieces if each.request_id == own]) for own in request_ids]


def write_plain_adapters(folder, **sizes):
    for name, size in sizes.items():
        (folder / name).mkdir(exist_ok=True)
        (folder / name / CONFIG).write_text(name)
        (folder / name / WEIGHTS).write_bytes(bytes(size))


@pytest.mark.parametrize("change", CHANGES)
def test_a_request_that_waits_for_a_slot_gets_the_old_content_and_the_copy_then_goes(
    tiny_model, folder, temporary, monkeypatch, change
):
    monkeypatch.setattr(adapter_copies, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(adapter_copies, "_SWEEP_SECONDS", 0.02)
    with LLM(tiny_model, lora_dir=folder, max_loras=1) as llm:
        expected = llm.generate([PROMPT] * 2, greedy(12), model=["old", "new"])
        assert expected[0].token_ids != expected[1].token_ids
        ids = [llm.add_request(PROMPT, greedy(12), model=name) for name in ("new", "old")]
        pieces = llm.step()
        CHANGES[change](folder)
        new, old = finish(llm, ids, pieces)
        assert (old.token_ids, old.fingerprint) == (expected[0].token_ids, expected[0].fingerprint)
        assert new.token_ids == expected[1].token_ids
        wait_for(lambda: num_copies(temporary) == 1, 5)
    assert (num_copies(temporary), list(temporary.iterdir())) == (0, [])


def test_a_preempted_request_reloads_the_old_content(tiny_model, folder):
    llm = LLM(tiny_model, lora_dir=folder, max_loras=1, max_num_seqs=1)
    [expected] = llm.generate(PROMPT, greedy(12), model="old")
    first = llm.add_request(PROMPT, greedy(12), model="old")
    pieces = llm.step() + llm.step()
    CHANGES["renamed"](folder)
    # The first of these preempts it, and the second then takes its adapter's slot.
    urgent = llm.add_request(PROMPT, greedy(1), priority=-2)
    second = llm.add_request(PROMPT, greedy(12), model="old", priority=-1)
    turns = [llm.step(), llm.step()]
    assert [piece.request_id for [piece] in turns] == [urgent, second]
    old, new = finish(llm, [first, second], pieces + turns[1])
    assert old.token_ids == expected.token_ids != new.token_ids


def test_without_room_for_a_copy_a_request_never_runs_on_other_weights(
    tiny_model, folder, monkeypatch
):
    monkeypatch.setattr(adapter_copies, "_MAX_BYTES", 100)
    llm = LLM(tiny_model, lora_dir=folder)
    assert llm.generate(PROMPT, greedy(2), model="new")[0].finish_reason == "length"
    llm.add_request(PROMPT, greedy(12), model="old")
    CHANGES["renamed"](folder)
    [piece] = llm.step()
    assert piece.error.reason == "BAD_ADAPTER"
    assert "its files have changed since the request began" in piece.error.message


def test_copies_stay_within_their_limit_and_only_unused_ones_make_room(
    tmp_path, temporary, monkeypatch
):
    monkeypatch.setattr(adapter_copies, "_MAX_BYTES", 250)
    write_plain_adapters(tmp_path, a=100, b=100, c=100)
    copies = AdapterCopies(AdapterFiles(str(tmp_path)))

    def has_copy(digest):
        return bool(copies.read_piece(AdapterQuery(digest=digest)).data)

    gc.disable()  # a copy must go as soon as nothing holds it
    try:
        a, held_a = copies.pin("a")
        b = copies.pin("b")[0]
        assert copies.pin("a")[1] is held_a
        c, held_c = copies.pin("c")
        assert [has_copy(each) for each in (a, b, c)] == [True, False, True]
        assert copies.pin("b") == (b, None)
        del held_a, held_c
        assert copies.pin("b")[1] is not None
        assert num_copies(temporary) <= 2
    finally:
        gc.enable()


def test_an_adapter_that_is_replaced_while_it_is_read_is_never_a_mix(tmp_path, monkeypatch):
    write_plain_adapters(tmp_path, a=1, b=2)
    read_bytes = Path.read_bytes

    def read_and_replace(path):
        data = read_bytes(path)
        if not (tmp_path / ".old").exists():
            replace_adapter(tmp_path, "a", by="b")
        return data

    monkeypatch.setattr(Path, "read_bytes", read_and_replace)
    assert AdapterFiles(str(tmp_path)).read("a")[:2] == (b"b", bytes(2))


def test_the_scheduler_asks_the_next_router_if_one_is_gone_is_silent_or_has_no_copy():
    gone, silent, without, holder = routers = [Outbox() for _ in range(4)]
    linked = {silent, without, holder}
    relay = AdapterRelay(linked, linked.remove)
    query = AdapterQuery(digest="d", offset=5)
    piece = AdapterPiece(query=query, data=b"abc")
    without.put = lambda _: relay.on_piece(without, AdapterPiece(query=query))
    holder.put = lambda _: relay.on_piece(holder, piece)
    relay.on_piece(gone, AdapterPiece(query=query, data=b"late"))
    assert relay.ask(routers, query, 0.1) == piece
    assert linked == {without, holder}


@pytest.mark.slow
def test_a_stream_goes_on_with_a_replaced_adapter_on_another_replica(
    endless_model, start_replica, folder, temporary
):
    env = {"NANOSERVE_LORA_DIR": str(folder), "TMPDIR": str(temporary)}
    replicas = [start_replica(env=start_replica.addresses() | env) for _ in range(2)]
    params = greedy(3000)
    with (
        router_for(endless_model, *(each.env for each in replicas), env=env) as router,
        Client(router.address, retry_seconds=0) as client,
    ):
        wait_for_links(router)
        expected = client.generate(PROMPT, params, model="old")
        pid = router.child("router").pid
        assert num_copies(temporary, pid) == 1
        wait_for(lambda: not any(each.load.running for each in status_of(router).schedulers))
        pieces = client.stream(PROMPT, params, model="old")
        first = next(pieces)

        def running():
            return [each.load.running for each in status_of(router).schedulers]

        busy = wait_for(lambda: any(loads := running()) and loads).index(1)
        victim = replicas[busy].worker.child("worker")
        victim.suspend()
        CHANGES["overwritten"](folder)
        victim.kill()
        assert join([first, *pieces]).token_ids == expected.token_ids
        assert "an earlier version of the adapter 'old'" in replicas[1 - busy].worker.log

        wait_for(lambda: num_copies(temporary, pid) == 0, 15)
        assert client.generate(PROMPT, greedy(12), model="old").token_ids != expected.token_ids[:12]
