"""Tests what a model's fingerprint covers, and what happens when it changes."""

import asyncio
import json
import os
import shutil
import time
from contextlib import nullcontext
from unittest.mock import AsyncMock, patch

import pytest

from nanoserve import LLM, Client, NanoserveError, SamplingParams
from nanoserve.common.api.completion import join
from nanoserve.common.config.settings import Settings
from nanoserve.protos.worker_pb2 import Capabilities, TextAssets
from nanoserve.router.cluster.versions import ModelVersions
from nanoserve.worker import loaded_model
from nanoserve.worker.loading.readers import file_digests
from nanoserve.worker.loading.readers.safetensors_weights import SafetensorsWeights
from tests.support.adapters import save_adapter
from tests.support.checkpoints import copy_checkpoint, edit_json, edit_weights, save_fine_tune
from tests.support.local import greedy, text_assets
from tests.support.replicas import QUICK, router_for, wait_for_links
from tests.support.servers import (
    free_port,
    metrics_of,
    post,
    reason_of,
    refusal,
    request,
    serve,
    status_of,
    wait_for,
)
from tests.support.tools import TOOL_TEMPLATE

ENDLESS = SamplingParams(ignore_eos=True, seed=1)
SHORT_CONTEXT = "--max-seq-len", 100_000


def fingerprint_of(model, **settings):
    with LLM(model, **settings) as llm:
        return llm.generate("a", greedy(1), use_tqdm=False)[0].fingerprint


def json_edit(filename, **changes):
    return lambda folder: edit_json(folder / filename, **changes)


def flip_the_last_bit(folder):
    path = folder / "model.safetensors"
    data = bytearray(path.read_bytes())
    data[-4] ^= 1
    times = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # as `cp -p` would leave it


def change_all_but_a_row(folder):
    edit_weights(folder, lambda tensors: tensors["lm_head.weight"][1:].neg_())


def edit_template(folder):
    path = folder / "chat_template.jinja"
    path.write_text(f"Be brief. {path.read_text()}")


def save_again_on_windows(folder):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), "utf-16", newline="\r\n")


@pytest.fixture(scope="module")
def original(tiny_model):
    return fingerprint_of(tiny_model)


@pytest.mark.parametrize(
    "change",
    [
        flip_the_last_bit,
        edit_template,
        json_edit("tokenizer.json", normalizer={"type": "NFC"}),
        json_edit("tokenizer_config.json", eos_token="<|start|>"),
        json_edit("added_tokens.json", new=259),
        json_edit("config.json", rms_norm_eps=1e-3),
        json_edit("config.json", eos_token_id=7),
        json_edit("generation_config.json", temperature=0.5),
    ],
)
def test_it_covers_each_file(model_copy, original, change):
    change(model_copy)
    assert fingerprint_of(model_copy) != original


@pytest.mark.parametrize(
    "settings",
    [
        {"dtype": "bfloat16"},
        {"quantization": "int8"},
        {"kv_cache_dtype": "int8"},
        {"override_generation_config": '{"top_k": 5}'},
        {"chat_template": TOOL_TEMPLATE},
    ],
)
def test_it_covers_settings_that_change_answers(tiny_model, original, settings):
    assert fingerprint_of(tiny_model, **settings) != original


def test_it_covers_the_numerics_version(tiny_model, original):
    with patch.object(loaded_model, "NUMERICS_VERSION", loaded_model.NUMERICS_VERSION + 1):
        assert fingerprint_of(tiny_model) != original


def test_it_covers_nothing_else(model_copy, original):
    edit_json(model_copy / "config.json", note="trained on Tuesday", transformers_version="9")
    save_again_on_windows(model_copy)
    settings = {"served_model_name": "other", "cpu_kernels": "portable", "max_num_seqs": 3}
    assert fingerprint_of(model_copy, **settings) == original


def test_a_file_is_hashed_once_until_it_changes(model_copy, monkeypatch):
    monkeypatch.setattr(file_digests, "_SETTLING_NANOSECONDS", 10**7)
    time.sleep(0.02)
    files = [model_copy / "model.safetensors"]
    first = file_digests.digest_files(files)
    with patch.object(file_digests.hashlib, "file_digest", side_effect=AssertionError):
        assert file_digests.digest_files(files) == first
    flip_the_last_bit(model_copy)
    assert file_digests.digest_files(files) != first


