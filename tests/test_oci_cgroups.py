"""solo5-nabla-oci's cgroups: whichever version the host has, and version 2 in the lab."""

import json
import os
import re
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


def test_update_keeps_the_half_of_a_quota_that_it_isnt_given_and_refuses_more_cpus(place):
    oci, path = place
    resources = {"cpu": {"quota": 20_000, "period": 50_000}}
    name = oci.start("sleep", "1000", linux={"cgroupsPath": "/updated", "resources": resources})

    def update(**cpu):
        (oci.folder / "new.json").write_text(json.dumps({"cpu": cpu}))
        return oci("update", "--resources", oci.folder / "new.json", name).stderr

    def in_force():
        files = "updated/cpu.max", "cpu/updated/cpu.cfs_quota_us", "cpu/updated/cpu.cfs_period_us"
        found = filter(Path.exists, (path(CGROUPS / it) for it in files))
        return [int(word) for it in found for word in it.read_text().split()]

    assert (update(quota=50_000), in_force()) == ("", [50_000, 50_000])
    assert (update(period=80_000), in_force()) == ("", [50_000, 80_000])
    if len(allowed := os.sched_getaffinity(0)) > 1:
        for raised in {"quota": 80_001}, {"period": 40_000}, {"quota": -1}:
            assert "CPUs can't be raised above the 1" in update(**raised)
        assert (update(quota=80_000), in_force()) == ("", [80_000, 80_000])

    def cpus_of(pid):
        return re.search(r"Cpus_allowed_list:\t(.*)", path(f"/proc/{pid}/status").read_text())[1]

    for cpus in str(max(allowed)), cpus_of(oci.state(name)["pid"]):
        assert update(cpus=cpus) == ""
        assert set(map(cpus_of, json.loads(oci.must("ps", "--format=json", name)))) == {cpus}
    assert oci.must("exec", name, "nproc") == "1\n"


def test_limit_that_the_kernel_refuses_fails_create_and_leaves_no_cgroup(place):
    oci, path = place
    linux = {"cgroupsPath": "/refused", "resources": {"cpu": {"quota": 1}}}
    assert "can't set" in oci.refusal("true", linux=linux)
    # No disk has this number, so the limit reaches the kernel and touches nothing.
    linux["resources"] = {"blockIO": {"throttleReadBpsDevice": [{"major": 4095, "minor": 99, "rate": 1 << 20}]}}
    assert "4095:99" in oci.refusal("true", linux=linux)
    assert not [*path(CGROUPS).glob("refused"), *path(CGROUPS).glob("*/refused")]
