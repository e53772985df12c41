"""What the options of `run` restrict is restricted. tests/linux has what programs do to themselves."""

import json

import pytest
from framework.guest import BUILD
from framework.instances import Commands

ATTEMPT = BUILD / "tests/linux/guest/attempt"
MKDIR, UMASK, GETPPID = "83", "95", "110"


@pytest.fixture(scope="module")
def image(images):
    return images.build(ATTEMPT, "/bin/busybox")


@pytest.fixture
def shell(linux, image):
    """Returns the words that a script prints. `try` is the program `attempt`."""

    def run(script, *options):
        script = f"try() {{ {ATTEMPT} $*; }}; {script}"
        result = linux.run(image, "busybox", "sh", "-c", script, options=["--network=none", *options])
        assert result.status == 0, result.stderr
        return result.stdout.split()

    return run


@pytest.mark.parametrize(
    ("options", "effective", "outcomes"),
    [
        ([], 0xA80425FB, "ok ok ok EPERM ok ok"),
        (["--cap-drop=ALL"], 0, "EPERM EPERM EPERM EPERM ok EPERM"),
        (["--cap-drop", "all", "--cap-add", "chown"], 1, "ok EPERM EPERM EPERM ok EPERM"),
        (["--cap-drop=CAP_MKNOD", "--cap-add=SYS_ADMIN"], 0xA02425FB, "ok EPERM ok ok ok ok"),
        (["--privileged"], (1 << 41) - 1, "ok ok ok ok ok ok"),
        (["--cap-add=ALL", "--user=5"], 0, "EPERM EPERM EPERM EPERM ok EPERM"),
    ],
)
def test_capabilities_are_dockers(shell, options, effective, outcomes):
    attempts = "chown /tmp mknod /tmp/null chroot / name box bind 80 become 9"
    words = shell(f"busybox grep CapEff /proc/self/status; try {attempts}", *options)
    assert (int(words[1], 16), words[2:]) == (effective, outcomes.split())


def test_root_without_capabilities_is_kept_from_others_files_and_processes(shell):
    script = f"""umask 077; echo >/tmp/f; try chown /tmp/f read /tmp/f
        try read /proc/1/root/tmp; {ATTEMPT} become 9 read /proc/1/root/tmp; true"""
    assert shell(script, "--cap-drop=DAC_OVERRIDE") == ["ok", "EACCES", "ok", "ok", "EACCES"]


def test_limits_and_read_only_root_arrive(shell):
    script = "ulimit -Sn; ulimit -Hn; try write /tmp/f write /run/f write /dev/shm/f"
    assert shell(script, "--ulimit", "nofile=50:60", "--read-only", "--tmpfs=/run") == ["50", "60", "EROFS", "ok", "ok"]


def test_shared_memory_has_dockers_flags_unless_the_user_mounts_it(shell):
    script = f"busybox cp {ATTEMPT} /dev/shm/p; busybox grep /dev/shm /proc/mounts; try map /dev/shm/p"
    *_, flags, _, _, outcome = shell(script)
    assert ({"noexec", "nosuid", "nodev"} <= set(flags.split(",")), outcome) == (True, "EPERM")
    assert shell(script, "--tmpfs=/dev/shm:exec")[-1] == "ok"


PROFILE = {
    "defaultAction": "SCMP_ACT_ALLOW",
    "syscalls": [
        {"names": ["mkdir", "of_another_architecture"], "action": "SCMP_ACT_ERRNO", "errnoRet": 33},
        {"name": "umask", "action": "SCMP_ACT_ERRNO", "excludes": {"caps": ["CAP_SYS_ADMIN"]}},
    ],
}


def test_seccomp_profile_is_applied(shell, tmp_path):
    (profile := tmp_path / "profile.json").write_text(json.dumps(PROFILE))
    script, option = f"try {MKDIR} 0 {UMASK} 0", f"--security-opt=seccomp={profile}"
    assert shell(script, option) == ["EDOM", "EPERM"]
    assert shell(script, option, "--cap-add=SYS_ADMIN") == ["EDOM", "ok"]
    assert shell(script, option, "--security-opt=seccomp=unconfined") == ["EFAULT", "ok"]


