"""From an archive to a service on a port, with nothing set up by hand."""

import json
import socket
import subprocess
import tempfile

import pytest
from framework.guest import PATIENCE, image, wait_until
from framework.images import curl, output_of

SLEEP = ("busybox", "sleep", "1000")


@pytest.fixture(scope="module")
def redis_archive(images, tmp_path_factory):
    """Debian's redis, as `podman save` writes it."""
    folder = tmp_path_factory.mktemp("redis")
    output_of(
        "fsck.erofs", f"--extract={folder}/root", f"{images.folder}/images/{images.from_recipe('redis')}:latest.image"
    )
    output_of("tar", "-C", folder / "root", "-cf", folder / "root.tar", ".")
    podman = ["podman", "--storage-driver=vfs", "--events-backend=none", "--cgroup-manager=cgroupfs"]
    changes = ['ENTRYPOINT ["redis-server"]', 'CMD ["/etc/redis/redis.conf"]', "WORKDIR /data", "STOPSIGNAL SIGINT"]
    changes += ["LABEL kind=store", "LABEL note=\x1b[2Jcleared"]
    changes = [f"--change={it}" for it in changes]
    # podman refuses a long path for its own files.
    with tempfile.TemporaryDirectory(dir="/tmp") as short:
        podman += [f"--{option}={short}/{option}" for option in ("root", "runroot", "tmpdir")]
        output_of(*podman, "import", *changes, folder / "root.tar", "docker.io/library/redis")
        output_of(*podman, "save", "-o", folder / "redis.tar", "redis")
    return (folder / "redis.tar").read_bytes()


def redis(*words, port=6379):
    reply = subprocess.run(["redis-cli", "-p", str(port), *words], capture_output=True, text=True, timeout=PATIENCE)
    return reply.stdout.strip()


def test_redis_from_load_to_rm(anyones_docker, redis_archive):
    docker = anyones_docker
    (docker.home.parent / "redis.tar").write_bytes(redis_archive)
    assert docker.attempt("load", "redis.tar").status == 0
    for request, reply in [(["set", "colour", "green"], "OK"), (["get", "colour"], "green")]:
        docker("run", "-d", "--name", "db", "-m", "512m", "-p", "6379:6379", "-v", "data:/data", "redis")
        follower = docker.start("logs", "-f", "db")
        follower.expect("Ready to accept connections")
        assert redis(*request) == reply
        assert " 0.0.0.0:6379->6379/tcp" in docker("ps")
        assert docker("ps", "--format={{.Labels}}") == "kind=store,note=\\u{1b}[2Jcleared"
        assert "MiB / 512MiB" in docker("stats")
        assert docker("stop", "db") == "db"
        assert "Received SIGINT" in follower.finish().stdout
        assert (docker("wait", "db"), docker("rm", "db"), docker.names("-a")) == ("0", "db", [])


def test_unikernel_serves_a_port_across_restarts(anyones_docker):
    docker, folder = anyones_docker, anyones_docker.home.parent
    (folder / "kv.nabla").write_bytes(image("kv").read_bytes())
    (folder / "disk").write_bytes(bytes(4 << 20))
    (folder / "disk").chmod(0o666)
    docker("run", "-d", "--name=kv", "-p", "127.0.0.1:7000:6379", "--block:storage=disk", "kv.nabla")
    for count in 1, 2, 3:
        docker.await_log("kv", "kv: ready", count)
        assert redis("incr", "count", port=7000) == str(count)
        docker("restart", "kv")


def test_port_in_use_fails_run_and_leaves_nothing(docker, tools):
    with socket.create_server(("127.0.0.1", 7001)):
        for mode in "-d", "-i":
            docker.refuse("run", mode, "--name=a", "-p", "7001:80", tools, *SLEEP, cause="7001")
    assert docker.names("-a") == []
    wait_until(lambda: not docker.processes(), "the monitor's end")


