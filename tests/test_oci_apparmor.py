"""An engine's AppArmor profile, which the lab's kernel can enforce."""

import subprocess
from pathlib import Path

import pytest
from framework.guest import wait_until
from framework.images import output_of
from framework.oci import Runtime

NAME = "containers-default-0.50.1"
# The rules of podman's and Docker's, without the abstractions that allow more.
PROFILE = f"""
profile {NAME} flags=(attach_disconnected,mediate_deleted) {{
  network, capability, file, umount,
  signal (receive) peer=unconfined,
  signal (send,receive) peer={NAME},
  ptrace (trace,read) peer={NAME},
  deny mount,
  deny /proc/* w,
  deny /proc/sys/** w,
  deny /sys/** wklx,
}}
"""


@pytest.mark.lab
@pytest.mark.full
def test_the_guest_runs_under_the_engines_profile(tmp_path, container_root):
    load = "mount -t securityfs none /sys/kernel/security && apparmor_parser --skip-cache --replace"
    output_of("unshare", "--mount", "sh", "-c", load, input=PROFILE)
    oci = Runtime(tmp_path, container_root, container_root.with_name("cache"))
    (shared := tmp_path / "shared").mkdir()
    mounts = [{"destination": "/mnt", "source": str(shared), "options": ["rbind"]}]
    try:
        script = "echo piped | cat >/mnt/file; cat /mnt/file; exec sleep 999"
        name = oci.start("sh", "-c", script, process={"apparmorProfile": NAME}, mounts=mounts)
        wait_until(lambda: "piped" in oci.output(name), "the guest's output")
        assert Path(f"/proc/{oci.state(name)['pid']}/attr/apparmor/current").read_text() == f"{NAME} (enforce)\n"
        assert oci.must("exec", name, "cat", "/mnt/file", stdin=subprocess.DEVNULL) == "piped\n"
        oci.must("kill", name, "TERM")
        wait_until(lambda: oci.state(name)["status"] == "stopped", "the guest's end")
        assert "DENIED" not in output_of("dmesg")

        unloaded = oci.run("true", process={"apparmorProfile": "crio-default"})
        assert unloaded.status == 1 and "can't apply the AppArmor profile 'crio-default'" in unloaded.stderr
    finally:
        oci.close()
