"""Models by their hub names, against a hub of the tests' own that can move and fail."""

import sys
from pathlib import Path

import pytest

from nanoserve import Client
from tests.support.checkpoints import save_checkpoint, save_fine_tune
from tests.support.hub import NAME, running_hub
from tests.support.local import greedy
from tests.support.servers import run_cli, serve

HF = [str(Path(sys.executable).with_name("hf"))]
# Finds every file that a worker reads, without the cost of starting one.
READ_MODEL = f"""
from nanoserve.common.errors import NanoserveError
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.loading.huggingface import weight_files
try:
    checkpoint = open_checkpoint({NAME!r})
    checkpoint.download()
    print(checkpoint.text_digests(), len(weight_files(checkpoint.files)))
except NanoserveError as error:
    print("refused:", error)
"""


@pytest.fixture
def hub(tiny_model, tmp_path):
    with running_hub(tmp_path / "cache") as hub:
        hub.push(tiny_model)
        yield hub


def read_model(hub, **env):
    result = run_cli("-c", READ_MODEL, command=[sys.executable], env=hub.env | env)
    assert result.returncode == 0, result.stderr
    return result.stdout


def download(hub, *flags):
    result = run_cli("download", NAME, *flags, command=HF, env=hub.env)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("filename", ["chat_template.jinja", "generation_config.json"])
@pytest.mark.parametrize("status", [400, pytest.param(503, marks=pytest.mark.slow)])
def test_a_file_that_the_hub_fails_to_give_is_an_error(hub, filename, status):
    hub.failures[filename] = status
    assert f"refused: model {NAME!r}: cannot fetch {filename}" in read_model(hub)


@pytest.mark.parametrize("fetch", [download, read_model], ids=["hf download", "a first start"])
def test_a_model_in_the_cache_needs_no_network_and_no_token(hub, fetch):
    fetch(hub)
    hub.requests.clear()
    hub.failures["."] = 401
    assert read_model(hub).endswith("} 1\n")
    assert hub.requests == []


def test_copies_of_the_weights_in_other_formats_are_not_fetched(hub, tmp_path):
    """gpt-oss's repositories have two."""
    folder = tmp_path / "repository"
    save_checkpoint(folder, shard_size="100KB")
    for name in "original/model.safetensors", "original/config.json", "metal/model.bin":
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("{}")
    hub.push(folder)
    assert read_model(hub).endswith(f"}} {len(list(folder.glob('*.safetensors')))}\n")
    assert not [path for path in hub.requests if "/original/" in path or "/metal/" in path]


def test_offline_mode_does_not_hide_a_file_that_was_left_out(hub):
    download(hub, "--exclude", "*.jinja")
    assert "cannot fetch chat_template.jinja" in read_model(hub, HF_HUB_OFFLINE="1")


def test_in_offline_mode_a_cache_without_a_listing_is_taken_as_whole(hub, tiny_model):
    download(hub, *(path.name for path in Path(tiny_model).iterdir()))
    for listing in Path(hub.env["HF_HOME"]).rglob("trees/*"):
        listing.unlink()
    hub.failures["."] = 400
    assert "set HF_HUB_OFFLINE=1" in read_model(hub)
    assert read_model(hub, HF_HUB_OFFLINE="1").endswith("} 1\n")


@pytest.mark.parametrize("gated", [".", "safetensors"])
def test_a_gated_model_asks_for_a_token(hub, gated):
    hub.failures[gated] = 401
    assert "set HF_TOKEN" in read_model(hub)


@pytest.mark.slow
def test_a_server_keeps_its_commit_when_main_moves(hub, tiny_model, tmp_path):
    with serve(NAME, env=hub.env) as server, Client(server.address) as client:
        before = client.generate("a", greedy(20))
        hub.push(save_fine_tune(tiny_model, tmp_path))
        download(hub)
        for service in "worker", "router":
            server.child(service).kill()
            after = client.generate("a", greedy(20))
            assert (after.token_ids, after.fingerprint) == (before.token_ids, before.fingerprint)
    with serve(NAME, env=hub.env) as server, Client(server.address) as client:
        assert client.generate("a", greedy(20)).token_ids != before.token_ids
