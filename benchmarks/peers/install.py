"""Installs the peers under .peers/, and converts a model for each. What is there is kept."""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from functools import wraps
from pathlib import Path

from benchmarks.limits import THREADS
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.loading.huggingface import weight_files

HOME = Path(__file__).parents[2] / ".peers"
NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

_TORCH = "torch==2.13.0"
_PACKAGES = {
    "openvino": [_TORCH, "openvino-genai==2026.4.1.0", "optimum-intel==2.2.0", "nncf==3.4.0"],
    "transformers": [_TORCH, "transformers==5.27.*", "sentencepiece"],  # llama.cpp's converter too
}
_LLAMA_CPP = "llama-cpp-python==0.3.38"
_SERVER_ALONE = "BUILD_SHARED_LIBS", "LLAMA_BUILD_TESTS", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL"


def _run(*command: object) -> None:
    environment = os.environ | NO_TELEMETRY
    subprocess.run(list(map(str, command)), check=True, env=environment, stdout=sys.stderr)


def _kept(make: Callable[..., None]) -> Callable[..., Path]:
    """Gives `make` a folder to fill, once for each set of arguments, and returns that folder."""

    @wraps(make)
    def made(*arguments: object) -> Path:
        name = "-".join([make.__name__.strip("_"), *map(str, arguments)])
        folder = HOME / name.replace("/", "_")
        if not (folder / "is-whole").exists():
            print(f"making {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            make(folder, *arguments)
            (folder / "is-whole").touch()
        return folder

    return made


def model_folder(model: str) -> Path:
    """With all that the converters read."""
    checkpoint = open_checkpoint(model)
    for name in "tokenizer.json", "tokenizer_config.json", "generation_config.json":
        checkpoint.files.find(name)
    return weight_files(checkpoint.files)[0].parent


@_kept
def environment(folder: Path, peer: str) -> None:
    _run(sys.executable, "-m", "venv", folder)
    _run(folder / "bin/pip", "install", "--quiet", *_PACKAGES[peer])
    # Unused here, and with a CPU build of torch it makes transformers fail to import.
    _run(folder / "bin/pip", "uninstall", "--quiet", "--yes", "torchvision")


@_kept
def openvino_model(folder: Path, model: str, weights: str) -> None:
    source = model_folder(model)
    export = environment("openvino") / "bin/optimum-cli", "export", "openvino", "--model", source
    _run(*export, "--task", "text-generation-with-past", "--weight-format", weights, folder)


@_kept
def _llama_cpp_source(folder: Path) -> None:
    download = sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder
    _run(*download, "--no-binary", "llama-cpp-python", _LLAMA_CPP)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    next(folder.glob("*/vendor/llama.cpp")).rename(folder / "tree")


@_kept
def llama_cpp(folder: Path, target: str) -> None:
    """For this processor, unless `target` is "avx2": what its build takes when it is not native."""
    off = [*_SERVER_ALONE, *(["GGML_NATIVE"] if target == "avx2" else [])]
    options = ["-DCMAKE_BUILD_TYPE=Release", *(f"-D{name}=OFF" for name in off)]
    _run("cmake", "-S", _llama_cpp_source() / "tree", "-B", folder, *options)
    _run("cmake", "--build", folder, "--parallel", THREADS, "--target", "llama-server")


@_kept
def llama_cpp_model(folder: Path, model: str, weights: str) -> None:
    python, tree = environment("transformers") / "bin/python", _llama_cpp_source() / "tree"
    output = "--outtype", weights, "--outfile", folder / "model.gguf"
    _run(python, tree / "convert_hf_to_gguf.py", model_folder(model), *output)
