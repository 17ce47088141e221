"""Runs the services on this machine, connected by Unix sockets in a private folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from nanoserve.common.config.settings import Settings
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.supervisor import ChildService, Supervisor
from nanoserve.worker.loading.checkpoint import Checkpoint
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.compatibility import naming_the_draft_model
from nanoserve.worker.models.registry import check_supported


def _download(settings: Settings) -> Settings:
    """Fetches the model for the workers, and returns settings that are pinned to its commit.

    Here a download shows one progress bar, and has no deadline. The pin keeps a worker that
    restarts on the same files, even if the hub's branch has moved.
    """
    checkpoint = open_checkpoint(settings.model, settings.revision, settings.load_format)
    _check_and_download(checkpoint, settings.model_impl)
    if settings.draft_model:
        with naming_the_draft_model():
            draft = open_checkpoint(settings.draft_model, load_format=settings.load_format)
            _check_and_download(draft, "auto")
    return replace(settings, revision=checkpoint.files.source.commit or None)


def _check_and_download(checkpoint: Checkpoint, model_impl: str) -> None:
    check_supported(checkpoint, model_impl)
    if checkpoint.files.is_on_hub:
        checkpoint.download()


@contextmanager
def local_workers(settings: Settings) -> Iterator[tuple[Supervisor, Settings]]:
    """Starts the workers, and gives the settings with which the other services find them."""
    settings = _download(settings)
    with (
        tempfile.TemporaryDirectory(prefix="nanoserve-") as folder,
        Supervisor(folder) as supervisor,
    ):
        settings = replace(
            settings,
            scheduler_address=f"unix:{folder}/scheduler",
            plan_address=f"unix:{folder}/plans",
        )
        for rank in range(settings.num_ranks):
            supervisor.start("worker", replace(settings, rank=rank))
        yield supervisor, settings


@contextmanager
def local_cluster(
    settings: Settings, is_private: bool = False
) -> Iterator[tuple[Supervisor, ChildService]]:
    """Starts all the services, and gives the supervisor and the router once they are ready.

    A service that fails before then raises an error, and one that fails later is restarted. With
    `is_private`, the router opens no port, and listens on a socket that only this user can open.
    """
    # Reject a bad policy before any weights load.
    GuardedPolicy(settings.scheduling_policy)
    with local_workers(settings) as (supervisor, settings):
        if is_private:
            settings = replace(settings, host=f"unix:{supervisor.private_folder}/router")
        supervisor.start("scheduler", settings)
        router = supervisor.start("router", settings)
        while not router.addresses:
            supervisor.watch()
        supervisor.restarts_children = True
        yield supervisor, router
