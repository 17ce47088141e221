"""The environment and the checkpoints that tests share."""

import os
import signal

import pytest
import torch
from huggingface_hub import constants as hub_constants

pytest.register_assert_rewrite("tests.support")
signal.signal(signal.SIGINT, signal.default_int_handler)  # also when run in the background
os.environ["NANOSERVE_HTTP_PORT"] = "0"
os.environ["NANOSERVE_DEVICE"] = "cpu"  # tests/gpu asks for a GPU by name
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")  # read when Triton is imported

from tests.support.checkpoints import copy_checkpoint, edit_json, save_checkpoint  # noqa: E402
from tests.support.tools import save_thinking_checkpoint  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def own_state(tmp_path_factory):
    """Keeps the cluster key and the digests of weights out of the user's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    os.environ["HF_ASSETS_CACHE"] = hub_constants.HF_ASSETS_CACHE = os.environ["XDG_STATE_HOME"]


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def model_copy(tiny_model, tmp_path):
    """The tiny model, for a test to edit."""
    return copy_checkpoint(tiny_model, tmp_path)


@pytest.fixture(scope="session")
def tiny_server(tiny_model):
    from tests.support.servers import serve  # tests/gpu runs without gRPC

    flags = "--served-model-name", "tiny", "--allowed-hosts", "llm.example.org, chat.example.org"
    flags += "--allowed-origins", "https://app.example", "--enable-tokenizer-info-endpoint"
    with serve(tiny_model, *flags) as server:
        yield server


@pytest.fixture
def addresses(tmp_path_factory):
    """The variables with which services that are started apart find each other."""
    folder = tmp_path_factory.mktemp("s")
    names = "scheduler", "plan"
    return {f"NANOSERVE_{name.upper()}_ADDRESS": f"unix:{folder}/{name}" for name in names}


@pytest.fixture(scope="session")
def endless_model(tmp_path_factory):
    """A request without max_tokens runs on it for hours."""
    folder = tmp_path_factory.mktemp("long")
    save_checkpoint(folder, max_position_embeddings=500_000, eos_token_id=None)
    edit_json(folder / "tokenizer_config.json", remove=["eos_token"])
    return str(folder)


@pytest.fixture
def start_replica(endless_model, tmp_path_factory):
    from tests.support.replicas import Replicas  # tests/gpu runs without gRPC

    with Replicas(endless_model, tmp_path_factory) as replicas:
        yield replicas


@pytest.fixture(scope="session")
def thinking_model(tmp_path_factory):
    return save_thinking_checkpoint(tmp_path_factory.mktemp("thinking"))