def test_weights_that_change_while_they_load_are_refused(model_copy):
    digest = SafetensorsWeights.digest

    def change_first(weights):
        flip_the_last_bit(model_copy)
        return digest(weights)

    with (
        patch.object(SafetensorsWeights, "digest", change_first),
        pytest.raises(NanoserveError, match="changed while it was being loaded"),
    ):
        LLM(model_copy)


def test_replies_model_info_logs_and_metrics_show_it(tiny_server, original):
    body = {"prompt": "a", "max_tokens": 2}
    with Client(tiny_server.address) as client:
        shown = {client.model_info().fingerprint, client.generate("a", greedy(2)).fingerprint}
    shown.add(json.loads(post(tiny_server, "/v1/completions", body).text)["system_fingerprint"])
    events = post(tiny_server, "/v1/completions", body | {"stream": True}).text.split("\n\n")
    shown.update(json.loads(each[6:])["system_fingerprint"] for each in events[:-2])
    shown.add(status_of(tiny_server).schedulers[0].fingerprint)
    assert shown == {original}
    assert metrics_of(tiny_server)[f'nanoserve_model_info{{fingerprint="{original}"}}'] == 1
    assert f"serving 'tiny' with the fingerprint {original}" in tiny_server.log


def test_a_request_for_another_fingerprint_is_refused(tiny_server, original):
    with Client(tiny_server.address) as client:
        assert client.generate("a", greedy(1), fingerprint=original).token_ids
        for other in "fp_0", f"{original}+an-adapter":
            with pytest.raises(NanoserveError, match="the model has changed") as caught:
                client.generate("a", greedy(1), fingerprint=other)
            assert caught.value.reason == "MODEL_CHANGED"


def assert_fails_with_model_changed(pieces):
    with pytest.raises(NanoserveError, match="the model has changed") as caught:
        list(pieces)
    assert caught.value.reason == "MODEL_CHANGED"


@pytest.mark.slow
def test_a_server_follows_its_folder_and_never_mixes_two_models_in_an_answer(
    endless_model, tmp_path
):
    folder = copy_checkpoint(endless_model, tmp_path)
    with serve(folder, *SHORT_CONTEXT, env=QUICK) as server, Client(server.address) as client:
        params = SamplingParams(ignore_eos=True, seed=1, max_tokens=3000)
        expected = client.generate("a", params)
        pieces = client.stream("a", params)
        first = next(pieces)
        edit_json(folder / "config.json", note="no part of the model")
        server.child("worker").kill()
        assert join([first, *pieces]).token_ids == expected.token_ids

        seen = [expected.fingerprint]
        for change in change_all_but_a_row, edit_template:
            pieces = client.stream("a", ENDLESS)
            next(pieces)
            change(folder)
            server.child("worker").kill()
            waited = client.generate([{"role": "user", "content": "Hi"}], greedy(5))
            assert_fails_with_model_changed(pieces)
            [alone] = LLM(folder).chat([{"role": "user", "content": "Hi"}], greedy(5))
            assert (waited.token_ids, waited.fingerprint) == (alone.token_ids, alone.fingerprint)
            assert f"from {seen[-1]} to {alone.fingerprint}" in server.log
            seen.append(alone.fingerprint)
        without_fingerprint = request("a", {"resume_token_ids": [5]}, seed=1)
        assert reason_of(refusal(server.stub.Generate, without_fingerprint)) == "MODEL_CHANGED"
        assert (server.log.count("switched"), "Traceback" in server.log) == (2, False)


@pytest.mark.slow
def test_a_rank_that_outlives_a_change_of_the_files_reloads(model_copy):
    with serve(model_copy, "--tensor-parallel-size", 2) as server, Client(server.address) as client:
        edit_template(model_copy)
        server.child("worker").kill()
        assert client.generate("a", greedy(1)).fingerprint == fingerprint_of(model_copy)


@pytest.mark.slow
def test_a_router_that_restarts_after_the_files_changed_serves_the_loaded_model(model_copy):
    with serve(model_copy) as server, Client(server.address, retry_seconds=100) as client:
        loaded = client.model_info().fingerprint
        edit_template(model_copy)
        server.child("router").kill()
        assert client.generate("a", greedy(1)).fingerprint == loaded != fingerprint_of(model_copy)


