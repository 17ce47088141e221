"""Helpers that run nanoserve as real processes, and that talk to it."""

import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections import Counter
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import grpc
import psutil
import pytest
from google.rpc import error_details_pb2
from grpc_status import rpc_status
from prometheus_client.parser import text_string_to_metric_families

from nanoserve.protos import inference_pb2 as pb
from nanoserve.protos.admin_pb2 import GetStatusRequest
from nanoserve.protos.admin_pb2_grpc import AdminServiceStub
from nanoserve.protos.inference_pb2_grpc import InferenceServiceStub

ADMIN_KEY = "admin-key-for-tests"
NANOSERVE = [str(Path(sys.executable).with_name("nanoserve"))]


def wait_for(condition, seconds=60):
    """Polls until the condition returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)
    return result


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def run_cli(*arguments, env=None, command=NANOSERVE, **options):
    return subprocess.run(
        [*command, *map(str, arguments)],
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        **options,
    )


class Service:
    """A `nanoserve` command that runs in the background, and is stopped when its block ends."""

    def __init__(self, *arguments, env=None, command=NANOSERVE, cwd=None):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name, "log")
        with self._log.open("w") as log:
            self.process = psutil.Popen(
                [*command, *map(str, arguments)], stderr=log, env=os.environ | (env or {}), cwd=cwd
            )

    @property
    def log(self):
        return self._log.read_text()

    def wait_for_log(self, pattern, seconds=60):
        wait_for(lambda: re.search(pattern, self.log) or self.process.poll() is not None, seconds)
        found = re.search(pattern, self.log)
        assert found, self.log
        return found

    def child(self, service, model=None):
        """In a server of several models, `model` says whose scheduler or worker."""
        words = {service, f"--log-model={model}"} if model else {service}
        return next(each for each in self.process.children() if words <= {*each.cmdline()})

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        with suppress(psutil.NoSuchProcess):
            self.process.send_signal(signal.SIGINT)  # SIGTERM would wait for open streams
            self.process.resume()  # A test that fails may leave it suspended.
        self.process.wait(60)
        self._folder.cleanup()


@contextmanager
def serve(model, *flags, ready_seconds=60, **options):
    """`model` may be a list of several."""
    models = model if isinstance(model, list) else [model]
    with Service(
        "serve", *models, "--grpc-port", 0, "--admin-key", ADMIN_KEY, *flags, **options
    ) as server:
        server.address = server.wait_for_log(r"ready: .* gRPC (\S+)", ready_seconds)[1]
        server.http = "http://" + server.wait_for_log(r'HTTP ([^\s"]+)')[1]
        with grpc.insecure_channel(server.address) as server.channel:
            server.stub = InferenceServiceStub(server.channel)
            yield server


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def http_status(url, **options):
    try:
        return urllib.request.urlopen(url, timeout=30, **options).status
    except urllib.error.HTTPError as error:
        return error.code


def post(server, path, body, headers=None):
    """Returns the reply, with its `status` and `text`. Without a body, it sends a GET."""
    with closing(http.client.HTTPConnection(server.http.removeprefix("http://"))) as connection:
        if body is None:
            connection.request("GET", path, None, headers or {})
        else:
            connection.request("POST", path, json.dumps(body), headers or {})
        reply = connection.getresponse()
        reply.text = reply.read().decode()
    return reply


def metrics_text(server):
    return urllib.request.urlopen(f"{server.http}/metrics", timeout=30).read().decode()


def parse_metrics(text):
    """Sums the samples under keys such as 'name' and, for each label, 'name{label="value"}'."""
    sums = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            sums[sample.name] += sample.value
            for label, value in sample.labels.items():
                sums[f'{sample.name}{{{label}="{value}"}}'] += sample.value
    return sums


def metrics_of(server):
    return parse_metrics(metrics_text(server))


def line_for(server, request_id, **fields):
    """Waits for a call's line in a log that is in JSON. `fields` choose among its attempts."""
    wanted = {"request_id": request_id, **fields}.items()

    def find():
        lines = map(json.loads, server.log.split("\n")[:-1])
        return next((each for each in lines if wanted <= each.items()), None)

    return wait_for(find)


def bearer(key):
    return [("authorization", f"Bearer {key}")]


def status_of(server):
    stub = AdminServiceStub(server.channel)
    return stub.GetStatus(GetStatusRequest(), metadata=bearer(ADMIN_KEY))


def refusal(call, *arguments, **options):
    """Returns the error of a gRPC call that must fail."""
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value


def request(prompt, request_fields=None, **sampling):
    given = {"prompt": prompt} if isinstance(prompt, str) else {"token_ids": {"ids": prompt}}
    return pb.GenerateRequest(sampling=sampling, **given, **request_fields or {})


def reason_of(error):
    info = error_details_pb2.ErrorInfo()
    assert rpc_status.from_call(error).details[0].Unpack(info)
    assert info.domain == "nanoserve"
    return info.reason
