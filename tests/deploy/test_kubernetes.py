"""Validates the manifests with a real API server, and runs their pods' commands in namespaces."""

import os
import re
from itertools import count

import pytest
import yaml

from tests.support.hosts import Network
from tests.support.images import variables
from tests.support.local import ROOT, run
from tests.support.servers import NANOSERVE, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

LAYOUTS = "single-node", "multi-node"
API_KEY = "key-of-alice"
SECRET = {"NANOSERVE_CLUSTER_KEY": "k" * 32, "NANOSERVE_API_KEYS": API_KEY}


def rendered(layout):
    text = run("kubectl", "kustomize", ROOT / "deploy/kubernetes" / layout)
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(text)}


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        yield network


def test_the_keys_file_component_mounts_a_whole_secret_where_the_router_looks(tmp_path):
    folder = os.path.relpath(ROOT / "deploy/kubernetes", tmp_path)
    parts = {"resources": [f"{folder}/single-node"], "components": [f"{folder}/keys-file"]}
    (tmp_path / "kustomization.yaml").write_text(yaml.dump(parts))
    pod = rendered(tmp_path)["Deployment", "nanoserve-router"]["spec"]["template"]["spec"]
    [router] = pod["containers"]
    environment = {each["name"]: each["value"] for each in router["env"]}
    assert environment == {"NANOSERVE_KEYS_FILE": "/keys/keys.yaml", "HF_TOKEN": ""}
    assert router["volumeMounts"] == [{"name": "keys", "mountPath": "/keys", "readOnly": True}]
    assert pod["volumes"] == [{"name": "keys", "secret": {"secretName": "nanoserve-keys"}}]


def as_built_in_kinds(objects):
    """Turns a LeaderWorkerSet, which the API server does not know, into a StatefulSet per role."""
    for (kind, _), each in objects.items():
        if kind != "LeaderWorkerSet":
            yield each
            continue
        for role in "leader", "worker":
            pod = each["spec"]["leaderWorkerTemplate"][f"{role}Template"]
            spec = {"selector": {"matchLabels": pod["metadata"]["labels"]}, "template": pod}
            yield {
                "apiVersion": "apps/v1",
                "kind": "StatefulSet",
                "metadata": {"name": role},
                "spec": spec,
            }


def test_an_api_server_takes_them_under_the_restricted_policy(network, tmp_path):
    host, key, tokens = network.add_host("api"), tmp_path / "key.pem", tmp_path / "tokens.csv"
    run("openssl", "genrsa", "-out", key, 2048)
    tokens.write_text("token,admin,1,system:masters\n")
    host.start("etcd", f"--data-dir={tmp_path}/etcd")
    server = host.start(
        "kube-apiserver",
        "--etcd-servers=http://127.0.0.1:2379",
        f"--advertise-address={host.address}",
        f"--cert-dir={tmp_path}",
        f"--token-auth-file={tokens}",
        "--service-account-issuer=https://api",
        f"--service-account-key-file={key}",
        f"--service-account-signing-key-file={key}",
    )
    access = "--server=https://127.0.0.1:6443", "--token=token", "--insecure-skip-tls-verify"

    def kubectl(*words, **options):
        return host.run("kubectl", *access, f"--cache-dir={tmp_path}/cache", *words, **options)

    def apply(objects):
        strict = "--dry-run=server", "--validate=strict", "--warnings-as-errors"
        return kubectl("apply", *strict, "-f", "-", input=yaml.safe_dump_all(objects))

    policy = "label", "namespace", "default", "pod-security.kubernetes.io/warn=restricted"
    wait_for(lambda: kubectl(*policy).returncode == 0, 120)
    for layout in LAYOUTS:
        result = apply(as_built_in_kinds(rendered(layout)))
        assert result.returncode == 0, result.stderr
    router = rendered(LAYOUTS[0])["Deployment", "nanoserve-router"]
    del router["spec"]["template"]["spec"]["securityContext"]
    assert "violate PodSecurity" in apply([router]).stderr
    assert "unknown field" in apply([router | {"specs": {}}]).stderr
    server.process.kill()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_selector_and_autoscaler_has_a_target(layout):
    objects = rendered(layout)
    templates = [
        each["spec"].get("template") for each in as_built_in_kinds(objects) if "spec" in each
    ]
    labels = [each["metadata"]["labels"].items() for each in templates if each]
    for (kind, _), each in objects.items():
        spec = each.get("spec", {})
        selector = spec.get("selector") or spec.get("podSelector") or {}
        assert any(selector.get("matchLabels", selector).items() <= own for own in labels)
        if kind == "HorizontalPodAutoscaler":
            assert (spec["scaleTargetRef"]["kind"], spec["scaleTargetRef"]["name"]) in objects


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gpu_workers_keep_tritons_cache_and_share_layers_only_within_a_node(layout):
    engines = [
        each for each in as_built_in_kinds(rendered(layout)) if "template" in each.get("spec", {})
    ]
    pods = [each["spec"]["template"]["spec"] for each in engines]
    workers = [each for pod in pods for each in pod["containers"] if each["name"] == "workers"]
    assert workers
    for container in workers:
        mounts = [each["mountPath"] for each in container["volumeMounts"]]
        assert variables("gpu-worker")["TRITON_CACHE_DIR"] in mounts
        gpus = container["resources"]["limits"]["nvidia.com/gpu"]
        assert f"--tensor-parallel-size={gpus}" in container["args"]