@pytest.mark.slow
def test_a_resume_that_waits_through_a_switch_does_not_follow_it(model_copy):
    with serve(model_copy) as server:
        change_all_but_a_row(model_copy)
        server.child("worker").kill()
        resumed = request("a", {"resume_token_ids": [5]}, seed=1)
        assert reason_of(refusal(server.stub.Generate, resumed)) == "MODEL_CHANGED"


@pytest.mark.slow
def test_a_client_does_not_resume_on_another_model(endless_model, tmp_path):
    port = free_port()
    flags = *SHORT_CONTEXT, "--served-model-name", "m", "--grpc-port", port
    with Client(f"127.0.0.1:{port}", retry_seconds=100) as client:
        with serve(endless_model, *flags):
            pieces = client.stream("a", ENDLESS)
            next(pieces)
        with serve(save_fine_tune(endless_model, tmp_path), *flags):
            assert_fails_with_model_changed(pieces)


@pytest.mark.slow
def test_a_client_does_not_resume_on_a_replaced_adapter(endless_model, tmp_path):
    adapter = save_adapter(tmp_path / "adapters/a", endless_model)
    with (
        serve(endless_model, *SHORT_CONTEXT, "--lora-dir", adapter.parent) as server,
        Client(server.address) as client,
    ):
        pieces = client.stream("a", ENDLESS, model="a")
        first = next(pieces)
        assert first.fingerprint == client.model_info("a").fingerprint
        assert first.fingerprint.startswith(f"{client.model_info().fingerprint}+")
        shutil.rmtree(adapter)
        save_adapter(adapter, endless_model, r=2)
        server.child("router").kill()
        assert_fails_with_model_changed(pieces)


@pytest.mark.slow
def test_in_a_tie_each_router_serves_the_model_that_it_was_given(
    endless_model, start_replica, tmp_path
):
    models = endless_model, save_fine_tune(endless_model, tmp_path)
    replicas = [start_replica(model=model) for model in models]
    for replica in replicas:
        replica.scheduler.wait_for_log("is ready")
    for model in models:
        with (
            router_for(model, *(each.env for each in replicas)) as router,
            Client(router.address) as client,
        ):
            served = {client.generate([i], greedy(1)).fingerprint for i in range(20)}
            assert served == {fingerprint_of(model)}
            assert ("switched" in router.log, "the replicas hold" in router.log) == (False, True)


def test_a_router_fetches_text_assets_only_when_their_digest_is_new(tiny_model, model_copy):
    edit_template(model_copy)
    models = ModelVersions(Settings(model="a name"), [])
    fetched = []
    for folder in tiny_model, tiny_model, model_copy:

        async def fetch(digest, folder=folder):
            fetched.append(folder)
            return text_assets(folder)

        capabilities = LLM(folder)._engine.scheduler.limits
        models.current = asyncio.run(models.identify(capabilities, fetch))
        assert models.current.fingerprint == fingerprint_of(folder)
    assert fetched == [tiny_model, model_copy]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"tokenizer_json": '{"model": {"type": "Future"}}'}, "cannot read its tokenizer"),
        ({"generation_config_json": '{"num_beams": 4}'}, "num_beams 4 is not supported"),
    ],
)
def test_unusable_text_assets_refuse_the_replica_and_are_fetched_once(tiny_model, damage, message):
    assets = text_assets(tiny_model)
    assets.MergeFrom(TextAssets(**damage))
    models, fetch = ModelVersions(Settings(model="a name"), []), AsyncMock(return_value=assets)
    for _ in range(2):
        with pytest.raises(NanoserveError, match=message):
            asyncio.run(models.identify(Capabilities(), fetch))
    assert fetch.call_count == 1


def test_a_stalled_fetch_holds_up_no_replica_of_another_model(tiny_model):
    models = ModelVersions(Settings(model="a name"), [])
    fetch = AsyncMock(return_value=text_assets(tiny_model))

    async def identify_both():
        stalled = models.identify(Capabilities(text_assets_digest="a"), lambda _: asyncio.Future())
        waiting = asyncio.create_task(stalled)
        await asyncio.sleep(0)
        await asyncio.wait_for(models.identify(Capabilities(text_assets_digest="b"), fetch), 30)
        assert waiting.cancel()

    asyncio.run(identify_both())


