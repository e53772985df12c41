"""solo5-nabla-oci's cgroups: whichever version the host has, and version 2 in the lab."""

import json
import subprocess
from pathlib import Path

import pytest
from framework.guest import wait_until
from framework.oci import Runtime
from harness.enclosure import CGROUPS

SILENT = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
RESOURCES = {"memory": {"limit": 64 << 20}, "pids": {"limit": 20}, "cpu": {"quota": 90_000, "period": 100_000}}
RESOURCES["cpu"]["burst"] = 1000


@pytest.fixture(params=["host", pytest.param("lab", marks=pytest.mark.lab)])
def place(request, tmp_path, container_root):
    """The runtime, and what the root folder that it sees is to us."""
    host = request.getfixturevalue("engine_host") if request.param == "host" else None
    runtime = Runtime(tmp_path, container_root, container_root.with_name("cache"), host.inside if host else ())
    yield runtime, host.path if host else Path
    runtime.close()


def test_limits_are_set_changed_and_removed(place):
    oci, path = place
    linux = {"cgroupsPath": "pods-one.slice:test:c", "resources": RESOURCES}
    oci.must("--systemd-cgroup", "run", "--detach", *oci.bundle("sleep", "1000", linux=linux), **SILENT)
    [name] = oci.must("list", "-q").split()
    is_unified = path(CGROUPS / "cgroup.controllers").exists()
    scope = "pods.slice/pods-one.slice/test-c.scope"

    def read(unified, classic):
        file = CGROUPS / scope / unified if is_unified else CGROUPS / classic.split(".")[0] / scope / classic
        return path(file).read_text().split()[0]

    assert read("memory.max", "memory.limit_in_bytes") == str(64 << 20)
    assert read("cpu.max", "cpu.cfs_quota_us") == "90000"
    assert read("cpu.max.burst", "cpu.cfs_burst_us") == "1000"
    assert 20 < int(read("pids.max", "pids.max")) < 30
    pids = json.loads(oci.must("ps", "--format=json", name))
    assert oci.state(name)["pid"] in pids and 1 < len(pids) <= int(read("pids.current", "pids.current"))

    (oci.folder / "new.json").write_text(json.dumps({"cpu": {"quota": 50_000}}))
    oci.must("update", "--resources", oci.folder / "new.json", name)
    assert read("cpu.max", "cpu.cfs_quota_us") == "50000"
    for raised in {"memory": {"limit": 65 << 20}}, {"pids": {"limit": -1}}:
        (oci.folder / "new.json").write_text(json.dumps(raised))
        assert "can't be raised" in oci("update", "--resources", oci.folder / "new.json", name).stderr
    assert read("memory.max", "memory.limit_in_bytes") == str(64 << 20)

    folders = [*path(CGROUPS).glob(scope), *path(CGROUPS).glob(f"*/{scope}")]
    oci.must("kill", "--all", name, "9")
    wait_until(lambda: oci.state(name)["status"] == "stopped", "the container's end")
    oci.must("delete", name)
    assert folders and not any(folder.exists() for folder in folders)


def test_limit_that_the_kernel_refuses_fails_create_and_leaves_no_cgroup(place):
    oci, path = place
    linux = {"cgroupsPath": "/refused", "resources": {"cpu": {"quota": 1}}}
    assert "can't set" in oci.refusal("true", linux=linux)
    # No disk has this number, so the limit reaches the kernel and touches nothing.
    linux["resources"] = {"blockIO": {"throttleReadBpsDevice": [{"major": 4095, "minor": 99, "rate": 1 << 20}]}}
    assert "4095:99" in oci.refusal("true", linux=linux)
    assert not [*path(CGROUPS).glob("refused"), *path(CGROUPS).glob("*/refused")]
