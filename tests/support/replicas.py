"""Helpers that run routers, schedulers and workers as separate commands."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import grpc

from nanoserve.protos.inference_pb2_grpc import InferenceServiceStub
from tests.support.servers import ADMIN_KEY, Service, status_of, wait_for

# With these variables, services notice a failure within seconds.
QUICK = {"NANOSERVE_HEARTBEAT_TIMEOUT": "2"}


class Replica(NamedTuple):
    """A running scheduler, its worker, and the variables that hold their addresses."""

    env: dict
    scheduler: Service
    worker: Service


class Replicas(ExitStack):
    """Each call starts a scheduler and its worker. All of them stop when this is closed."""

    def __init__(self, model, folders):
        super().__init__()
        self._model = model
        self._folders = folders

    def __call__(self, *worker_flags, model=None, env=None, scheduler_env=None):
        env = env or self.addresses()
        worker = self.worker(env, *worker_flags, model=model)
        scheduler = self.enter_context(Service("scheduler", env=env | (scheduler_env or {})))
        return Replica(env, scheduler, worker)

    def addresses(self):
        folder = self._folders.mktemp("r")
        return QUICK | {
            f"NANOSERVE_{n}_ADDRESS": f"unix:{folder}/{n}" for n in ("SCHEDULER", "PLAN")
        }

    def worker(self, env, *flags, model=None):
        flags = "--max-seq-len", 8192, "--num-threads", 1, *flags
        return self.enter_context(Service("worker", model or self._model, *flags, env=env))


@contextmanager
def router_for(model, *schedulers, flags=(), env=None):
    addresses = ",".join(each["NANOSERVE_SCHEDULER_ADDRESS"] for each in schedulers)
    flags = "--grpc-port", 0, "--admin-key", ADMIN_KEY, "--scheduler-address", addresses, *flags
    with Service("router", model, *flags, env=QUICK | (env or {})) as router:
        router.address, http = router.wait_for_log(r"ready on gRPC (\S+) and HTTP (\S+)").groups()
        router.http = f"http://{http}"
        with grpc.insecure_channel(router.address) as router.channel:
            router.stub = InferenceServiceStub(router.channel)
            yield router


def wait_for_links(router):
    wait_for(lambda: all(each.HasField("load") for each in status_of(router).schedulers))
