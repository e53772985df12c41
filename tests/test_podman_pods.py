"""A pod of two containers under rootless podman."""

import pytest
from framework.daemons import RUNTIMES, new_machine, require
from framework.guest import ROOT
from framework.images import output_of
from framework.podman import RUN
from harness.user import PODMAN, PROGRAMS, add_user

pytestmark = pytest.mark.full

PAGE = (ROOT / "unikernels/nginx/index.html").read_text()
SIDECAR = "until wget -qO /tmp/index.html 127.0.0.1; do sleep 0.2; done; exec httpd -f -p 81 -h /tmp"


@pytest.mark.parametrize("runtime", ["runc", PROGRAMS / "solo5-nabla-oci"], ids=RUNTIMES)
def test_rootless_pod_shares_its_ports_and_loopback(tmp_path, container_archive, runtime):
    require("podman", "runc", "slirp4netns", "newuidmap")
    with new_machine(tmp_path, sealed=False) as machine:
        user = add_user(machine.host)
        podman = [*user.inside, *PODMAN, f"--runtime={runtime}"]
        (user.home / "box.tar").write_bytes(container_archive.read_bytes())
        output_of(*podman, "load", "--input", "box.tar")
        infra = ["--infra-image=box", "--infra-command=/pause"]
        output_of(*podman, "pod", "create", "--name=pod", "-p8080:80", "-p8081:81", *infra)
        output_of(*podman, *RUN, "--detach", "--pod=pod", "--name=web", "box", "nginx")
        output_of(*podman, *RUN, "--detach", "--pod=pod", "box", "sh", "-c", SIDECAR)
        for port in 8080, 8081:
            machine.expect_page(f"http://127.0.0.1:{port}/", PAGE)
        assert output_of(*podman, "exec", "web", "wget", "-qO-", "127.0.0.1:81") == PAGE
        is_guest = output_of(*podman, "exec", "web", "cat", "/proc/version") != output_of("cat", "/proc/version")
        assert is_guest == (runtime != "runc")
        output_of(*podman, "pod", "rm", "--force", "--time=1", "pod")
        assert machine.run("curl", "127.0.0.1:8080").returncode == 7
