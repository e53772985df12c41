"""The shipped unit under a real systemd, which runs in namespaces of its own inside the lab."""

import json
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from framework.blkserver import OK, blkserver_command
from framework.guest import BUILD, wait_until

pytestmark = [pytest.mark.lab, pytest.mark.full]

# Only this unit is known, so that nothing of the host's starts.
BOOT = """
mount --bind "$3" /etc/default && mount -t tmpfs none /run && mount --bind "$1/bin" /usr/local/bin
umount /sys/fs/cgroup && mount -t cgroup2 cgroup2 /sys/fs/cgroup
echo "STORE=$2" >/etc/default/solo5-blkserver
mkdir /run/solo5-blkserver && mount --bind /etc/default/sockets /run/solo5-blkserver
mkdir /run/units && cp "$1/share/solo5-nabla/systemd/solo5-blkserver.service" /run/units
for name in sysinit basic; do printf '[Unit]\\nDescription=Nothing\\n' >/run/units/$name.target; done
exec env -i container=other SYSTEMD_UNIT_PATH=/run/units SYSTEMD_GENERATOR_PATH=/run/none \\
    /lib/systemd/systemd --system --log-target=kmsg --show-status=no --unit=solo5-blkserver.service
"""


@pytest.fixture
def systemd(nvme, tmp_path):
    """Its process id."""
    assert blkserver_command("format", nvme).returncode == 0
    group = Path("/sys/fs/cgroup/systemd-test")
    group.mkdir()
    (tmp_path / "sockets").mkdir()
    enter = ["sh", "-c", f'echo $$ >{group}/cgroup.procs && exec "$@"', "sh"]
    unshare = ["unshare", "--pid", "--kill-child", "--mount-proc", "--cgroup", "--uts"]
    with subprocess.Popen([*enter, *unshare, "sh", "-ec", BOOT, "sh", BUILD, nvme, tmp_path]) as outer:
        try:
            yield int(wait_until(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text, "systemd"))
        finally:
            outer.kill()
    wait_until(lambda: "populated 0" in (group / "cgroup.events").read_text(), "its processes to end")


def test_a_guest_keeps_its_volume_through_a_restart_and_a_crash(systemd, remote, tmp_path):
    server = SimpleNamespace(socket=tmp_path / "sockets/socket")

    def systemctl(*words):
        command = ["nsenter", f"--target={systemd}", "--mount", "--pid", "systemctl", *words, "solo5-blkserver"]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    def do(*words):
        result = blkserver_command("--socket", server.socket, *words)
        assert result.returncode == 0, result.stderr
        return result.stdout

    wait_until(server.socket.exists, "the server")
    systemctl("start")
    do("volume", "create", "v", "--size=1M")
    do("volume", "create", "ram", "--size=4M", "--ram")
    guest = remote("v", server=server)
    for value, words in enumerate([["restart"], ["kill", "--signal=KILL"]], 1):
        assert guest.write(0, 4096, value) == OK
        systemctl(*words)
        assert (guest.read(0, 4096), guest.flush()) == (value, OK)
    assert systemctl("show", "--value", "--property=NRestarts") == "1"
    assert json.loads(do("status", "--json"))["store"]["direct"]
    assert guest.exit().stderr == ""
