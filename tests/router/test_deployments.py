"""Tests how a router finds a model by name and task, over replicas that only say what they hold."""

import asyncio
import math
import time
from unittest.mock import AsyncMock, Mock

import pytest

from nanoserve import NanoserveError, SamplingParams
from nanoserve.common.api.request import Request
from nanoserve.common.config.settings import Settings
from nanoserve.common.telemetry.spans import Recorder
from nanoserve.protos.worker_pb2 import Capabilities, ModelSource
from nanoserve.router.call_record import CallRecord
from nanoserve.router.cluster.catalog import Catalog
from nanoserve.router.cluster.deployments import Deployments
from nanoserve.router.cluster.streams import ModelCall
from nanoserve.router.cluster.versions import ServedModel
from nanoserve.router.keys.keys_file import KeyEntry
from nanoserve.router.keys.tenant import Tenant
from nanoserve.router.metrics import Metrics
from tests.support.local import text_pipeline


def router_of(*words, metrics=None, **settings):
    models = " ".join(f"{word},scheduler_address=unix:/{i}" for i, word in enumerate(words))
    return Deployments(Settings(models=models, **settings), metrics or Metrics(), Recorder())


def bring_up(models, **tasks):
    """Gives each named model a ready link, and returns the last."""
    for name, task in tasks.items():
        deployment = Catalog(models).find(name)
        served = ServedModel(f"fp_{name}", Mock(), Capabilities(task=task), True)
        link = Mock(state="ready", model=served, is_recovering=False)
        deployment._replicas.links[name] = link
        deployment.tick()
    return link


def error_of(call, *arguments):
    with pytest.raises(NanoserveError) as caught:
        call(*arguments)
    return caught.value.reason, caught.value.message


def test_an_empty_name_means_the_first_model_of_the_task():
    models = router_of("e1", "chat1", "e2", "chat2")
    bring_up(models, chat2="generate", e2="embed", chat1="generate")
    assert error_of(Catalog(models).find, "", "embed")[0] == "UNAVAILABLE"  # e1 may be the one
    assert Catalog(models).find("e2", "embed").name == "e2"

    bring_up(models, e1="embed")
    defaults = [Catalog(models).find("", task).name for task in ("embed", "generate", None)]
    assert defaults == ["e1", "chat1", "chat1"]
    reason, message = error_of(Catalog(models).find, "", "rerank")
    assert reason == "UNKNOWN_MODEL"
    assert message.startswith("no model here reranks documents; 'e1' embeds text, 'chat1' gen")


def test_a_wrong_name_says_what_is_served_and_a_wrong_task_which_route_to_use():
    models = router_of("chat", "e")
    bring_up(models, chat="generate", e="embed")
    assert error_of(Catalog(models).find, "e", "generate") == (
        "INVALID_FIELD",
        "model 'e' embeds text, and this call needs one that generates text; "
        "use it with /v1/embeddings or Embed",
    )
    for name in "x", ["chat"], 7:
        expected = f"model {name!r} is not served here; 'chat' and 'e' are"
        assert error_of(Catalog(models).find, name) == ("UNKNOWN_MODEL", expected)


def test_an_adapter_belongs_to_one_model(tmp_path):
    for adapter in "1/only", "1/both", "1/b", "2/both":
        (tmp_path / adapter).mkdir(parents=True)
    models = router_of(f"a,lora_dir={tmp_path}/1", f"b,lora_dir={tmp_path}/2")
    assert [Catalog(models).find(name).name for name in ("only", "b")] == ["a", "b"]
    assert Catalog(models).adapters_of(Catalog(models).find("a")) == ["both", "only"]
    assert "is ambiguous: 'a' and 'b'" in error_of(Catalog(models).find, "both")[1]


def test_a_key_neither_finds_nor_hears_of_other_models():
    models = router_of("secret", "chat", "hidden", "e")
    bring_up(models, chat="generate", e="embed", hidden="rerank")  # the first is still down
    catalog = Catalog(models, Tenant(KeyEntry("team", models=("chat", "e")), time.monotonic))
    assert [catalog.find("", task).name for task in ("generate", "embed")] == ["chat", "e"]
    assert error_of(catalog.find, "", "rerank") == (
        "UNKNOWN_MODEL",
        "no model here reranks documents; 'chat' generates text, 'e' embeds text",
    )
    for name in "secret", "hidden", "absent":
        expected = f"model {name!r} is not served here; 'chat' and 'e' are"
        assert error_of(catalog.find, name, "generate") == ("UNKNOWN_MODEL", expected)


def test_an_adapter_that_is_removed_under_a_keys_call_reveals_no_other(tiny_model, tmp_path):
    (tmp_path / "private").mkdir()
    pipeline = text_pipeline(tiny_model, lora_dir=str(tmp_path))
    expected = "UNKNOWN_MODEL", "model 'gone' is not served here"
    request = Request("a", SamplingParams(), model="gone")
    assert error_of(pipeline.prepare, request, 99, "team") == expected
    assert error_of(pipeline.fingerprint, Capabilities(), "gone") == expected


@pytest.mark.parametrize("waits", [False, True])
def test_a_router_that_has_started_is_ready_while_any_model_is(waits):
    models = router_of("a", "b", wait_for_all_models=waits)
    assert not models.is_ready
    first = bring_up(models, a="generate")
    assert models.is_ready != waits
    second = bring_up(models, b="embed")
    first.state = "down"
    assert models.is_ready
    second.state = "down"
    assert not models.is_ready


def test_calls_that_wait_for_one_model_leave_room_for_the_others():
    models = router_of("a", "b", max_streams=4)
    link = bring_up(models, a="generate")
    model = Catalog(models).find("a")
    call = ModelCall(CallRecord(0, math.inf), Mock(), is_pinned=False)
    with model.running(call):
        with model.running(call):
            model.check_room("", False)
            link.state = "down"
            assert error_of(model.check_room, "", False)[0] == "UNAVAILABLE"
        model.check_room("", False)
        # Among several keys, the last place is kept for one that has none.
        assert error_of(model.check_room, "", True)[0] == "UNAVAILABLE"
        model.check_room("another", True)


def test_mixed_up_addresses_are_refused(tmp_path):
    with pytest.raises(NanoserveError, match="'a' and 'b' both have the scheduler_address"):
        Deployments(Settings(models="a b"), Metrics(), Recorder())

    models = router_of("owner/chat,served_model_name=chat", f"{tmp_path},served_model_name=e")
    capabilities = Capabilities(source=ModelSource(name=str(tmp_path.resolve())))
    with pytest.raises(NanoserveError, match="it holds the model 'e', and not 'chat'"):
        asyncio.run(Catalog(models).find("chat").versions.identify(capabilities, AsyncMock()))


def test_a_models_outcomes_start_at_zero_under_its_task():
    metrics = Metrics()
    bring_up(router_of("chat", "e", metrics=metrics), e="embed")
    metrics.add_key("team", int)
    text = metrics.render().decode()
    assert 'requests_total{call="embed",model="e",reason="",status="OK"} 0.0' in text
    assert 'nanoserve_output_tokens_total{key="team",model="chat"} 0.0' in text
