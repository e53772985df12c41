"""A real dockerd, which knows our runtime as solo5-nabla."""

import json

import pytest

from framework.daemons import OURS, new_machine, require

# A name that Docker doesn't know is asked of no server of the host's.
SETTINGS = {"runtimes": {OURS: {"path": "solo5-nabla-oci"}}, "dns": ["127.0.0.1"]}


@pytest.fixture(scope="module")
def docker_host(tmp_path_factory, container_archive):
    """Its `docker` has the image localhost/box."""
    require("/usr/sbin/dockerd", "/usr/bin/docker", "iptables")
    with new_machine(tmp_path_factory.mktemp("docker")) as machine:
        (settings := machine.folder / "daemon.json").write_text(json.dumps(SETTINGS))
        machine.start("dockerd", "dockerd", f"--config-file={settings}")
        machine.eventually("docker", "load", "--input", container_archive)
        yield machine