def test_strict_mode_kills_for_any_other_call(shell):
    assert shell(f"try strict 0 {GETPPID} 0; echo $?") == ["ok", "137"]


def test_instance_keeps_its_restrictions_for_restarts_and_exec(linux, image, tmp_path):
    docker = Commands(linux.guests, linux.home)
    (profile := tmp_path / "profile.json").write_text(json.dumps(PROFILE))
    options = ["--network=none", "--cap-drop=ALL", "--security-opt", f"seccomp={profile}", "--ulimit=nofile=50"]
    docker("create", "--name=box", *options, "--security-opt=no-new-privileges", image, "busybox", "sleep", "1000")
    profile.unlink()
    try:
        assert docker.attempt("start", "box").status == 0
        script = f"{ATTEMPT} {MKDIR} 0 chown /tmp; ulimit -n; busybox grep NoNewPrivs /proc/self/status"
        assert docker("exec", "box", "busybox", "sh", "-c", script).split() == [
            "EDOM",
            "EPERM",
            "50",
            "NoNewPrivs:",
            "1",
        ]
        assert docker("exec", "--privileged", "box", ATTEMPT, "chown", "/tmp") == "ok"
    finally:
        docker("rm", "--force", "box")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--cap-add=FLY", "expected a capability"),
        ("--ulimit=nofile=2:1", "expected NAME=SOFT[:HARD]"),
        ("--security-opt=apparmor=mine", "a guest has no AppArmor"),
        ("--security-opt=seccomp=/nowhere", "can't read the profile"),
        ("--security-opt=seccomp=/dev/zero", "limit of 1 MiB"),
        ("--security-opt=seccomp={}", "missing field `defaultAction`"),
        ('--security-opt=seccomp={"defaultAction": "SCMP_ACT_NOTIFY"}', "no action that a guest has"),
        ("--tmpfs=/run:nr_inodes=5", "no option 'nr_inodes=5'"),
    ],
)
def test_restriction_that_cant_be_held_is_refused(linux, image, option, cause):
    Commands(linux.guests, linux.home).refuse("run", option, image, "busybox", "true", cause=cause)


@pytest.mark.parametrize("kind", ["volume", "folder", "tmpfs"])
def test_noexec_and_nosymfollow_hold_on_any_mount(shell, tmp_path, kind):
    mount = {"volume": "-vdata:/m:", "folder": f"-v{tmp_path}:/m:", "tmpfs": "--tmpfs=/m:"}[kind]
    script = f"""cd /m; busybox cp {ATTEMPT} p; busybox ln -sf p link
        try read p read link access p map p protect p exec ./p"""
    assert shell(script, f"{mount}noexec,nosymfollow") == ["ok", "ELOOP", "EACCES", "EPERM", "EACCES", "EACCES"]
    assert shell(script, f"{mount}exec") == ["ok"] * 5


@pytest.mark.parametrize("mount", ["-vdata:/m:", "--tmpfs=/m:exec,"])
def test_nosuid_nodev_and_no_new_privileges_hold(shell, mount):
    script = f"""cd /m; busybox rm -f *; busybox cp {ATTEMPT} p; busybox chown 7 p; busybox chmod 4755 p
        try mknod null read null; ./p chroot /"""
    assert shell(script, f"{mount}suid,dev") == ["ok", "ok", "EPERM"]
    assert shell(script, f"{mount}nosuid,nodev") == ["ok", "EACCES", "ok"]
    assert shell(script, f"{mount}suid,dev", "--security-opt=no-new-privileges") == ["ok", "ok", "ok"]


def test_programs_see_a_mounts_flags(shell):
    words = shell("try flags /m flags /; busybox grep ' /m ' /proc/mounts", "--tmpfs=/m")
    assert words[:2] == ["ok", "EDOM"] and words[5].startswith("rw,nosuid,nodev,noexec,")