def secrets_of(container, secret):
    given = dict(secret) if any("secretRef" in each for each in container["envFrom"]) else {}
    for variable in container.get("env", ()):
        if variable.get("value") == "":
            given.pop(variable["name"], None)
            continue
        reference = variable["valueFrom"]["secretKeyRef"]
        if reference["key"] in secret or not reference.get("optional"):
            given[variable["name"]] = secret[reference["key"]]
    return given


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_container_gets_only_its_own_secrets(layout):
    secret = SECRET | {"HF_TOKEN": "token"}
    expected = {
        "router": set(SECRET),
        "scheduler": {"NANOSERVE_CLUSTER_KEY"},
        "workers": {"NANOSERVE_CLUSTER_KEY", "HF_TOKEN"},
    }
    pods = [each.get("spec", {}).get("template") for each in as_built_in_kinds(rendered(layout))]
    containers = [each for pod in filter(None, pods) for each in pod["spec"]["containers"]]
    assert {each["name"] for each in containers} == set(expected)
    for container in containers:
        assert set(secrets_of(container, secret)) == expected[container["name"]]


class Cluster:
    """Stands in for the kubelet and the Services: it starts, probes, lists and deletes pods."""

    def __init__(self, network, layout, model):
        self.objects = rendered(layout)
        self._network = network
        self._numbers = count()
        self._overrides = {
            "NANOSERVE_MODEL": model,
            "NANOSERVE_MAX_SEQ_LEN": "4096",
            "NANOSERVE_NUM_THREADS": "1",
            "NANOSERVE_HTTP_PORT": "",
        }
        self.secret = dict(SECRET)

    def template(self, name):
        return self.objects["Deployment", f"nanoserve-{name}"]["spec"]["template"]

    def start(self, template, *flags, **injected):
        pod = self._network.add_host(f"pod-{next(self._numbers)}")
        pod.template = template
        pod.containers = []
        for container in template["spec"]["containers"]:
            settings = self.objects["ConfigMap", container["envFrom"][0]["configMapRef"]["name"]]
            words = [re.sub(r"\$\((\w+)\)", lambda m: injected[m[1]], w) for w in container["args"]]
            words = [word.replace("=cuda", "=cpu") for word in words]
            env = settings["data"] | secrets_of(container, self.secret) | self._overrides
            pod.containers.append(pod.start(*NANOSERVE, *words, *flags, env=env))
        self._list(pod, is_ready=False)
        return pod

    def wait_until_ready(self, *pods):
        for pod in pods:
            for spec, container in zip(
                pod.template["spec"]["containers"], pod.containers, strict=True
            ):
                for probe in "startup", "readiness", "liveness":
                    self._wait_for_probe(pod, container, **spec[f"{probe}Probe"]["httpGet"])
            self._list(pod, is_ready=True)

    def delete(self, pod):
        """Skips the preStop pause, so that clients are also tested against a closed port."""
        for container in pod.containers:
            container.process.terminate()
        grace = pod.template["spec"].get("terminationGracePeriodSeconds", 30)
        for container in pod.containers:
            assert (container.process.wait(grace), "Traceback" in container.log) == (0, False)
        self._network.unlist(pod)

    def _wait_for_probe(self, pod, container, port, path):
        wait_for(lambda: pod.get(port, path) or container.process.poll() is not None, 120)
        assert container.process.poll() is None, container.log

    def _list(self, pod, is_ready):
        for (kind, name), each in self.objects.items():
            spec, labels = each.get("spec"), pod.template["metadata"]["labels"]
            is_selected = kind == "Service" and spec["selector"].items() <= labels.items()
            if is_selected and spec.get("publishNotReadyAddresses", False) != is_ready:
                self._network.list_under(name, pod)


