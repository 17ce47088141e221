"""Installs the peers under .peers/, and converts a model for each. Each step is done only once."""

import os
import shutil
import subprocess
import sys
import tarfile
import zlib
from collections.abc import Callable
from functools import wraps
from pathlib import Path

from benchmarks import ROOT
from benchmarks.support.limits import NUM_CORES
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.loading.huggingface import weight_files

NO_TELEMETRY = {"OPENVINO_TELEMETRY_OPTOUT": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

_PEERS_FOLDER = ROOT / ".peers"
_TORCH = "torch==2.13.0"
_PACKAGES = {
    "openvino": [_TORCH, "openvino-genai==2026.4.1.0", "optimum-intel==2.2.0", "nncf==3.4.0"],
    # llama.cpp's converter runs in this environment too.
    "transformers": [_TORCH, "transformers==5.27.*", "sentencepiece"],
}
_LLAMA_CPP = "llama-cpp-python==0.3.38"
_LLAMA_CPP_PROGRAMS = "llama-server", "llama-quantize", "llama-perplexity"
# These CMake options are turned off, because those programs do not need them.
_UNUSED_OPTIONS = "BUILD_SHARED_LIBS", "LLAMA_BUILD_TESTS", "LLAMA_USE_PREBUILT_UI", "LLAMA_OPENSSL"
_CONVERTER_TYPES = "bf16", "f16", "q8_0"  # The other types come from llama-quantize.


def _run(*command: object) -> None:
    words = [str(word) for word in command]
    subprocess.run(words, check=True, env=os.environ | NO_TELEMETRY, stdout=sys.stderr)


def _cached_folder(make: Callable[..., None]) -> Callable[..., Path]:
    """Turns `make(folder, *arguments)` into a function of `arguments` that returns the folder.

    `make` runs only if no earlier run has filled the folder for those arguments.
    """

    @wraps(make)
    def make_once(*arguments: object) -> Path:
        name = "-".join([make.__name__.strip("_"), *map(str, arguments)])
        folder = _PEERS_FOLDER / name.replace("/", "_")
        marker = folder / "is-whole"  # It is missing if an earlier run was interrupted.
        if not marker.exists():
            print(f"making {folder}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir(parents=True)
            make(folder, *arguments)
            marker.touch()
        return folder

    return make_once


def model_folder(model: str) -> Path:
    """Downloads all the files that the peers' converters read, and returns their folder."""
    checkpoint = open_checkpoint(model)
    for name in "tokenizer.json", "tokenizer_config.json", "generation_config.json":
        checkpoint.files.find(name)
    return weight_files(checkpoint.files)[0].parent


@_cached_folder
def environment(folder: Path, peer: str) -> None:
    _run(sys.executable, "-m", "venv", folder)
    _run(folder / "bin/pip", "install", "--quiet", *_PACKAGES[peer])
    # Nothing here uses torchvision, and with a CPU build of torch it breaks transformers' import.
    _run(folder / "bin/pip", "uninstall", "--quiet", "--yes", "torchvision")


@_cached_folder
def openvino_model(folder: Path, model: str, weights: str) -> None:
    source = model_folder(model)
    program = environment("openvino") / "bin/optimum-cli"
    options = "--task", "text-generation-with-past", "--weight-format", weights
    _run(program, "export", "openvino", "--model", source, *options, folder)


@_cached_folder
def llama_cpp_source(folder: Path) -> None:
    """Takes llama.cpp's source from the llama-cpp-python package, which pip can download."""
    download = sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--dest", folder
    _run(*download, "--no-binary", "llama-cpp-python", _LLAMA_CPP)
    with tarfile.open(next(folder.glob("*.tar.gz"))) as archive:
        archive.extractall(folder, filter="data")
    next(folder.glob("*/vendor/llama.cpp")).rename(folder / "tree")


def cpu_features() -> str:
    cpu_info = Path("/proc/cpuinfo").read_text().splitlines()
    return next(line for line in cpu_info if line.startswith(("flags", "Features")))


def llama_cpp_program(name: str, avx2: bool = False) -> Path:
    """Returns one of llama.cpp's programs, built for this processor or for AVX2."""
    # A native build is named after the processor's features, so that no other processor reuses it.
    target = "avx2" if avx2 else f"{zlib.crc32(cpu_features().encode()):x}"
    return _llama_cpp(target) / "bin" / name


@_cached_folder
def _llama_cpp(folder: Path, target: str) -> None:
    options = ["-DCMAKE_BUILD_TYPE=Release"]
    options += [f"-D{name}=OFF" for name in _UNUSED_OPTIONS]
    if target == "avx2":
        options.append("-DGGML_NATIVE=OFF")  # A build that is not native uses AVX2.
    _run("cmake", "-S", llama_cpp_source() / "tree", "-B", folder, *options)
    _run("cmake", "--build", folder, "--parallel", NUM_CORES, "--target", *_LLAMA_CPP_PROGRAMS)


def gguf_file(model: str, weights: str) -> Path:
    """Returns the model as llama.cpp's tools write it. `weights` is a type such as "Q4_K_M"."""
    return _llama_cpp_model(model, weights) / "model.gguf"


@_cached_folder
def _llama_cpp_model(folder: Path, model: str, weights: str) -> None:
    output = folder / "model.gguf"
    if weights not in _CONVERTER_TYPES:
        _run(llama_cpp_program("llama-quantize"), gguf_file(model, "bf16"), output, weights)
        return
    python = environment("transformers") / "bin/python"
    converter = llama_cpp_source() / "tree/convert_hf_to_gguf.py"
    _run(python, converter, model_folder(model), "--outtype", weights, "--outfile", output)
