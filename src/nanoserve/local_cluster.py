"""Services on this machine, joined by Unix sockets in a folder that only this user can open."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from nanoserve.common.config.settings import Settings
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.supervisor import Child, Supervisor
from nanoserve.worker.loading.model_files import Checkpoint
from nanoserve.worker.models.compatibility import check_combination
from nanoserve.worker.models.registry import load_config


@contextmanager
def local_workers(settings: Settings) -> Iterator[tuple[Supervisor, Settings]]:
    """Starts the workers, and gives the settings with which the other services find them."""
    # Here, a download shows one progress bar, and a bad model is refused at once.
    checkpoint = Checkpoint(settings.model, settings.revision)
    settings = replace(settings, revision=checkpoint.commit)  # also for services that restart
    check_combination(settings, checkpoint, load_config(checkpoint))
    checkpoint.text_file_states()
    if settings.load_format != "dummy":
        checkpoint.weight_files()
        if settings.draft_model:
            Checkpoint(settings.draft_model).weight_files()
    with (
        tempfile.TemporaryDirectory(prefix="nanoserve-") as folder,
        Supervisor(folder) as supervisor,
    ):
        addresses = f"unix:{folder}/scheduler", f"unix:{folder}/plans"
        settings = replace(settings, scheduler_address=addresses[0], plan_address=addresses[1])
        for rank in range(settings.num_ranks):
            supervisor.start("worker", replace(settings, rank=rank))
        yield supervisor, settings


@contextmanager
def local_cluster(
    settings: Settings, is_private: bool = False
) -> Iterator[tuple[Supervisor, Child]]:
    """Gives the router, once every service is ready. From then on, what fails is restarted.

    A private cluster's router opens no port: it too listens in the private folder.
    """
    GuardedPolicy(settings.scheduling_policy)  # a bad one is refused before any weights load
    with local_workers(settings) as (supervisor, settings):
        if is_private:
            settings = replace(settings, host=f"unix:{supervisor.private_folder}/router")
        supervisor.start("scheduler", settings)
        router = supervisor.start("router", settings)
        while not router.addresses:
            supervisor.watch()
        supervisor.restarts = True
        yield supervisor, router
