"""Real podman, with solo5-nabla-oci as its runtime."""

import os
import pty
from pathlib import Path

import pytest
from framework.guest import PATIENCE, Guests, wait_until
from framework.images import output_of, run
from framework.oci import read_until
from framework.podman import ONCE, RUN


def test_status_streams_and_environment(podman, tmp_path):
    (tmp_path / "env").write_text("B=x=y 'z'\n")
    options = ["-i", "-e", 'A=déjà "vu"', f"--env-file={tmp_path}/env", "--hostname=box"]
    script = 'echo "$A" "$B" $(cat /etc/hostname -); echo error >&2; exit 7'
    result = run([*podman, *ONCE, *options, "box", "sh", "-c", script], input=" in")
    assert (result.returncode, result.stdout) == (7, "déjà \"vu\" x=y 'z' box in\n")
    assert result.stderr.endswith("error\n")
    result = run([*podman, *ONCE, "box", "nothing"])
    assert result.returncode == 127 and "'nothing' in the container" in result.stderr


def test_server_is_published_entered_restarted_and_stopped(podman, engine_host, tmp_path):
    (tmp_path / "index.html").write_text("from the host\n")
    options = ["-d", "--name=web", "-p", "8080:80", "-v", f"{tmp_path}:/srv/www", "--read-only", "--memory=64m"]
    output_of(*podman, *RUN, *options, "box", "nginx")

    def serves():
        return run([*engine_host.inside, "curl", "-sm1", "http://127.0.0.1:8080/"]).stdout == "from the host\n"

    wait_until(serves, "nginx")
    result = run([*podman, "exec", "-e", "A=b", "web", "sh", "-c", "cat /proc/1/comm; echo $A >/srv/www/out; exit 3"])
    assert (result.returncode, result.stdout, (tmp_path / "out").read_text()) == (3, "nginx\n", "b\n")
    assert run([*podman, "exec", "web", "nothing"]).returncode == 127

    # podman enters the container's mount namespace for this, where the host's files must not be.
    for path in f"{tmp_path}/copied", "/copied":
        assert run([*podman, "cp", f"{tmp_path}/out", f"web:{path}"]).returncode != 0
    output_of(*podman, "cp", f"{tmp_path}/out", "web:/srv/www/second")
    assert not (tmp_path / "copied").exists() and (tmp_path / "second").exists()

    output_of(*podman, "restart", "web")
    wait_until(serves, "nginx after a restart")
    output_of(*podman, "stop", f"--time={PATIENCE}", "web")
    assert output_of(*podman, "inspect", "--format={{.State.ExitCode}}", "web") == "0\n"
    output_of(*podman, "rm", "web")
    assert output_of(*engine_host.inside, "solo5-nabla-oci", "list", "--quiet") == ""


def test_restrictions_hold(podman):
    script = "chown 7 /tmp && echo changed; grep Seccomp: /proc/self/status; cp /bin/busybox /m; /m/busybox echo ran"
    result = run([*podman, *ONCE, "--cap-drop=ALL", "--tmpfs=/m:noexec", "box", "sh", "-c", script])
    assert (result.returncode, result.stdout) == (126, "Seccomp:\t2\n"), result.stderr
    result = run([*podman, *ONCE, "--privileged", "--tmpfs=/m", "box", "sh", "-c", script])
    assert result.stdout == "changed\nSeccomp:\t0\nran\n", result.stderr


def test_terminal(podman):
    master, slave = pty.openpty()
    with Guests().launch([*podman, *ONCE, "-it", "box", "sh"], stdin=slave, stdout=slave, stderr=slave) as shell:
        try:
            read_until(master, "# ")
            os.write(master, b"test -t 0 && echo $((6 * 7)); exit 5\r")
            read_until(master, "42\r\n")
            assert shell.wait(PATIENCE) == 5
        finally:
            shell.kill()
            os.close(master)
            os.close(slave)


def test_program_that_outgrows_its_memory_ends(podman):
    grow = "a=0123456789; while :; do a=$a$a; done"
    result = run([*podman, *ONCE, "--memory=32m", "--memory-swap=32m", "box", "sh", "-c", grow])
    assert result.returncode == 137 or "out of memory" in result.stderr


