"""Runs the Dockerfile's steps and compose.yaml's commands, with namespaces as containers."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest

from nanoserve.cli.parser import build_parser
from nanoserve.cli.setting_flags import service_values
from nanoserve.common.config.settings import Settings
from nanoserve.common.config.several_models import settings_of_each_model
from tests.support.hosts import Network
from tests.support.images import Images, stages, variables
from tests.support.local import ROOT, run
from tests.support.pooling_models import save_encoder
from tests.support.servers import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

# The default context of the test model is too long to reserve, and the two cores are shared.
SMALL = {"NANOSERVE_MAX_SEQ_LEN": "4096", "NANOSERVE_NUM_THREADS": "1", "NANOSERVE_HTTP_PORT": ""}


def services_of(*overrides, profile="", **variables):
    files = [f"--file={name}" for name in ("compose.yaml", *overrides)]
    env = {"PATH": os.environ["PATH"], "COMPOSE_PROFILES": profile, **variables}
    config = run("docker-compose", *files, "config", "--format=json", cwd=ROOT, env=env)
    return json.loads(config)["services"]


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    return Images(tmp_path_factory.mktemp("images"))


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network


def up(network, images, services, key_volume, small=SMALL):
    """Acts as `docker compose up`. Returns the hosts, each with its `service`, once healthy."""
    hosts = {}
    built = {name: images[each["build"]["target"]] for name, each in services.items()}
    for name, service in services.items():
        host = hosts[name] = network.add_host(name)
        given = {key: value for key, value in service["environment"].items() if value is not None}
        key_file = Path(given["NANOSERVE_CLUSTER_KEY_FILE"])
        assert ("cluster-key", str(key_file.parent)) in mounts_of(service)
        given["NANOSERVE_CLUSTER_KEY_FILE"] = str(key_volume / key_file.name)
        command = *json.loads(built[name].settings["ENTRYPOINT"]), *service["command"]
        host.service = host.start(*command, env=built[name].env | small | given)
    for name in services:
        wait_for(lambda name=name: is_healthy(hosts[name], built[name], services[name]), 120)
    return hosts


def mounts_of(service):
    return [(each["source"], each["target"]) for each in service["volumes"]]


def is_healthy(host, image, service):
    assert host.service.process.poll() is None, host.service.log
    kind, *command = service["healthcheck"]["test"]
    assert kind == "CMD"
    return host.run(*command, env=image.env).returncode == 0


def test_hadolint():
    assert run(Path(sys.executable).with_name("hadolint"), "Dockerfile", cwd=ROOT) == ""


def test_no_image_runs_as_root_and_only_the_workers_has_torch(images):
    for name in "service", "worker", "gpu-worker":
        assert stages()[name][1][-1] == ("USER", "1000")
    for name, has_torch in ("service", False), ("worker", True):
        python = images[name].folder / "venv/bin/python"
        assert (subprocess.run([python, "-c", "import torch"]).returncode == 0) == has_torch


@pytest.mark.parametrize("override", [(), ["compose.tp2.yaml"], ["compose.gpu.yaml"]])
def test_only_the_router_is_published_and_only_on_loopback(override):
    services = services_of(*override)
    assert [name for name, each in services.items() if "ports" in each] == ["router"]
    for name, service in services_of(*override, profile="monitoring").items():
        assert service["restart"] == "unless-stopped"
        assert {port["host_ip"] for port in service.get("ports", ())} <= {"127.0.0.1"}
        assert name in services or Path(service["volumes"][0]["source"]).is_dir()


@pytest.mark.parametrize("override", [(), ["compose.tp2.yaml"], ["compose.gpu.yaml"]])
def test_each_service_gets_only_its_own_secrets_and_none_trusts_the_network(override):
    names = "NANOSERVE_API_KEY", "NANOSERVE_API_KEYS", "NANOSERVE_ADMIN_KEY", "HF_TOKEN"
    services = services_of(*override, **dict.fromkeys(names, "a-secret"))
    given = {name: each["environment"] for name, each in services.items()}
    secrets = {name: {k for k, v in env.items() if v == "a-secret"} for name, env in given.items()}
    assert secrets == {"router": set(names[:3]), "scheduler": set(), "worker": {"HF_TOKEN"}}
    assert not any("NANOSERVE_TRUST_NETWORK" in env for env in given.values())
    assert ("models", "/models") in mounts_of(services["worker"])
    made_for_the_user = next(rest for _, rest in stages()["base"][1] if "install -d" in rest)
    assert dict(mounts_of(services["scheduler"]))["cluster-key"] in made_for_the_user.split()


def test_the_rag_override_keeps_the_chat_models_settings_and_the_secrets_where_they_belong():
    names = "NANOSERVE_API_KEYS", "NANOSERVE_MODEL_IMPL", "HF_TOKEN"
    services = services_of("compose.gpu.yaml", "compose.rag.yaml", **dict.fromkeys(names, "set"))
    assert [name for name, each in services.items() if "ports" in each] == ["router"]
    arguments = build_parser().parse_args(services["router"]["command"])
    environ = {name: value for name, value in services["router"]["environment"].items() if value}
    environ["NANOSERVE_API_KEYS"] = "a-long-key"
    router = Settings(**service_values(arguments, environ))
    models = settings_of_each_model(router, "router")
    for prefix, model in zip(("", "embedding-", "rerank-"), models, strict=True):
        scheduler = services[f"{prefix}scheduler"]["environment"]
        worker = services[f"{prefix}worker"]["environment"]
        assert model.model == worker["NANOSERVE_MODEL"]
        assert model.scheduler_address == scheduler["NANOSERVE_SCHEDULER_ADDRESS"]
        assert "set" not in scheduler.values()
        if prefix:
            assert [name for name, value in worker.items() if value == "set"] == ["HF_TOKEN"]
            assert "NANOSERVE_DEVICE" not in worker


def test_the_teams_override_mounts_the_keys_folder_and_gives_prometheus_the_metrics_key(tmp_path):
    variables = {"KEYS_DIR": str(tmp_path), "NANOSERVE_METRICS_KEY": "a-secret"}
    services = services_of("compose.teams.yaml", profile="monitoring", **variables)
    router = services["router"]
    keys_folder = str(Path(router["environment"]["NANOSERVE_KEYS_FILE"]).parent)
    assert {(str(tmp_path), keys_folder), ("cluster-key", "/cluster-key")} <= set(mounts_of(router))
    assert [name for name, each in services.items() if "a-secret" in str(each)] == ["router"]
    prometheus = services["prometheus"]
    config = ROOT / "deploy/prometheus" / Path(prometheus["command"][0]).name
    assert f"/run/secrets/{prometheus['secrets'][0]['source']}" in config.read_text()


def test_the_gpu_override_gives_one_container_all_the_ranks():
    worker = services_of("compose.gpu.yaml", GPUS="4")["worker"]
    arguments = build_parser().parse_args(worker["command"])
    settings = Settings(**service_values(arguments, worker["environment"]))
    [devices] = worker["deploy"]["resources"]["reservations"]["devices"]
    assert (settings.device, settings.node_rank, settings.num_local_ranks) == ("cuda", 0, 4)
    assert (devices["count"], worker["build"]["target"]) == (4, "gpu-worker")
    volumes = {each["target"]: each["type"] for each in worker["volumes"]}
    assert volumes[variables("gpu-worker")["TRITON_CACHE_DIR"]] == "volume"


def test_streams_outlast_a_cut_link_and_the_dashboard_shows_it(
    network, images, endless_model, tmp_path
):
    services = services_of(MODEL=endless_model)
    hosts = up(network, images, services, tmp_path)
    stranger = network.add_host("stranger").start(
        *("nanoserve", "router", endless_model, "--scheduler-address=scheduler:50052"),
        env=images["service"].env | {"NANOSERVE_HEARTBEAT_TIMEOUT": "1"},
    )
    stranger.wait_for_log("cannot reach the scheduler")
    monitor = network.add_host("prometheus")
    config = ROOT / "deploy/prometheus/prometheus.yml"
    monitor.start("prometheus", f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/tsdb")

    def query(expression):
        expression = re.sub(r"\$__(rate_interval|range)", "5m", expression)
        parameters = urlencode({"query": expression.replace("$model", ".*")})
        reply = monitor.get(9090, f"/api/v1/query?{parameters}")
        results = json.loads(reply)["data"]["result"] if reply else []
        return [value for each in results if math.isfinite(value := float(each["value"][1]))]

    wait_for(lambda: query("nanoserve_requests_total"))
    with network.streams("router:50051", count=2), network.cut(hosts["scheduler"]):
        hosts["router"].service.wait_for_log("lost the scheduler")
        hosts["worker"].service.wait_for_log("will join again")
        for name in "router", "worker":
            image = images[services[name]["build"]["target"]]
            wait_for(lambda n=name, image=image: not is_healthy(hosts[n], image, services[n]))

    assert wait_for(lambda: query('nanoserve_recoveries_total{cause="lost"} > 0'))
    assert wait_for(lambda: query("nanoserve:requests_in_engines:sum"))
    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/nanoserve.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for expression in queries:  # the GPU's panel is checked on the CPU's series
        assert wait_for(lambda e=expression: query(e.replace("cuda", "cpu")), 20)
    for host in hosts.values():
        assert all(
            json.loads(line)["service"] == host.name for line in host.service.log.splitlines()
        )


def test_two_ranks_share_memory_and_talk_only_on_loopback(network, images, endless_model, tmp_path):
    hosts = up(network, images, services_of("compose.tp2.yaml", MODEL=endless_model), tmp_path)
    ranks = hosts["worker"].service.process.children()
    with network.streams("router:50051", count=1):
        assert ["/dev/shm/nanoserve-" in str(each.memory_maps()) for each in ranks] == [True] * 2
    listening = hosts["worker"].run("ss", "--no-header", "--listening", "--tcp", "--numeric").stdout
    addresses = {line.split()[3] for line in listening.splitlines()} - {"0.0.0.0:8001"}
    assert {address.rpartition(":")[0] for address in addresses} == {"127.0.0.1"}


def test_three_models_answer_at_one_address_and_a_stream_outlasts_anothers_end(
    network, images, endless_model, tmp_path
):
    embedder = save_encoder(tmp_path / "embedder")
    reranker = save_encoder(tmp_path / "reranker", head="ForSequenceClassification")
    models = {"MODEL": endless_model, "EMBEDDING_MODEL": embedder, "RERANK_MODEL": reranker}
    services = services_of("compose.rag.yaml", **models)
    services["worker"]["environment"]["NANOSERVE_MAX_SEQ_LEN"] = "4096"
    hosts = up(network, images, services, tmp_path, SMALL | {"NANOSERVE_MAX_SEQ_LEN": ""})
    router = hosts["router"]

    def num_ready():
        return router.metrics()['nanoserve_replicas{state="ready"}']

    def answer(path, **body):
        return json.loads(router.get(8000, path, json.dumps(body)))

    wait_for(lambda: num_ready() == 3)
    assert answer("/v1/embeddings", input="hi")["model"] == embedder
    with network.streams("router:50051", count=1):
        for name in "embedding-worker", "embedding-scheduler":
            hosts[name].service.process.kill()
        wait_for(lambda: num_ready() == 2)
        assert is_healthy(router, images["service"], services["router"])
        assert len(answer("/v1/rerank", query="hi", documents=["a", "b"])["results"]) == 2
    assert router.metrics()["nanoserve_recoveries_total"] == 0
