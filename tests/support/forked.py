"""A real cluster whose services start in milliseconds, because they are forks of one process.

That process has already imported torch and transformers, which is most of a worker's start.
"""

import multiprocessing
import os
import signal
import socket
import subprocess
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

from nanoserve import Client, supervisor
from nanoserve.cli.main import main
from nanoserve.common.config.settings import Settings
from nanoserve.local_cluster import local_cluster
from nanoserve.worker.model_runner import ModelRunner

_FORK_SERVER = multiprocessing.get_context("forkserver")
_FORK_SERVER.set_forkserver_preload(
    [
        "pytest",  # each fork imports the main script again
        "nanoserve.cli.services",
        "nanoserve.router.service",
        "nanoserve.scheduler_svc.server.service",
        "nanoserve.worker.server.service",
        "transformers.models.llama.configuration_llama",
        "transformers.tokenization_utils_tokenizers",
    ]
)


class Crash:
    """Kills the worker of one rank as it begins a step, once. `has_happened` tells afterwards."""

    def __init__(self, folder, rank, step):
        self._marker = folder / "crashed"  # it outlives the worker
        self._rank = rank
        self._step = step

    @property
    def has_happened(self):
        return self._marker.exists()

    def install(self):
        launch = ModelRunner.launch

        def launch_or_die(runner, plan):
            is_due = (runner._group.rank, plan.step) == (self._rank, self._step)
            if is_due and not self.has_happened:
                self._marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return launch(runner, plan)

        ModelRunner.launch = launch_or_die


@contextmanager
def forked_cluster(model, crash, **settings):
    """Gives a client of a router, a scheduler and its workers. A lost service is restarted."""
    resolved = Settings.resolve("llm", {"model": model, **settings})
    forking = SimpleNamespace(Popen=partial(_Fork, crash), DEVNULL=subprocess.DEVNULL)
    with (
        patch.object(supervisor, "subprocess", forking),
        local_cluster(resolved, is_private=True) as (parent, [router]),
        parent.watching(),
        Client(router.addresses["gRPC"]) as client,
    ):
        yield client


class _Fork:
    """The part of Popen that the supervisor uses."""

    def __init__(self, crash, command, env, pass_fds, **_):
        arguments = command[command.index("nanoserve") + 1 : command.index("--heartbeat-fd")]
        with socket.socket(fileno=os.dup(pass_fds[0])) as heartbeat:
            self._process = _FORK_SERVER.Process(
                target=_run_service, args=(arguments, env, heartbeat, crash)
            )
            self._process.start()

    def kill(self):
        self._process.kill()

    def wait(self):
        self._process.join()
        return self._process.exitcode


def _run_service(arguments, env, heartbeat, crash):
    os.environ.clear()
    os.environ.update(env)
    crash.install()
    main([*arguments, "--heartbeat-fd", str(heartbeat.detach())])
