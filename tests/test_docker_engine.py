"""Containers that find each other under a real dockerd and its Compose."""

import pytest
from framework.daemons import OURS, RUNTIMES, require
from framework.guest import ROOT

pytestmark = pytest.mark.full

IMAGE = "localhost/box"
PAGE = (ROOT / "unikernels/nginx/index.html").read_text()


@pytest.fixture(params=RUNTIMES)
def runtime(request, docker_host):
    yield request.param
    docker_host.output_of("sh", "-c", "docker ps -aq | xargs -r docker rm -f && docker network prune -f")


@pytest.fixture
def start(runtime):
    return ["docker", "run", f"--runtime={runtime}", "--memory=128m"]


def test_container_is_a_guest_only_under_our_runtime(docker_host, runtime, start):
    result = docker_host.run(*start, "--rm", IMAGE, "sh", "-c", "cat /proc/version; exit 7")
    assert result.returncode == 7, result.stderr
    assert (result.stdout != docker_host.output_of("cat", "/proc/version")) == (runtime == OURS)


def test_port_is_published_from_the_default_bridge(docker_host, start):
    docker_host.output_of(*start, "--detach", "--publish=8080:80", IMAGE, "nginx")
    docker_host.expect_page("http://127.0.0.1:8080/", PAGE)


def test_names_on_a_network_come_from_dockers_resolver(docker_host, start):
    docker_host.output_of("docker", "network", "create", "app")
    docker_host.output_of(
        *start, "-d", "--network=app", "--name=web", "--network-alias=site", "-p8080:80", IMAGE, "nginx"
    )
    docker_host.expect_page("http://127.0.0.1:8080/", PAGE)
    script = "grep ^nameserver /etc/resolv.conf; wget -qO- web; wget -qO- site"
    output = docker_host.output_of(*start, "--rm", "--network=app", IMAGE, "sh", "-ec", script)
    assert output == f"nameserver 127.0.0.11\n{PAGE}{PAGE}"


def test_sidecar_shares_a_containers_loopback(docker_host, start):
    docker_host.output_of("docker", "network", "create", "app")
    docker_host.output_of(*start, "-d", "--network=app", "--name=web", "-p8080:80", "-p8081:81", IMAGE, "nginx")
    docker_host.expect_page("http://127.0.0.1:8080/", PAGE)
    script = "wget -O /tmp/index.html 127.0.0.1; exec httpd -f -p 81 -h /tmp"
    docker_host.output_of(*start, "--detach", "--network=container:web", IMAGE, "sh", "-ec", script)
    docker_host.expect_page("http://127.0.0.1:8081/", PAGE)
    assert docker_host.output_of("docker", "exec", "web", "wget", "-qO-", "127.0.0.1:81") == PAGE


@pytest.mark.parametrize("runtime", [OURS], indirect=True)
def test_guest_that_has_the_default_bridges_interface_keeps_it_from_a_sidecar(docker_host, start):
    docker_host.output_of(*start, "--detach", "--name=web", "-p8080:80", IMAGE, "nginx")
    docker_host.expect_page("http://127.0.0.1:8080/", PAGE)
    result = docker_host.run(*start, "--network=container:web", IMAGE, "true")
    assert result.returncode == 125 and "another guest is running in this network namespace" in result.stderr
    assert docker_host.output_of("curl", "-sS", "127.0.0.1:8080") == PAGE


def test_compose_runs_three_services_on_two_networks(docker_host, runtime):
    require("/usr/bin/docker-compose")
    compose = [f"RUNTIME={runtime}", "docker-compose", f"--file={ROOT}/tests/compose/compose.yaml"]
    docker_host.output_of(*compose, "up", "--detach")
    containers = docker_host.output_of(*compose, "ps", "--quiet").split()
    runtimes = docker_host.output_of("docker", "inspect", "--format={{.HostConfig.Runtime}}", *containers)
    assert runtimes.split() == [runtime] * 3
    docker_host.expect_page("http://127.0.0.1:8090/", "from the store\n")
    assert "bad address" in docker_host.run(*compose, "exec", "-T", "proxy", "wget", "store:9000").stderr
    docker_host.output_of(*compose, "down", "--volumes", "--timeout=1")
    assert docker_host.output_of("docker", "ps", "--all", "--quiet") == ""
