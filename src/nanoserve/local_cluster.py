"""Services on this machine, joined by Unix sockets in a folder that only this user can open."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from nanoserve.common.config.settings import Settings
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.supervisor import Child, Supervisor
from nanoserve.worker.loading.formats import open_checkpoint
from nanoserve.worker.models.compatibility import naming_the_draft_model
from nanoserve.worker.models.registry import check_supported


def _download(settings: Settings) -> Settings:
    """Fetches the model for the workers, and returns settings that are pinned to its commit.

    Here a download shows one progress bar, and has no deadline. The pin keeps a worker that
    restarts on the same files, even if the hub's branch has moved.
    """
    checkpoint = open_checkpoint(settings.model, settings.revision, settings.load_format)
    check_supported(checkpoint)
    if checkpoint.files.is_on_hub:
        checkpoint.download()
    if settings.draft_model:
        with naming_the_draft_model():
            draft = open_checkpoint(settings.draft_model, load_format=settings.load_format)
            check_supported(draft)
            if draft.files.is_on_hub:
                draft.download()
    return replace(settings, revision=checkpoint.files.source.commit or None)


@contextmanager
def local_workers(settings: Settings) -> Iterator[tuple[Supervisor, Settings]]:
    """Starts the workers, and gives the settings with which the other services find them."""
    settings = _download(settings)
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