def test_pod(podman, engine_host):
    # The pod's sysctl opens port 80 to its container.
    options = ["--name=pod", "-p", "8081:80", "--sysctl=net.ipv4.ip_unprivileged_port_start=80"]
    output_of(*podman, "pod", "create", *options, "--infra-image=box", "--infra-command=/pause")
    output_of(*podman, *RUN, "--detach", "--pod=pod", "--cap-drop=NET_BIND_SERVICE", "box", "nginx")
    wait_until(lambda: "nginx" in run([*engine_host.inside, "curl", "-sm1", "http://127.0.0.1:8081/"]).stdout, "nginx")
    output_of(*podman, "pod", "rm", "--force", "pod")


def test_unikernel(podman):
    assert output_of(*podman, *ONCE, "--cgroups=disabled", "box", "/guests/hello.nabla", "pod") == "Hello, pod!\n"


def stored(host):
    """The packed roots and the links to them, wherever they are."""
    return {path for path in host.folder.rglob("?" * 64 + ".*") if path.suffix in (".erofs", ".seen")}


@pytest.mark.parametrize("count", [3, pytest.param(20, marks=pytest.mark.full)])
def test_image_is_stored_once_and_known_by_its_layers(podman, engine_host, count):
    for path in stored(engine_host):
        path.unlink()
    for _ in range(count):
        output_of(*podman, *ONCE, "box", "true")
    assert sorted(path.suffix for path in stored(engine_host)) == [".erofs", ".seen"]


@pytest.mark.parametrize("driver", ["overlay", pytest.param("vfs", marks=pytest.mark.full)])
def test_packed_root_goes_with_its_image(podman, engine_host, container_archive, driver):
    podman = [*podman, f"--storage-driver={driver}", f"--root=/var/lib/{driver}", f"--runroot=/run/{driver}"]
    before = stored(engine_host)
    output_of(*podman, "load", "--quiet", "--input", container_archive)
    output_of(*podman, *RUN, "--network=none", "box", "true")
    assert stored(engine_host) > before
    output_of(*podman, "rmi", "--all", "--force")
    assert stored(engine_host) == before


@pytest.mark.parametrize("way", ["flag", "containers.conf"])
def test_cache_can_be_put_elsewhere(podman, engine_host, tmp_path, way):
    cache, before = tmp_path / "cache", stored(engine_host)
    if way == "flag":
        podman = [*podman, f"--runtime-flag=cache={cache}"]
    else:
        [(at, given)] = [it for it in enumerate(podman) if it[1].startswith("CONTAINERS_CONF=")]
        text = Path(given.partition("=")[2]).read_text()
        text = text.replace("# conmon_env_vars", "conmon_env_vars").replace("/srv/roots", str(cache))
        (tmp_path / "containers.conf").write_text(text)
        podman = [*podman[:at], f"CONTAINERS_CONF={tmp_path}/containers.conf", *podman[at + 1 :]]
    output_of(*podman, *ONCE, "box", "true")
    assert len(list(cache.glob("*.erofs"))) == 1 and stored(engine_host) == before


@pytest.mark.full
def test_rootless_user_keeps_their_id_and_writes_their_folders(rootless_podman, tmp_path):
    rootless = rootless_podman("vfs")
    groups = {"own": 4243, "shared": 5000}
    for name, group in groups.items():
        (folder := tmp_path / "home" / name).mkdir(0o700)
        (folder / "old").write_text("old\n")
        output_of("chown", "-R", f"4242:{group}", folder)
    script = "id -u; id -g; for at in /own /shared; do echo more >>$at/old; echo new >$at/new; stat -c %u $at/*; done"
    options = ["--userns=keep-id", *(f"--volume=/mnt/{name}:/{name}" for name in groups)]
    output = output_of(*rootless, *RUN, "--network=none", *options, "box", "sh", "-ec", script)
    assert output.split() == ["4242", "4243"] + ["4242"] * 4
    for folder in (tmp_path / "home" / name for name in groups):
        assert ((folder / "old").read_text(), (folder / "new").stat().st_uid) == ("old\nmore\n", 4242)

    assert list(tmp_path.rglob("*.erofs"))
    output_of(*rootless, "rmi", "--all", "--force")
    assert not list(tmp_path.rglob("*.erofs"))
