"""A Deployment with a sidecar behind a Service, under a real kubelet."""

import json

import pytest
from framework.containerd import IMAGE
from framework.daemons import OURS, RUNTIMES

pytestmark = pytest.mark.full

# It is ready only if it can fetch nginx's page over the pod's loopback, and serves a copy there alone.
SIDECAR = """
mkdir -p /tmp/www
until wget -qO /tmp/www/index.html http://127.0.0.1/; do sleep 0.2; done
echo copied by the sidecar | tee -a /tmp/www/index.html
httpd -p 127.0.0.1:9001 -h /tmp/www
exec httpd -f -p 9000 -h /tmp/www
"""


def container(name, command, probe=None, **more):
    limits = {"limits": {"memory": "128Mi"}}
    common = {"name": name, "image": IMAGE, "imagePullPolicy": "Never", "command": command, "resources": limits}
    return common | ({"readinessProbe": probe | {"periodSeconds": 1, "timeoutSeconds": 10}} if probe else {}) | more


def objects(runtime):
    site = [{"name": "site", "mountPath": "/srv/www"}]
    pod = {
        "runtimeClassName": runtime,
        "terminationGracePeriodSeconds": 1,
        "volumes": [{"name": "site", "emptyDir": {}}],
        "initContainers": [
            container("write", ["sh", "-c", "echo page of $(hostname) >/srv/www/index.html"], volumeMounts=site)
        ],
        "containers": [
            container("nginx", ["nginx"], {"httpGet": {"port": 80}}, volumeMounts=site),
            container("sidecar", ["sh", "-ec", SIDECAR], {"exec": {"command": ["wget", "-qO-", "127.0.0.1:9000"]}}),
        ],
    }
    labels, metadata = {"app": runtime}, {"name": runtime}
    template = {"metadata": {"labels": labels}, "spec": pod}
    deployment = {"replicas": 2, "selector": {"matchLabels": labels}, "template": template}
    service = {"selector": labels, "ports": [{"name": "nginx", "port": 80}, {"name": "sidecar", "port": 9000}]}
    return [
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    ]


class App:
    def __init__(self, cluster, runtime):
        self.runtime = runtime
        cluster.apply(*objects(runtime))
        rollout = cluster.machine.run(*cluster.client, "rollout", "status", f"deployment/{runtime}", "--timeout=120s")
        assert rollout.returncode == 0, cluster.kubectl("describe", "pods", f"--selector=app={runtime}")
        pods = json.loads(cluster.kubectl("get", "pods", f"--selector=app={runtime}", "--output=json"))["items"]
        self.pods = {pod["metadata"]["name"]: pod["status"]["podIP"] for pod in pods}
        self.pod, self.other = self.pods
        self.service = cluster.kubectl("get", "service", runtime, "--output=jsonpath={.spec.clusterIP}")


@pytest.fixture(scope="module", params=RUNTIMES)
def app(request, cluster):
    """Both replicas have passed their probes."""
    return App(cluster, request.param)


def in_sidecar(cluster, app):
    return [*cluster.client, "exec", app.pod, "--container=sidecar", "--"]


def test_containers_are_guests_only_under_our_class(cluster, app):
    release = cluster.machine.output_of(*in_sidecar(cluster, app), "cat", "/proc/version")
    assert (release != cluster.machine.output_of("cat", "/proc/version")) == (app.runtime == OURS)


def test_containers_share_their_pods_address_and_loopback(cluster, app):
    for name, address in app.pods.items():
        page = f"page of {name}\n"
        assert cluster.machine.output_of("curl", "-sS", address) == page
        assert cluster.machine.output_of("curl", "-sS", f"{address}:9000") == f"{page}copied by the sidecar\n"
        cluster.machine.eventually(*cluster.client, "logs", name, "--container=sidecar", saying="by the sidecar\n")
    own = cluster.machine.output_of(*in_sidecar(cluster, app), "wget", "-qO-", app.pods[app.pod])
    assert own == f"page of {app.pod}\n"


def test_port_on_the_loopback_is_closed_to_the_node(cluster, app):
    refused = 7
    assert cluster.machine.run("curl", f"{app.pods[app.pod]}:9001").returncode == refused


def test_service_leads_to_each_replica(cluster, app):
    for name in app.pods:
        cluster.machine.expect_page(f"http://{app.service}/", f"page of {name}\n")
    cluster.machine.expect_page(f"http://{app.service}:9000/", "copied by the sidecar")
    fetch = ["timeout", "5", "wget", "-qO-", app.service]
    cluster.machine.eventually(*in_sidecar(cluster, app), *fetch, saying=f"page of {app.other}\n")


def test_port_forward_reaches_both_containers(cluster, app):
    port = 8000 + 10 * RUNTIMES.index(app.runtime)
    cluster.machine.start("forward", *cluster.client, "port-forward", app.pod, f"{port}:80", f"{port + 1}:9001")
    cluster.machine.expect_page(f"http://127.0.0.1:{port}/", f"page of {app.pod}\n")
    cluster.machine.expect_page(f"http://127.0.0.1:{port + 1}/", "copied by the sidecar")


def test_restarted_container_has_its_port_again(cluster, app):
    cluster.machine.run(*cluster.client, "exec", app.pod, "--container=nginx", "--", "kill", "1")
    count = "--output=jsonpath={.status.containerStatuses[?(@.name=='nginx')].restartCount}"
    cluster.machine.eventually(*cluster.client, "get", "pod", app.pod, count, saying="1")
    cluster.machine.expect_page(f"http://{app.pods[app.pod]}/", f"page of {app.pod}\n")
    cluster.machine.eventually(*in_sidecar(cluster, app), "wget", "-qO-", "127.0.0.1", saying=f"page of {app.pod}\n")


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_pod_is_ready_only_once_it_listens_and_leaves_no_process(cluster, runtime):
    """A TCP probe would pass too early if something accepted on the program's behalf."""
    name, machine = f"late-{runtime}", cluster.machine
    script = f"until [ -e /tmp/{name} ]; do sleep 0.1; done; exec httpd -f -p 9000"
    restricted = {"runAsUser": 1000, "capabilities": {"drop": ["ALL"]}, "seccompProfile": {"type": "RuntimeDefault"}}
    late = container("late", ["sh", "-c", script], {"tcpSocket": {"port": 9000}}, securityContext=restricted)
    pod = {"runtimeClassName": runtime, "terminationGracePeriodSeconds": 1, "containers": [late]}
    cluster.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": pod})
    events = ["get", "events", f"--field-selector=involvedObject.name={name},reason=Unhealthy"]
    machine.eventually(*cluster.client, *events, saying="connection refused")
    cluster.kubectl("exec", name, "--", "touch", f"/tmp/{name}")
    cluster.kubectl("wait", "--for=condition=Ready", f"pod/{name}", "--timeout=120s")

    uid = cluster.kubectl("get", "pod", name, "--output=jsonpath={.metadata.uid}")
    members = ["sh", "-c", f"grep -qs pod{uid} /proc/*/cgroup && echo some || echo none"]
    assert machine.output_of(*members) == "some\n"
    cluster.kubectl("delete", "pod", name)
    machine.eventually(*members, saying="none")