def test_a_router_does_not_start_without_keys(network, endless_model):
    cluster = Cluster(network, "single-node", endless_model)
    del cluster.secret["NANOSERVE_API_KEYS"]
    [router] = cluster.start(cluster.template("router")).containers
    assert (router.process.wait(60), "no key is set" in router.log) == (2, True)


def test_a_rolling_restart_under_load_fails_no_stream(network, endless_model):
    cluster = Cluster(network, "single-node", endless_model)

    def start_router():
        return cluster.start(cluster.template("router"), "--max-connection-age=2")

    routers = [start_router() for _ in range(2)]
    engines = [cluster.start(cluster.template("engine")) for _ in range(2)]
    cluster.wait_until_ready(*engines, *routers)
    with network.streams("nanoserve-grpc:50051", count=6, api_key=API_KEY):
        for old in engines:
            cluster.wait_until_ready(cluster.start(cluster.template("engine")))
            cluster.delete(old)
        moved = [router.metrics() for router in routers]
        assert sum(each['nanoserve_recoveries_total{cause="drained"}'] for each in moved) > 0
        for old in routers:
            wait_for(lambda old=old: old.metrics()["nanoserve_replicas"] == 2)
            cluster.wait_until_ready(new := start_router())
            # The client finds it while the old ones are still there.
            wait_for(lambda new=new: new.metrics()["nanoserve_output_tokens_total"])
            cluster.delete(old)
    assert new.metrics()['nanoserve_replicas{state="ready"}'] == 2


def test_a_replica_across_two_nodes(network, endless_model):
    cluster = Cluster(network, "multi-node", endless_model)
    group = cluster.objects["LeaderWorkerSet", "nanoserve-engine"]["spec"]["leaderWorkerTemplate"]
    pods = [
        cluster.start(group[role], LWS_LEADER_ADDRESS="pod-0", LWS_WORKER_INDEX=str(index))
        for index, role in enumerate(["leaderTemplate", "workerTemplate"])
    ]
    assert len(pods) == group["size"]
    cluster.wait_until_ready(*pods, router := cluster.start(cluster.template("router")))
    ask = "generate", "hi", "--max-tokens=5", "--server=nanoserve-grpc:50051"
    ask += (f"--api-key={API_KEY}",)
    assert "5 tokens" in network.add_host("client").run(*NANOSERVE, *ask).stderr
    assert wait_for(lambda: 'rank="1"' in router.get(8001, "/metrics"))
    with network.streams("nanoserve-grpc:50051", 1, API_KEY), network.cut(pods[1]):
        pods[0].containers[0].wait_for_log("rank 1 is gone")
    assert router.metrics()["nanoserve_recoveries_total"] >= 1
    cluster.delete(pods[1])
    assert wait_for(lambda: router.get(8001, "/health") is None)
