"""The entry point: runs a command, and turns a known fault into one line."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from pkgutil import resolve_name

from nanoserve.cli.parser import SERVICES, build_parser, given_settings
from nanoserve.common.cluster.heartbeat import Heartbeat
from nanoserve.common.config.settings import VARIABLES, Settings
from nanoserve.common.config.variables import misspelt_variables
from nanoserve.common.errors import NanoserveError, Reason
from nanoserve.common.telemetry.logs import set_up_logs

# Imported on use: clients need gRPC, and quantize needs torch.
_COMMANDS = {
    "generate": "talk:talk",
    "chat": "talk:talk",
    "profile": "profile:run_profile",
    "batch": "batch:run_batch",
    "bench": "bench:run_bench",
    "quantize": "quantize:run_quantize",
}

log = logging.getLogger("nanoserve")


def main(argv: Sequence[str] | None = None) -> int:
    set_up_logs()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # it would repeat our errors, at length
    # A container's first process gets no default handler, and `finally` blocks must run.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's `&` has it ignored
    try:
        arguments = build_parser().parse_args(argv)
        if arguments.command in SERVICES:  # first, so that a bad setting is logged in that format
            set_up_logs(
                arguments.log_format or os.environ.get("NANOSERVE_LOG_FORMAT"), arguments.command
            )
        _check_variables(arguments)
        _run(arguments)
        return 0
    except NanoserveError as error:
        log.error("error: %s", error)
        return 2 if error.reason is Reason.INVALID_SETTING else 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # as in `nanoserve generate ... | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE


def _check_variables(arguments: argparse.Namespace) -> None:
    """A server does not start with a misspelt variable, which may have been meant to protect it."""
    if getattr(arguments, "heartbeat_fd", None) is not None:
        return  # its parent has looked
    for message in misspelt_variables(os.environ, VARIABLES):
        if arguments.command in SERVICES:
            raise NanoserveError(Reason.INVALID_SETTING, f"the variable {message}")
        log.warning("ignoring a variable: %s", message)


def _run(arguments: argparse.Namespace) -> None:
    command = arguments.command
    if command in _COMMANDS:
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # it is unfinished
        resolve_name(f"nanoserve.cli.{_COMMANDS[command]}")(arguments)
        return
    from nanoserve.cli import services  # like the other commands, only when it is needed

    settings = Settings.resolve(command, given_settings(arguments, command))
    if command == "serve":
        services.serve(settings)
    elif arguments.heartbeat_fd is None:
        services.supervise(command, settings)
    else:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the parent decides what a hang-up means
        heartbeat = Heartbeat(arguments.heartbeat_fd, settings, arguments.private_folder)
        # An orderly exit would wait for threads that libraries have left running.
        os._exit(services.run_as_child(command, settings, heartbeat))
