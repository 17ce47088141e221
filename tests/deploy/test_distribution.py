"""Installing, cross-compiling, and third-party tools, which `.ci/run` installs."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
import zipfile

import psutil
import pytest

from tests.support.local import ROOT, run
from tests.support.servers import metrics_text, request, run_cli, serve

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


def install(source, folder, env=None):
    """Installs into a new environment, which borrows this one's packages except nanoserve."""
    venv.create(folder / "env")
    python = folder / "env/bin/python"
    pip = sys.executable, "-m", "pip", "--python", python
    run(*pip, "install", "--no-deps", source, cwd=folder, env=os.environ | (env or {}))
    [site_packages] = folder.glob("env/lib/*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    where = run(python, "-c", "import nanoserve.worker as w; print(w.__file__)", cwd=folder)
    assert where.startswith(str(site_packages))
    return folder / "env/bin"


def use(bin_folder, model, server):
    """Runs the commands and the library as installed, and returns what the server logged."""
    options = {"command": [bin_folder / "nanoserve"], "cwd": bin_folder}
    flags = "hi", "--temperature", 0, "--max-tokens", 8
    expected = run_cli("generate", *flags, "--server", server.address).stdout
    with serve(model, **options) as installed:
        assert (
            run_cli("generate", *flags, "--server", installed.address, **options).stdout == expected
        )
        log = installed.log
    assert run_cli("chat", *flags, "--model", model, **options).returncode == 0
    script = (
        f"from nanoserve import *; params = SamplingParams(temperature=0, max_tokens=8)\n"
        f"print(LLM({model!r}).generate('hi', params)[0].text)"
    )
    assert run(bin_folder / "python", "-c", script, cwd=bin_folder) == expected
    return log


def test_a_wheel_built_from_the_source_distribution(tmp_path, tiny_model, tiny_server):
    run(sys.executable, "-m", "build", "--outdir", tmp_path, ROOT)
    [wheel] = tmp_path.glob("*.whl")
    shipped = {
        f"nanoserve/protos/{name}" for name in ("buf.gen.yaml", "nanoserve/v1/inference.proto")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert shipped <= set(archive.namelist())
    assert "slow path" not in use(install(wheel, tmp_path), tiny_model, tiny_server)


def test_from_a_git_url_without_a_compiler_it_says_that_it_is_slow(
    tmp_path, tiny_model, tiny_server
):
    bin_folder = install(f"git+file://{ROOT}", tmp_path, env={"CXX": "/no/such/compiler"})
    assert "on the slow path" in use(bin_folder, tiny_model, tiny_server)


def test_buf_lint():
    assert run("buf", "lint", ROOT / "protos") == ""


def test_grpcurl_streams_by_reflection_alone(tiny_server):
    sampling = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}
    body = json.dumps({"prompt": "hi", "sampling": sampling})
    method = "nanoserve.v1.InferenceService/GenerateStream"
    output = run("grpcurl", "-plaintext", "-d", body, tiny_server.address, method)
    messages = json.loads("[" + output.replace("\n}\n{", "},{") + "]")
    [expected] = tiny_server.stub.Generate(request("hi", **sampling)).choices
    assert [t for message in messages for t in message["delta"]["token_ids"]] == expected.token_ids


def test_the_alerts_and_the_metrics_pass_promtool(tiny_server):
    assert "SUCCESS" in run("promtool", "test", "rules", ROOT / "tests/alerts.yml")
    tiny_server.stub.Generate(request("hi", max_tokens=2))
    assert run("promtool", "check", "metrics", input=metrics_text(tiny_server)) == ""


def test_make_run_answers_and_leaves_no_process(tiny_model):
    prompt = """it's "$(shell exit 1)" `false` $HOME"""
    before = set(psutil.pids())
    command = ["make", "--silent", "run", f"MODEL={tiny_model}", f"PROMPT={prompt}"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "first token in" in result.stderr
    new = [p for p in psutil.process_iter(["cmdline"]) if p.pid not in before]
    assert not [process for process in new if "--heartbeat-fd" in (process.info["cmdline"] or [])]
    assert run("make", "--silent", "run", f"PROMPT={prompt}", "BIN=echo ", cwd=ROOT).endswith(
        f"{prompt}\n"
    )
