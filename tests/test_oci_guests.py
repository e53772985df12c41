"""solo5-nabla-oci: unikernels as entry points, urunc's images, and the container's own address."""

import base64
import json
import os
import socket
import subprocess
from subprocess import PIPE

import pytest
from framework.guest import PATIENCE, image, wait_until
from framework.images import curl
from framework.network import ip
from harness.archives import add_file

ADDRESS = "10.77.0.2"
SERVE = ["sh", "-c", "echo served >/tmp/index.html; exec httpd -f -h /tmp"]


@pytest.fixture
def network():
    """A namespace with one veth, as the `linux` section that joins it, and the words that run a command in it."""
    with subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; read _"], stdin=PIPE, stdout=PIPE) as holder:
        holder.stdout.readline()
        inside = ["nsenter", f"--net={(path := f'/proc/{holder.pid}/ns/net')}"]
        ip("link", "add", "pod", "type", "veth", "peer", "name", "eth0", "netns", holder.pid)
        ip("address", "add", "10.77.0.1/24", "dev", "pod")
        ip("link", "set", "pod", "up")
        subprocess.run([*inside, "sh", "-ec", f"ip address add {ADDRESS}/24 dev eth0; ip link set eth0 up"], check=True)
        yield {"namespaces": [{"type": "pid"}, {"type": "mount"}, {"type": "network", "path": path}]}, inside
        ip("link", "delete", "pod")


def connect(port):
    def attempt():
        try:
            return socket.create_connection((ADDRESS, port), timeout=0.2)
        except OSError:
            return None

    connection = wait_until(attempt, f"port {port}")
    connection.settimeout(PATIENCE)
    return connection


def urunc(encoded=False, **values):
    values = {"unikernelType": "mirage", "hypervisor": "spt", "binary": "/kernel", **values}
    code = (lambda text: base64.b64encode(text.encode()).decode()) if encoded else str
    return {f"com.urunc.unikernel.{key}": code(value) for key, value in values.items()}


def root_of(folder, kernel):
    add_file(folder / "root", kernel, "/kernel")
    return {"path": str(folder / "root")}


def test_guest_answers_at_the_containers_address_and_has_it_alone(oci, network):
    linux, inside = network
    first = oci.start(*SERVE, linux=linux)
    connect(80).close()
    assert curl(f"http://{ADDRESS}/") == "served\n"
    assert "another guest is running in this network namespace" in oci.refusal(*SERVE, linux=linux)
    assert curl(f"http://{ADDRESS}/") == "served\n"

    # It isn't deleted, so its filter is left over.
    oci.must("kill", first, "KILL")
    wait_until(lambda: oci.state(first)["status"] == "stopped", "the first guest's end")
    second = oci.start(*SERVE, linux=linux)
    oci.must("delete", first)
    connect(80).close()
    oci.must("delete", "--force", second)
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((ADDRESS, 80), timeout=PATIENCE)


def test_failed_network_set_up_fails_create(oci, network):
    linux, inside = network
    subprocess.run([*inside, "ip", "link", "set", "eth0", "down"], check=True)
    assert "interface eth0 is down" in oci.refusal("true", linux=linux)


def test_interface_that_arrives_after_create_is_taken_at_start(oci):
    name = oci.create(*SERVE)
    ip("link", "add", "late", "type", "veth", "peer", "name", "eth0", "netns", pid := oci.state(name)["pid"])
    script = f"ip address add {ADDRESS}/24 dev eth0; ip link set eth0 up"
    subprocess.run(["nsenter", f"--net=/proc/{pid}/ns/net", "sh", "-ec", script], check=True)
    try:
        ip("address", "add", "10.77.0.1/24", "dev", "late")
        ip("link", "set", "late", "up")
        oci.must("start", name)
        connect(80).close()
    finally:
        ip("link", "delete", "late")