@pytest.mark.parametrize(
    ("settings", "is_refused"),
    [
        ({"model": "org/other"}, True),
        ({"model": "ORG/held", "revision": "v2"}, False),
        ({"model": "org/other", "served_model_name": "chat"}, False),
        ({"model": "/mounted/elsewhere"}, False),
    ],
)
def test_a_router_serves_no_hub_model_under_anothers_name(tiny_model, settings, is_refused):
    capabilities = Capabilities(source={"name": "org/held", "commit": "abc"})
    fetch = AsyncMock(return_value=text_assets(tiny_model))
    refusal = pytest.raises(NanoserveError, match="its model differs: 'org/held' against")
    with refusal if is_refused else nullcontext():
        asyncio.run(ModelVersions(Settings(**settings), []).identify(capabilities, fetch))
    assert fetch.called != is_refused


def test_a_router_needs_neither_the_models_files_nor_the_hub(endless_model, start_replica):
    chat = [{"role": "user", "content": "Hi"}]
    [expected] = LLM(endless_model, max_seq_len=100).chat(chat, greedy(5))
    with (
        router_for("/no/such/folder", start_replica().env, env={"HF_HUB_OFFLINE": "1"}) as router,
        Client(router.address) as client,
    ):
        answer = client.generate(chat, greedy(5))
        libraries = [each.path for each in router.child("router").memory_maps()]
    assert (answer.text, answer.fingerprint) == (expected.text, expected.fingerprint)
    assert not any("libtorch" in path for path in libraries)


@pytest.mark.slow
def test_an_upgrade_rolls_with_one_switch(endless_model, start_replica, tmp_path):
    new_model = save_fine_tune(endless_model, tmp_path)
    patient = {"NANOSERVE_HEARTBEAT_TIMEOUT": "100", "NANOSERVE_STEP_TIMEOUT": "100"}
    old = start_replica(env=start_replica.addresses() | patient)
    new_addresses = [start_replica.addresses() for _ in range(2)]
    params = SamplingParams(ignore_eos=True, seed=1, max_tokens=8000)

    def fingerprints():
        return {client.generate([i], greedy(1)).fingerprint for i in range(20)}

    def num_other():
        return metrics_of(router)['nanoserve_replicas{state="other_model"}']

    with (
        router_for(endless_model, old.env, *new_addresses) as router,
        Client(router.address) as client,
    ):
        expected = client.generate("a", params)
        start_replica(model=new_model, env=new_addresses[0])
        wait_for(lambda: num_other() == 1)
        assert fingerprints() == {expected.fingerprint}
        assert f"new requests go to {expected.fingerprint}" in router.log

        pieces = client.stream("a", params)
        first = next(pieces)
        old.worker.child("worker").suspend()  # holds the stream open
        second = start_replica(model=new_model, env=new_addresses[1])
        router.wait_for_log("switched")
        old.worker.child("worker").resume()
        [new_fingerprint] = fingerprints()
        assert new_fingerprint == fingerprint_of(new_model)
        assert join([first, *pieces]).token_ids == expected.token_ids
        wait_for_links(router)

        # The router does not switch back, even with two old replicas against one new one.
        second.scheduler.process.terminate()
        second.scheduler.process.wait(30)
        start_replica(env=second.env | {"NANOSERVE_PLAN_ADDRESS": f"unix:{tmp_path}/plans"})
        wait_for(lambda: num_other() == 2)
        assert fingerprints() == {new_fingerprint}
        assert router.log.count("switched") == 1


@pytest.mark.slow
def test_beside_another_model_a_stream_waits_out_a_crash_but_fails_if_its_model_is_lost(
    endless_model, start_replica, tmp_path
):
    ours = start_replica()
    other_addresses = start_replica.addresses()
    with (
        router_for(endless_model, ours.env, other_addresses) as router,
        Client(router.address) as client,
    ):
        start_replica(model=save_fine_tune(endless_model, tmp_path), env=other_addresses)
        wait_for_links(router)
        pieces = client.stream("a", SamplingParams(ignore_eos=True, max_tokens=8000))
        first = next(pieces)
        ours.worker.child("worker").kill()
        time.sleep(2 * float(QUICK["NANOSERVE_HEARTBEAT_TIMEOUT"]))
        start_replica.worker(ours.env)
        assert join([first, *pieces]).usage.completion_tokens == 8000
        assert "switched" not in router.log

        pieces = client.stream("a", ENDLESS)
        next(pieces)
        ours.scheduler.child("scheduler").kill()
        assert_fails_with_model_changed(pieces)
        assert client.generate("a", greedy(1)).fingerprint != first.fingerprint
