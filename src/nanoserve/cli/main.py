"""The entry point: runs a command, and prints a known error as one line.

This module and the parser import only the standard library, so that `--help` always works.
"""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from nanoserve.cli.parser import SERVICES, build_parser
from nanoserve.cli.setting_flags import service_values
from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.config.setting_checks import misspelt_variables
from nanoserve.common.config.settings import VARIABLES, Settings
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.common.telemetry.logs import set_up_logs

# The commands that are not services. Each is imported only when it runs, because clients need gRPC
# and quantize needs torch.
_COMMANDS = {
    "generate": "nanoserve.cli.talk:run_generate",
    "chat": "nanoserve.cli.talk:run_chat",
    "profile": "nanoserve.cli.profile:run_profile",
    "batch": "nanoserve.cli.batch.command:run_batch",
    "bench": "nanoserve.cli.bench:run_bench",
    "quantize": "nanoserve.cli.quantize:run_quantize",
}

log = logging.getLogger("nanoserve")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns the exit status: 2 for a bad setting, 1 for another error, 128 + N for signal N."""
    set_up_logs()
    # gRPC's own log would repeat our errors, at length.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # A container's first process has no default handler for SIGTERM, and `finally` blocks must run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    # A shell script starts its background jobs with SIGINT ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        arguments = build_parser().parse_args(argv)
        if arguments.command in SERVICES:
            _run_service(arguments)
        else:
            _run_command(arguments)
        return 0
    except NanoserveError as error:
        log.error("error: %s", error)
        return 2 if error.reason is Reason.INVALID_SETTING else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `nanoserve generate ... | head`
        # Python flushes standard output at exit, which would raise again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _run_command(arguments: argparse.Namespace) -> None:
    for message in misspelt_variables(os.environ, VARIABLES):
        log.warning("ignoring a variable: %s", message)
    # SIGTERM is how a service normally ends, but it leaves a command's work unfinished.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    run = resolve_name(_COMMANDS[arguments.command])
    run(arguments)


def _run_service(arguments: argparse.Namespace) -> None:
    command = arguments.command
    # Set the log format first, so that an error in a setting is logged in that format.
    log_format = arguments.log_format or os.environ.get("NANOSERVE_LOG_FORMAT")
    log_model = getattr(arguments, "log_model", None)
    set_up_logs(log_format, command, log_model)
    is_child = getattr(arguments, "heartbeat_fd", None) is not None
    if not is_child:  # a child's parent has checked the variables already
        _reject_misspelt_variables()
    from nanoserve.cli import services

    values = service_values(arguments)
    settings = Settings(**values)
    set_up_logs(settings.log_format, command, log_model)  # a config file may have set it
    if is_child:
        # The parent decides what a hang-up means.
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        heartbeat = Heartbeat(arguments.heartbeat_fd, settings, arguments.private_folder)
        status = services.run_as_child(command, settings, heartbeat, arguments.router_index)
        # A normal exit would wait for threads that libraries have left running.
        os._exit(status)
    elif command == "serve":
        # A second server on this machine needs only an HTTP port of its own, as with vLLM.
        has_only_http_port = "http_port" in values and "grpc_port" not in values
        services.serve(settings, may_move_grpc=has_only_http_port)
    else:
        services.supervise(command, settings)


def _reject_misspelt_variables() -> None:
    """A server must not ignore a misspelt variable, which may have been meant to protect it."""
    messages = misspelt_variables(os.environ, VARIABLES)
    if messages:
        raise NanoserveError(Reason.INVALID_SETTING, f"the variable {messages[0]}")