@pytest.mark.parametrize(
    "namespaces", [[], [{"type": "pid"}, {"type": "mount"}, {"type": "network", "path": f"/proc/{os.getpid()}/ns/net"}]]
)
def test_with_the_hosts_network_it_connects_out_and_takes_no_interface(oci, network, namespaces):
    with socket.create_server(("10.77.0.1", 0)) as server:
        server.settimeout(PATIENCE)
        script = f"ip address; nc 10.77.0.1 {server.getsockname()[1]}"
        client = oci.launch("run", *oci.bundle("sh", "-c", script, linux={"namespaces": namespaces}), stdin=PIPE)
        with server.accept()[0] as connection:
            connection.sendall(b"reached\n")
        seen = client.expect("reached")
    assert "127.0.0.1" in seen and "10.77.0.1" not in seen
    assert "can't share the host's network" in client.finish().stderr


def test_unikernel_is_an_entry_point(oci):
    assert oci.must("run", *oci.bundle("/guests/hello.nabla", "OCI")) == "Hello, OCI!\n"


def test_fault_ends_the_first_process_of_a_namespace_too(oci, tmp_path):
    result = oci.run("/kernel", "illegal", root=root_of(tmp_path, image("fault")))
    assert result.status == 139 and "illegal instruction" in result.stderr


def test_unikernel_gets_the_address_and_a_mounted_disk(oci, network, disk):
    mounts = [{"type": "bind", "source": str(disk()), "destination": "/disks/storage"}]
    for request, answer in (b"SET k kept\r\n", b"+OK\r\n"), (b"GET k\r\n", b"$4\r\nkept\r\n"):
        name = oci.start("/guests/kv.nabla", linux=network[0], mounts=mounts)
        oci.must("kill", name, "WINCH")
        with connect(6379) as connection:
            connection.sendall(request)
            assert connection.recv(100) == answer
        assert "takes no exec" in oci("exec", name, "true").stderr
        oci.must("kill", name, "TERM")
        wait_until(lambda name=name: oci.state(name)["status"] == "stopped", "the guest's end")
        oci.must("delete", name)
    assert "needs a disk named 'storage'" in oci.refusal("/guests/kv.nabla")


def test_advice_is_what_the_user_of_an_engine_can_follow(oci, guest, disk, tmp_path):
    busy = disk()
    guest.start("tour-disk", "idle", options=[f"--block:storage={busy}"]).expect("ready")
    mounts = [{"type": "bind", "source": str(busy), "destination": "/disks/storage"}]
    root = root_of(tmp_path, image("tour-disk"))
    said = oci.run("/kernel", root=root, mounts=mounts, linux={"namespaces": []}).stderr
    assert "the disk 'storage' is in use by " in said and "mount it read-only in both" in said
    said = oci.run("true", linux={"resources": {"memory": {"limit": 1 << 20}}}).stderr
    assert "--mem" not in said and "libos" not in said


@pytest.mark.parametrize("hypervisor", ["spt", "hvt"])
@pytest.mark.parametrize("where", ["annotations", "encoded annotations", "file"])
def test_urunc_image(oci, tmp_path, hypervisor, where):
    root = root_of(tmp_path, image(f"tour.{hypervisor}"))
    description = urunc(where != "annotations", hypervisor=hypervisor, cmdline="exit 42")
    if where == "file":
        (tmp_path / "root/urunc.json").write_text(json.dumps(description))
    assert oci.run("unused", root=root, annotations={} if where == "file" else description).status == 42


def test_urunc_disk_is_a_file_of_the_image_and_never_of_the_host(oci, tmp_path, disk):
    changes = {"root": root_of(tmp_path, image("tour-disk.spt")), "annotations": urunc(cmdline="increment", block="/d")}
    (tmp_path / "root/d").symlink_to(disk(1 << 20))
    assert "has no file /d" in oci.refusal(**changes)
    (tmp_path / "root/d").unlink()
    inside = disk(1 << 20, "root/d")
    assert oci.run(**changes).status == 0 and inside.read_bytes()[0] == 1


def test_rumprun_is_refused_by_name(oci, tmp_path):
    add_file(tmp_path / "root", "/bin/busybox", "/node.nabla")
    root = root_of(tmp_path, image("tour.spt"))
    for message in (
        oci.refusal("/node.nabla", "app.js", root=root),
        oci.refusal("unused", root=root, annotations=urunc(unikernelType="rumprun")),
    ):
        assert "is a rumprun unikernel" in message and "plain Linux program" in message
    assert "hypervisor 'qemu'" in oci.refusal("unused", root=root, annotations=urunc(hypervisor="qemu"))
