"""Connects a command to its server: a running one, or a private one started for the command."""

import argparse
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import grpc

from nanoserve.cli.parser import DEFAULT_SERVER
from nanoserve.cli.setting_flags import flag_name, given_keywords
from nanoserve.client import Client
from nanoserve.common.config.settings import CLIENT_KEY_VARIABLE, Settings
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.local_cluster import local_cluster
from nanoserve.protos.admin_pb2 import ProfileRequest, ProfileResponse
from nanoserve.protos.admin_pb2_grpc import AdminServiceStub

# These are both flags and keyword arguments of a client.
TLS_OPTIONS = "tls", "tls_ca", "tls_cert", "tls_key"


def remote_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    """The values of the given flags that describe a running server."""
    names = "api_key", *TLS_OPTIONS, "server"
    return {name: getattr(arguments, name) for name in names if getattr(arguments, name)}


@contextmanager
def client_options(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """Gives the keyword arguments for a Client or an AsyncClient.

    If the command has a setting such as --model, a private server runs until the block ends.
    """
    remote = remote_flags(arguments)
    model_settings = given_keywords(arguments)
    if not model_settings:
        addresses = remote.pop("server", DEFAULT_SERVER).split(",")
        yield {"addresses": addresses, "api_key": os.environ.get(CLIENT_KEY_VARIABLE), **remote}
        return
    if remote:
        local_flag = flag_name(next(iter(model_settings)))
        remote_flag = flag_name(next(iter(remote)))
        message = f"{local_flag} is for running a model here, so it cannot go with {remote_flag}"
        raise NanoserveError(Reason.INVALID_SETTING, message)
    with _private_server(Settings.resolve("llm", model_settings)) as address:
        yield {"addresses": address}


@contextmanager
def _private_server(settings: Settings) -> Iterator[str]:
    """Gives the server's address. With --profile, it prints the server's profile at the end."""
    admin_key = secrets.token_hex()
    settings = replace(settings, admin_key=admin_key)
    with local_cluster(settings, is_private=True) as (supervisor, [router]), supervisor.watching():
        assert router.addresses is not None
        address = router.addresses["gRPC"]
        yield address
        if settings.profile:
            print(fetch_profile(address, admin_key, seconds=0).report, file=sys.stderr)


def fetch_profile(
    address: str, admin_key: str | None, seconds: float, model: str = "", **tls_options: Any
) -> ProfileResponse:
    # Client has no admin methods, so this borrows its channel and its headers.
    with Client(address, api_key=admin_key, **tls_options) as client:
        stub = AdminServiceStub(client._channels[0])
        request = ProfileRequest(seconds=seconds, model=model)
        try:
            response: ProfileResponse = stub.Profile(request, metadata=client._metadata)
        except grpc.RpcError as error:
            raise client._error_of(error, address) from None
    return response
