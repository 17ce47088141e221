"""Stubs that a user generates from our proto, in a process that has nanoserve's client too."""

import subprocess
import sys

import pytest
from grpc_tools import protoc

from tests.support.local import ROOT

PROGRAM = """
import sys
import grpc
{imports}

with grpc.insecure_channel(sys.argv[1]) as channel, Client(sys.argv[1]) as client:
    stub = inference_pb2_grpc.InferenceServiceStub(channel)
    request = inference_pb2.TokenizeRequest(prompt="Hello", added_later=True)
    assert list(stub.Tokenize(request).token_ids) == list(client.tokenize("Hello")) != []
"""
OUR_CLIENT = "from nanoserve import Client"


@pytest.mark.parametrize(
    ("path", "imports"),
    [
        (
            "nanoserve/v1/inference.proto",
            ["from nanoserve.v1 import inference_pb2, inference_pb2_grpc", OUR_CLIENT],
        ),
        ("inference.proto", [OUR_CLIENT, "import inference_pb2, inference_pb2_grpc"]),
    ],
    ids=["under its own path", "copied alone"],
)
def test_stubs_of_another_version_work_beside_the_client(tiny_server, tmp_path, path, imports):
    source = (ROOT / "protos/nanoserve/v1/inference.proto").read_text()
    opening = "message TokenizeRequest {"
    proto = tmp_path / "protos" / path
    proto.parent.mkdir(parents=True)
    proto.write_text(source.replace(opening, f"{opening} bool added_later = 99;"))
    outputs = f"--python_out={tmp_path}", f"--grpc_python_out={tmp_path}"
    assert protoc.main(["protoc", f"-I{tmp_path}/protos", *outputs, str(proto)]) == 0

    program = tmp_path / "program.py"
    program.write_text(PROGRAM.format(imports="\n".join(imports)))
    result = subprocess.run(
        [sys.executable, program, tiny_server.address], capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (0, "")
