"""What is given as a model and is none: the error names the cause, and a next step that works."""

import subprocess
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from nanoserve import LLM, NanoserveError
from nanoserve.common.config.adapter_files import WEIGHTS, AdapterFiles
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.hub import NAME, running_hub
from tests.support.local import all_logits, greedy
from tests.support.servers import run_cli

LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 269060552\n"


def refusal(model):
    with pytest.raises(NanoserveError) as caught:
        LLM(model)
    return str(caught.value)


def refusal_of_serve(model, **env):
    result = run_cli("serve", str(model), env=env)
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("./absent/model", "has no 'absent'; check the path, or name a model on the hub"),
        ("models/a/b", "/models' has no 'a'"),
        ("./models/lama-7b", "is not a folder; did you mean 'models/llama-7b'?"),
        ("./models/lama-7b/", "did you mean 'models/llama-7b'?"),
        ("absent.gguf", "is not a file: "),
        ("./absent:Q4_K_M", "is not a folder: "),
        ("C:\\models\\llama", "is not a folder: "),
        ("./dangling", "it is a link to 'gone', which does not exist"),
        (f"/{'x' * 5000}", "is not a folder"),
        ("/a\0b", "is not a folder"),
        ("owner/repo/m-Q4_0.gguf", "for a file on the hub, write 'owner/repo:m-Q4_0.gguf'"),
        ("hf.co/owner/repo:Q4_K_M", "the name on the hub alone, as 'owner/repo:Q4_K_M'"),
        ("https://huggingface.co/owner/repo/tree/main", "alone, as 'owner/repo'"),
        ("llama3.2:1b", "that `ollama show --modelfile llama3.2:1b` prints after FROM"),
        ("models", "config.json is missing; name the folder that has it, such as 'models/llama-"),
        ("models/llama-7b/config.json", "one file of a model; name its folder, 'models/llama-7b'"),
    ],
    ids=lambda value: value[:20].replace("\0", ""),
)
def test_a_name_that_leads_to_no_model(tmp_path, monkeypatch, name, words):
    monkeypatch.chdir(tmp_path)
    Path("models/llama-7b").mkdir(parents=True)
    Path("models/llama-7b/config.json").write_text("{}")
    Path("dangling").symlink_to("gone")
    assert words in refusal(name)


@pytest.mark.parametrize("has_config", [False, True])
def test_an_adapter_as_the_model_says_how_to_serve_it(tiny_model, tmp_path, has_config):
    adapter = save_adapter(tmp_path / "sql", tiny_model)
    if has_config:
        (adapter / "config.json").write_text(Path(tiny_model, "config.json").read_text())
    steps = f"give its base model {tiny_model!r} as the model, set lora_modules to 'sql={adapter}'"
    assert f"it is a LoRA adapter; {steps}, and ask for the model 'sql'" in refusal(adapter)
    assert LLM(tiny_model, lora_modules=f"sql={adapter}").generate("a", greedy(1), model="sql")


@pytest.mark.parametrize("filename", ["model.safetensors", "tokenizer.json", "model.gguf"])
def test_a_git_lfs_pointer_is_named(model_copy, filename):
    (model_copy / filename).write_text(LFS_POINTER)
    model = model_copy / filename if filename.endswith("gguf") else model_copy
    assert f"{filename!r} is only a git-lfs pointer to the file; run `git lfs pull`" in refusal(
        model
    )


def test_an_adapter_that_is_a_git_lfs_pointer_is_named(tmp_path):
    (tmp_path / "sql").mkdir()
    edit_json(tmp_path / "sql/adapter_config.json")
    (tmp_path / "sql" / WEIGHTS).write_text(LFS_POINTER)
    with pytest.raises(NanoserveError, match="only a git-lfs pointer"):
        AdapterFiles(str(tmp_path)).digest("sql")


def save_as_pickles(folder):
    """As transformers 4 did, with an index."""
    for path in folder.glob("*.safetensors"):
        torch.save(load_file(path), folder / f"pytorch_{path.stem}.bin")
        path.unlink()
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin.index.json")


@pytest.mark.slow
def test_the_command_in_the_refusal_of_a_pickle_converts_it(tiny_model, tmp_path):
    folder = tmp_path / "it's a $model"
    save_checkpoint(folder, shard_size="100KB")
    save_as_pickles(folder)
    problem, _, command = refusal(folder).partition("with: ")
    assert "pytorch_model.bin, a pickle, which is never loaded" in problem
    subprocess.run(command, shell=True, check=True)
    assert torch.equal(all_logits(folder, [5, 3, 1]), all_logits(tiny_model, [5, 3, 1]))


@pytest.mark.slow
def test_serve_names_the_same_causes(tiny_model, tmp_path):
    pickled = tmp_path / "pickled"
    save_checkpoint(pickled, shard_size="100KB")
    save_as_pickles(pickled)
    with running_hub(tmp_path / "cache") as hub:
        assert "Ollama's library" in refusal_of_serve("llama3.2:1b", **hub.env)
        assert hub.requests == []
        assert "if the name is Ollama's" in refusal_of_serve("llama3.2", **hub.env)
        hub.push(save_adapter(tmp_path / "sql", tiny_model))
        assert f"run `hf download {NAME} --local-dir model`" in refusal_of_serve(NAME, **hub.env)
    with running_hub(tmp_path / "another cache") as hub:
        hub.push(pickled)
        assert f"run: hf download {NAME} --local-dir model && " in refusal_of_serve(NAME, **hub.env)
        assert not [path for path in hub.requests if "pytorch_model-" in path]
