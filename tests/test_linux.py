"""Linux itself is the specification: each program in tests/linux must print the same natively and in a guest."""

import os
import subprocess
from pathlib import Path

import pytest
from framework.guest import BUILD, PATIENCE, ROOT

SOURCES = (ROOT / "tests/linux").glob("*.c")
# test_parallel.py runs those.
NAMES = sorted(source.stem for source in SOURCES if not source.stem.startswith("parallel_"))
# The C libraries differ most in how they start, and use memory, threads and signals.
PROGRAMS = NAMES + [f"{name}.{way}" for name in NAMES if name.startswith("kernel_") for way in ("static", "musl")]
SEVERAL_USERS = {"files_permissions", "capabilities", "set_user_id", "process_limits", "process_settings"}
SEVERAL_USERS |= {"ipc_messages", "ipc_posix_queues", "ipc_semaphores", "tracing_rights", "process_policies"}
SEVERAL_USERS |= {"process_affinity"}
# These see all the traffic, or change addresses.
ALONE_ON_THE_NETWORK = {"socket_netlink", "socket_packet", "socket_raw"}
NEW_NETWORK = 'ip link set lo up; echo $(id -g) $(id -g) >/proc/sys/net/ipv4/ping_group_range; exec "$0"'


def skip_unless_the_host_can_run(name, folder):
    if name in SEVERAL_USERS and Path("/proc/self/uid_map").read_text().split()[2] == "1":
        pytest.skip("it acts as several users, and a test run that isn't root's has only one")
    if name == "keyrings" and not Path("/proc/keys").exists():
        pytest.skip("the host's kernel has no keys")
    if name == "process_policies" and not Path("/sys/devices/system/node").exists():
        pytest.skip("the host's kernel has no NUMA")
    if name == "files_times" and not os.statvfs(folder).f_flag & os.ST_RELATIME:
        pytest.skip("the host's temporary folder isn't mounted with relatime")
    if name == "files_xattrs":
        try:
            os.setxattr(folder, "user.probe", b"")
        except OSError:
            pytest.skip("the host's temporary folder takes no extended attributes")


def compare(linux, tmp_path, name, options=()):
    skip_unless_the_host_can_run(name, tmp_path)
    program = BUILD / "tests/linux" / name
    how = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True, "errors": "replace", "umask": 0o022}
    command = [program]
    if name in ALONE_ON_THE_NETWORK:
        command, options = ["unshare", "--net", "sh", "-ec", NEW_NETWORK, program], ["--network=none"]
    native = subprocess.run(command, cwd=tmp_path, timeout=PATIENCE, **how)
    assert (native.returncode, bool(native.stdout)) == (0, True), native.stdout + native.stderr

    inside = linux.run(linux.build(program), options=["-w", "/empty", "--cap-add=ALL", *options])
    assert inside.stdout.splitlines() == native.stdout.splitlines(), inside.stderr
    assert inside.status == 0, inside.stderr


@pytest.mark.parametrize("name", PROGRAMS)
def test_guest_agrees_with_linux(linux, tmp_path, name):
    compare(linux, tmp_path, name)


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("files_")])
def test_volume_agrees_with_linux(linux, tmp_path, name):
    compare(linux, tmp_path, name, ["-v", "data:/empty"])


@pytest.mark.parametrize("name", [name for name in NAMES if name.startswith("files_")])
def test_host_folder_agrees_with_linux(linux, tmp_path, tmp_path_factory, monkeypatch, name):
    monkeypatch.setenv("NO_SET_ID", "1")
    compare(linux, tmp_path, name, ["-e", "NO_SET_ID=1", "-v", f"{tmp_path_factory.mktemp('shared')}:/empty"])


UNDER_KEYS = ["kernel_signals", "kernel_threads.static", "kernel_registers", "kernel_fork.static"]
UNDER_KEYS += ["kernel_code.static", "code_with_key_bytes", "tracing"]


@pytest.mark.lab
@pytest.mark.parametrize("name", UNDER_KEYS)
def test_guest_agrees_with_linux_under_keys(linux, tmp_path, name):
    compare(linux, tmp_path, name, ["--mpk=require"])
