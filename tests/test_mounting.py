"""A program may mount as under Docker, and no mount lifts a restriction. tests/linux/mounts.c has Linux's rules."""

import pytest

PROGRAMS = ["/bin/busybox", "/usr/bin/mount", "/usr/bin/unshare", "/usr/bin/findmnt"]


@pytest.fixture
def outcomes(linux):
    """Runs each of busybox's commands in one shell, and returns whether it succeeded."""

    def run(commands, *options):
        script = "".join(f"{command} >&2; echo $?;" for command in commands)
        result = linux.run(linux.build(*PROGRAMS), "busybox", "sh", "-c", script, options=["--network=none", *options])
        return {command: status == "0" for command, status in zip(commands, result.stdout.split(), strict=True)}

    return run


def test_mounting_takes_the_capability(outcomes):
    commands = ["mount -t tmpfs x /tmp", "umount /dev/shm", "unshare -m true", "pivot_root /dev /dev/shm"]
    assert not any(outcomes(commands).values())


def test_real_tools_mount_and_list(outcomes):
    commands = [
        "mkdir /a /p /s",
        "/usr/bin/mount -t tmpfs -o size=1m,noexec mine /a",
        "/usr/bin/findmnt -n -S mine -O noexec -M /a",
        "/usr/bin/mount -t proc proc /p && test -e /p/1/status",
        "/usr/bin/mount -t sysfs sysfs /s && test -d /s/devices",
        "/usr/bin/unshare -m --mount-proc busybox umount /a && /usr/bin/findmnt /a",
        "umount /a /p /s && ! /usr/bin/findmnt /a",
    ]
    assert outcomes(commands, "--cap-add=SYS_ADMIN") == dict.fromkeys(commands, True)


def test_no_mount_lifts_what_the_user_restricted(outcomes):
    expected = {
        "mount -o remount,rw /": False,
        "mount -o remount,bind,rw /data": False,
        "mount -o remount,exec /tmp": False,
        "umount -l /data": False,
        "umount /etc/hostname": False,
        "mkdir /tmp/a && mount --move /data /tmp/a": False,
        "mount --bind /data /tmp/a": True,
        "mount -o remount,bind,rw /tmp/a": False,
        "unshare -m busybox mount -o remount,rw /data": False,
        "touch /tmp/a/f": False,
        "mount --bind / /tmp/a": True,
        "touch /tmp/a/f2": False,
        "mount -o remount,ro,noexec,nosuid,nodev /tmp && mount -o remount,rw,noexec,nosuid,nodev /tmp": True,
    }
    assert outcomes(list(expected), "--privileged", "--read-only", "--tmpfs=/tmp", "-v", "data:/data:ro") == expected
