"""Runs the services on this machine, connected by Unix sockets in a private folder."""

import shlex
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from nanoserve.common.config import adapter_files
from nanoserve.common.config.files import find_path
from nanoserve.common.config.settings import Settings
from nanoserve.common.config.several_models import (
    naming_the_model,
    settings_for_router,
    settings_of_each_model,
)
from nanoserve.common.errors import NanoserveError, quote
from nanoserve.scheduler_svc.policy.guard import GuardedPolicy
from nanoserve.shared_ports import reserving_ports
from nanoserve.supervisor import ChildService, Supervisor
from nanoserve.worker.loading.checkpoint import Checkpoint
from nanoserve.worker.loading.formats import open_checkpoint, open_served_checkpoint
from nanoserve.worker.loading.model_files import ModelFiles
from nanoserve.worker.models.compatibility import naming_the_draft_model
from nanoserve.worker.models.registry import check_supported


def _download(settings: Settings) -> Settings:
    """Fetches the model for the workers, and returns settings that are pinned to its commit.

    Here a download shows one progress bar, and has no deadline. The pin keeps a worker that
    restarts on the same files, even if the hub's branch has moved.
    """
    checkpoint = open_served_checkpoint(settings)
    _check_and_download(checkpoint, settings.model_impl)
    if settings.draft_model:
        with naming_the_draft_model():
            draft = open_checkpoint(settings.draft_model, load_format=settings.load_format)
            _check_and_download(draft, "auto")
    if checkpoint.tokenizer_files:
        commit = checkpoint.tokenizer_files.source.commit
        settings = replace(settings, tokenizer_revision=commit or None)
    return replace(
        settings,
        revision=checkpoint.files.source.commit or None,
        lora_modules=_download_adapters(settings.adapter_paths),
    )


def _download_adapters(paths: Mapping[str, str]) -> str | None:
    """Returns `lora_modules` with a local folder for each adapter, because routers read them."""
    words = []
    for name, path in paths.items():
        if not find_path(path):
            try:
                files = ModelFiles(path)
                files.require(adapter_files.CONFIG)
                path = str(files.require(adapter_files.WEIGHTS).parent)
            except NanoserveError as error:
                raise error.reworded(f"in lora_modules, {quote(name)}: {error}") from None
        words.append(f"{name}={path}")
    return shlex.join(words) or None


def _check_and_download(checkpoint: Checkpoint, model_impl: str) -> None:
    check_supported(checkpoint, model_impl)
    if checkpoint.files.is_on_hub or checkpoint.tokenizer_files:
        checkpoint.download()


@contextmanager
def local_workers(settings: Settings) -> Iterator[tuple[Supervisor, Settings]]:
    """Starts the workers, and gives the settings with which their scheduler finds them."""
    settings = _download(settings)
    with _private_supervisor() as supervisor:
        settings = _with_sockets(settings, supervisor, index=0)
        _start_workers(supervisor, settings)
        yield supervisor, settings


@contextmanager
def local_cluster(
    settings: Settings, is_private: bool = False
) -> Iterator[tuple[Supervisor, list[ChildService]]]:
    """Starts all the services, and gives the supervisor and the routers once all is ready.

    A service that fails before then raises an error, and one that fails later is restarted. With
    `is_private`, the router opens no port, and listens on a socket that only this user can open.
    """
    models = _check_and_download_all(settings_of_each_model(settings, "serve"))
    with _private_supervisor() as supervisor, ExitStack() as reservations:
        models = [_with_sockets(each, supervisor, index) for index, each in enumerate(models)]
        router_settings = replace(settings_for_router(settings, models), wait_for_all_models=True)
        indices: Sequence[int | None] = [None]
        if is_private:
            host = f"unix:{supervisor.private_folder}/router"
            router_settings = replace(router_settings, host=host)
        elif settings.num_routers > 1:
            router_settings = reservations.enter_context(reserving_ports(router_settings))
            indices = range(settings.num_routers)
        routers = [supervisor.start("router", router_settings, router_index=i) for i in indices]
        _start_models(supervisor, models)
        while not all(router.addresses for router in routers):
            supervisor.watch()
        supervisor.restarts_children = True
        yield supervisor, routers


def _check_and_download_all(models: Sequence[Settings]) -> list[Settings]:
    """Returns each model's pinned settings. A mistake in any is found before any weights load."""
    pinned = []
    for each in models:
        with naming_the_model(each.model_name if len(models) > 1 else None):
            GuardedPolicy(each.scheduling_policy)
            pinned.append(_download(each))
    return pinned


def _start_models(supervisor: Supervisor, models: Sequence[Settings]) -> None:
    """Starts each model's scheduler and workers, so that their KV caches fit together.

    Each model after the first has a share of the memory. The first model sizes its cache from the
    memory that is free, which on a GPU means all of it. So it loads once the others hold theirs.
    """
    first, *others = models
    first_name = first.model_name if others else None
    supervisor.start("scheduler", first, first_name)
    workers = []
    for each in others:
        supervisor.start("scheduler", each, each.model_name)
        share = each.kv_cache_share or 1 / len(models)
        workers += _start_workers(supervisor, replace(each, kv_cache_share=share), each.model_name)
    while not all(worker.is_ready for worker in workers):
        supervisor.watch()
    _start_workers(supervisor, first, first_name)


def _start_workers(
    supervisor: Supervisor, settings: Settings, model: str | None = None
) -> list[ChildService]:
    ranks = range(settings.num_ranks)
    return [supervisor.start("worker", replace(settings, rank=rank), model) for rank in ranks]


@contextmanager
def _private_supervisor() -> Iterator[Supervisor]:
    with (
        tempfile.TemporaryDirectory(prefix="nanoserve-") as folder,
        Supervisor(folder) as supervisor,
    ):
        yield supervisor


def _with_sockets(settings: Settings, supervisor: Supervisor, index: int) -> Settings:
    """Gives the model of that index its own addresses in the private folder."""
    folder = supervisor.private_folder
    # A socket's path has about 100 bytes at most, so the names are short.
    return replace(
        settings,
        scheduler_address=f"unix:{folder}/links-{index}",
        plan_address=f"unix:{folder}/plans-{index}",
    )
