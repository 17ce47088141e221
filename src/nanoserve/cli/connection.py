"""The server that a command talks to: one that is named, or one started for the command."""

import argparse
import os
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nanoserve.cli.parser import DEFAULT_SERVER, given_settings
from nanoserve.cli.profile import TLS_OPTIONS, fetch_profile
from nanoserve.common.config.settings import CLIENT_KEY_VARIABLE, Settings
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.local_cluster import local_cluster


@contextmanager
def client_options(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    names = "api_key", *TLS_OPTIONS
    options = {name: getattr(arguments, name) for name in names if getattr(arguments, name)}
    if not (given := given_settings(arguments, "llm")):
        options.setdefault("api_key", os.environ.get(CLIENT_KEY_VARIABLE))
        yield options | {"addresses": (arguments.server or DEFAULT_SERVER).split(",")}
        return
    if arguments.server or options:
        here, there = next(iter(given)), next(iter(options), "server")
        message = f"--{here} is for running a model here, so it cannot go with --{there}"
        raise NanoserveError(Reason.INVALID_SETTING, message.replace("_", "-"))
    key = secrets.token_hex()
    settings = replace(Settings.resolve("llm", given), admin_key=key)
    with local_cluster(settings, is_private=True) as (supervisor, router), supervisor.watching():
        yield {"addresses": (address := (router.addresses or {})["gRPC"])}
        if settings.profile:
            print(fetch_profile(address, key, seconds=0).report, file=sys.stderr)