def test_foreground_run_with_a_port_is_listed(docker, tools):
    server = "busybox hostname >/tmp/index.html; echo ready; exec busybox httpd -f -h /tmp"
    process = docker.start("run", "-p", "127.0.0.1::80", tools, "dash", "-c", server)
    process.expect("ready")
    identity = docker("ps", "-q")
    address, port = docker("port", identity, "80").split(":")
    assert docker("port", identity) == f"80/tcp -> {address}:{port}"
    ports = docker("inspect", "-f", "{{json .NetworkSettings.Ports}}", identity)
    assert json.loads(ports) == {"80/tcp": [{"HostIp": "127.0.0.1", "HostPort": port}]}

    page = curl("--retry", "100", "--retry-delay", "1", "--retry-all-errors", f"http://{address}:{port}/")
    assert page == f"{identity}\n"
    process.terminate()
    assert (process.finish().status, docker("wait", identity)) == (143, "143")


def test_exec_runs_beside_the_program(anyones_docker):
    docker = anyones_docker
    docker.attempt("build", "-t", "tools", "--program", "/bin/dash", "--program", "busybox")
    docker("run", "-d", "--name=a", "-e", "A=1", "-e", "B=1", "-w", "/srv", "tools", *SLEEP)
    script = "echo $A$B $PWD $(busybox id -un) $(busybox cat /proc/1/comm); exit 7"
    result = docker.attempt("exec", "-e", "B=2", "a", "dash", "-c", script)
    assert (result.status, result.stdout) == (7, "12 /srv root busybox\n")
    assert docker.attempt("exec", "-u", "nobody", "-w/", "a", "dash", "-c", script).stdout == "11 / nobody busybox\n"
    assert docker.start("exec", "-i", "a", "busybox", "rev", stdin=subprocess.PIPE).communicate(b"abc\n")[0] == b"cba\n"
    assert docker("exec", "-t", "a", "dash", "-c", "echo $TERM; busybox stty size") == "xterm\r\n24 80\r"
    docker("exec", "-d", "a", "dash", "-c", "until [ -e /tmp/go ]; do busybox sleep 0.01; done; echo late >/tmp/done")
    docker("exec", "a", "busybox", "touch", "/tmp/go")
    wait_until(lambda: docker.attempt("exec", "a", "busybox", "cat", "/tmp/done").stdout == "late\n", "the file")
    assert [docker.attempt("exec", "a", it).status for it in ("absent", "/etc/passwd")] == [127, 126]
    docker("stop", "a")
    docker.refuse("exec", "a", "dash", cause="not running")


def test_exec_knows_the_users_that_the_instance_has_now(docker, tools):
    docker("run", "-d", "--name=a", tools, *SLEEP)
    add = "(busybox seq 40000; echo ann:x:7:8::/home/ann:) >/etc/passwd; echo staff:x:50:ann >>/etc/group"
    docker("exec", "a", "dash", "-c", add)
    for user in "ann", "7":
        assert docker("exec", "-u", user, "a", "dash", "-c", "echo $HOME $(busybox id -G)") == "/home/ann 8 50"
    docker.refuse("exec", "-u", "nobody", "a", "dash", cause="/etc/passwd has no 'nobody'")
    docker("exec", "a", "dash", "-c", "busybox rm /etc/passwd /etc/group; busybox mkfifo /etc/passwd")
    assert docker("exec", "-u", ":5", "a", "busybox", "id", "-g") == "5"


def test_exec_with_an_empty_user_is_not_root(docker, tools):
    docker("run", "-d", "--name=a", "-u", "nobody", tools, *SLEEP)
    assert docker("exec", "-u", "", "a", "busybox", "id", "-un") == "nobody"


def test_exec_is_refused_where_there_are_no_processes(docker, tools):
    docker("run", "-d", "--name=single", "--no-fork", tools, *SLEEP)
    docker("run", "-d", "--name=unikernel", image("tour"), "idle")
    docker.refuse("exec", "single", "dash", cause="may fork")
    docker.refuse("exec", "unikernel", "dash", cause="is a unikernel")
