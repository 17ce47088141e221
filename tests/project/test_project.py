"""The Makefile, the generated stubs and the declared dependencies."""

import os
import re
import shutil
import subprocess
import sys
import tomllib

import pytest

from tests.support.local import ROOT


def test_the_committed_stubs_are_current(tmp_path):
    make = ["make", "--assume-old=.venv/installed", "protos", f"STUBS={tmp_path}"]
    subprocess.run(make, cwd=ROOT, check=True)
    committed = {path.name: path.read_text() for path in (ROOT / "protos").glob("*_pb2*.py*")}
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == committed


def make_in(folder, *words, path=None):
    """Runs the Makefile in an empty folder, without pip's settings of this machine."""
    for name in "pyproject.toml", "constraints.txt", "CMakeLists.txt":
        (folder / name).touch()
    command = [shutil.which("make"), f"--file={ROOT / 'Makefile'}", *words]
    env = {"PATH": str(path or os.defpath)}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)


def save_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


def test_make_passes_over_a_python_that_the_pins_have_no_wheels_for(tmp_path):
    for name, minor in ("python3", 15), ("python3.12", 12):
        check = f'exec {sys.executable} -c "import sys; sys.version_info = 3, {minor}; $2"'
        save_script(tmp_path / "bin" / name, f'[ "$1" = -c ] && {check}; echo {name} "$@"')
    assert (
        make_in(tmp_path, ".venv/bin/pip", path=tmp_path / "bin").stdout
        == "python3.12 -m venv .venv\n"
    )
    (tmp_path / "bin/python3.12").unlink()
    refused = make_in(tmp_path, ".venv/bin/pip", path=tmp_path / "bin")
    assert (refused.returncode, "needs Python 3.11 to 3.14" in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("gpu", "pip_settings", "takes_cpu_build"),
    [("", "", True), ("/dev/nvidiactl", "", False), ("", "global.index-url=mirror", False)],
)
def test_make_run_fetches_no_cuda_without_a_gpu(tmp_path, gpu, pip_settings, takes_cpu_build):
    save_script(
        tmp_path / ".venv/bin/pip", f'[ "$1" = config ] && echo {pip_settings} || echo "$@"'
    )
    save_script(tmp_path / ".venv/bin/nanoserve", "true")
    installs = make_in(tmp_path, "run", f"GPU_DEVICES={gpu}").stdout
    assert ("/whl/cpu torch" in installs.partition("--editable")[0]) == takes_cpu_build
    assert ("--editable" in installs, "--group dev" in installs) == (True, False)


def test_the_lowest_declared_versions_are_those_of_the_stubs():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    messages, services = ((ROOT / f"protos/inference_pb2{s}.py").read_text() for s in ("", "_grpc"))
    assert "protobuf>=" + re.search(r"Protobuf Python Version: (\S+)", messages)[1] in declared
    assert "grpcio>=" + re.search(r"GRPC_GENERATED_VERSION = '(.+)'", services)[1] in declared


def test_the_images_without_torch_get_every_other_dependency():
    text = (ROOT / "pyproject.toml").read_text()
    settings = tomllib.loads(text)
    project, only_for_workers = settings["project"], text.partition("# Only workers need")[2]
    shared = [
        each for each in project["dependencies"] if each not in only_for_workers.split("]")[0]
    ]
    expected = shared + project["optional-dependencies"]["otel"]
    assert settings["dependency-groups"]["services"] == expected
