"""`nanoserve profile`."""

import argparse
import os
from typing import Any

import grpc

from nanoserve.cli.output_files import check_writable, naming_file_errors
from nanoserve.client import Client
from nanoserve.common.api.grpc_errors import error_from_call
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.protos.admin_pb2 import ProfileRequest, ProfileResponse
from nanoserve.protos.admin_pb2_grpc import AdminServiceStub

TLS_OPTIONS = "tls", "tls_ca", "tls_cert", "tls_key"


def run_profile(arguments: argparse.Namespace) -> None:
    options = {name: getattr(arguments, name) for name in TLS_OPTIONS}
    key = arguments.admin_key or os.environ.get("NANOSERVE_ADMIN_KEY")
    if "," in arguments.server:
        raise NanoserveError(Reason.INVALID_SETTING, "--server must name one router")
    if path := arguments.output:
        check_writable(path)
    response = fetch_profile(arguments.server, key, arguments.seconds, **options)
    print(response.report, flush=True)
    if path:
        with naming_file_errors():
            path.write_text(response.timeline)


def fetch_profile(address: str, key: str | None, seconds: float, **tls: Any) -> ProfileResponse:
    with Client(address, api_key=key, **tls) as client:
        stub, request = AdminServiceStub(client._channels[0]), ProfileRequest(seconds=seconds)
        try:
            response: ProfileResponse = stub.Profile(request, metadata=client._metadata)
            return response
        except grpc.RpcError as error:
            raise error_from_call(error, address) from None
