"""`nanoserve profile`: asks a running server where it spends its time."""

import argparse
import os

from nanoserve.cli.connection import TLS_OPTIONS, fetch_profile
from nanoserve.cli.output_files import check_writable, reporting_file_errors
from nanoserve.common.errors import NanoserveError, Reason


def run_profile(arguments: argparse.Namespace) -> None:
    if "," in arguments.server:
        raise NanoserveError(Reason.INVALID_SETTING, "--server must name one router")
    if arguments.output:
        check_writable(arguments.output)
    admin_key = arguments.admin_key or os.environ.get("NANOSERVE_ADMIN_KEY")
    tls_options = {name: getattr(arguments, name) for name in TLS_OPTIONS}
    response = fetch_profile(
        arguments.server, admin_key, arguments.seconds, arguments.name, **tls_options
    )
    print(response.report, flush=True)
    if arguments.output:
        with reporting_file_errors():
            arguments.output.write_text(response.timeline)
