"""Each field of a configuration that restricts a container is enforced, or else refused."""

import json
import os
import shutil
from pathlib import Path

import pytest
from framework.guest import BUILD
from framework.images import output_of
from framework.oci import capabilities
from harness.archives import add_file, add_program

MKDIR, UMASK, GETPPID, GETPGID, CLONE3 = "83", "95", "110", "121", "435"


@pytest.fixture(scope="module")
def root(container_root, tmp_path_factory):
    """With the program `attempt` as `try`, and the usual link to /run."""
    root = shutil.copytree(container_root, tmp_path_factory.mktemp("restricted") / "root", symlinks=True)
    add_program(root, str(program := BUILD / "tests/linux/guest/attempt"))
    add_file(root, program, "/bin/try")
    for path in "/srv/app/code", "/srv/app/secret", "/srv/keys/key":
        add_file(root, root / "etc/passwd", path)
    (root / "var").mkdir()
    (root / "var/run").symlink_to("../run")
    return root


@pytest.fixture
def box(oci, root):
    oci.root = root
    return oci


def tmpfs(path, *options):
    return {"destination": path, "type": "tmpfs", "options": options}


def bind(source, path, *options):
    return {"destination": path, "source": str(source), "options": ["rbind", *options]}


def test_capabilities_are_those_listed(box):
    def chown(sets, user=0, **more):
        process = {"user": {"uid": user, "gid": 0}, **more}
        words = box.bundle("try", "chown", "/tmp", process=process)
        config = json.loads((path := words[1] / "config.json").read_text())
        config["process"]["capabilities"] = sets and capabilities("CHOWN", sets.split())
        path.write_text(json.dumps(config))
        return box.must("run", *words).strip()

    assert [chown(None), chown("effective permitted"), chown("bounding")] == ["EPERM", "EPERM", "ok"]
    assert chown("bounding", noNewPrivileges=True) == "EPERM"
    assert chown("bounding effective permitted", user=5) == "EPERM"
    assert chown("bounding permitted inheritable ambient", user=5) == "ok"


def test_exec_has_its_own_capabilities_and_limits_and_the_containers_profile(box, tmp_path):
    profile = {"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [{"names": ["mkdir"], "action": "SCMP_ACT_ERRNO"}]}
    limit = {"type": "RLIMIT_NOFILE", "soft": 70, "hard": 70}
    name = box.start("sleep", "1000", process={"rlimits": [limit]}, linux={"seccomp": profile})
    script = f"try chown /tmp name x {MKDIR} 0; ulimit -n; grep NoNewPrivs /proc/self/status | cut -f2"
    assert box.must("exec", name, "sh", "-c", script).split() == ["ok", "EPERM", "EPERM", "70", "0"]
    words = ["exec", "--cap=CAP_SYS_ADMIN", "--no-new-privs", name, "sh", "-c", script]
    assert box.must(*words).split() == ["ok", "ok", "EPERM", "70", "1"]
    process = {"args": ["/bin/sh", "-c", script], "capabilities": {}, "rlimits": [limit | {"soft": 60}]}
    (tmp_path / "process.json").write_text(json.dumps(process))
    assert box.must("exec", "-p", tmp_path / "process.json", name).split() == ["EPERM", "EPERM", "EPERM", "60", "0"]


def test_seccomp_profile_judges_calls_and_arguments(box):
    def rule(name, action, *comparisons, **more):
        args = [{"index": 0, "op": f"SCMP_CMP_{op}", "value": a, "valueTwo": b} for op, a, b in comparisons]
        return {"names": [name], "action": f"SCMP_ACT_{action}", "args": args, **more}

    names = (BUILD.parent / "solo5/abi/src/call_names.txt").read_text().split()[: int(CLONE3)]
    rules = [
        {"names": sorted({*names} - {"-", "mkdir", "umask", "getpgid", "chroot"}), "action": "SCMP_ACT_ALLOW"},
        rule("umask", "ALLOW", ("EQ", 1, 0), ("EQ", 2, 0)),
        rule("getpgid", "ERRNO", ("MASKED_EQ", 0xF0, 0x10), errnoRet=34),
        rule("chroot", "KILL_PROCESS"),
        rule("getppid", "KILL_PROCESS"),
    ]
    profile = {"defaultAction": "SCMP_ACT_ERRNO", "defaultErrnoRet": 33, "syscalls": rules}
    script = f"""try {MKDIR} 0 {UMASK} 1 {UMASK} 3 {UMASK} 2 {UMASK} 0x100000001 {GETPGID} 0x11f {GETPGID} 0
        try {GETPPID} 0 {CLONE3} 0 chroot /; echo $?"""
    assert box.shell(script, linux={"seccomp": profile}).split() == [
        "EDOM",
        "ok",
        "EDOM",
        "ok",
        "EDOM",
        "ERANGE",
        "EDOM",
        "ok",
        "ENOSYS",
        "159",
    ]


def test_mounts_are_made_in_order_through_links(box, tmp_path):
    (source := tmp_path / "secrets").mkdir()
    (source / "token").write_text("seen\n")
    mounts = [tmpfs("/var/run"), bind(source, "/run/secrets")]
    assert box.shell("cat /run/secrets/token /var/run/secrets/token", mounts=mounts) == "seen\nseen\n"
    assert box.shell("ls /run", mounts=mounts[::-1]) == ""
    # The tmpfs hides only the link, and not where that led.
    assert box.shell("cat /run/token; ls /var", mounts=[bind(source, "/var/run"), tmpfs("/var")]) == "seen\n"


def test_mounts_have_their_flags_and_sizes(box, tmp_path):
    shutil.copy(box.root / "bin/try", tmp_path)
    mounts = [
        bind(tmp_path, "/a", "rnoexec"),
        bind(tmp_path, "/b", "noexec", "exec"),
        tmpfs("/dev/shm", "nosuid", "noexec", "nodev", "size=8k"),
        {"destination": "/proc", "type": "proc", "options": ["ro"]},
    ]
    script = """try exec /a/try map /b/try flags /dev/shm write /proc/self/comm
        head -c 20000 /dev/zero >/dev/shm/f; stat -c %s /dev/shm/f"""
    assert box.shell(script, mounts=mounts).split() == ["EACCES", "ok", "ok", "EROFS", "8192"]


def test_read_only_paths_cant_be_changed(box):
    linux = {"readonlyPaths": ["/srv/app", "/etc/passwd", "/m", "/proc/sys", "/nowhere"]}
    script = """try write code write /srv/app/new chown . write /etc/passwd write /m/new
        try read code write /srv/app/cache/new write /srv/new write /etc/group read /proc/sys/kernel/ostype
        ln code ../link || mv /srv/app /srv/other || echo kept"""
    output = box.shell(script, linux=linux, process={"cwd": "/srv/app"}, mounts=[tmpfs("/srv/app/cache"), tmpfs("/m")])
    assert output.split() == ["EROFS"] * 5 + ["ok"] * 5 + ["kept"]


def test_dev_has_its_size_and_mode(box):
    script = "head -c 20000 /dev/zero >/dev/f; stat -c %s /dev/f; stat -c %a /dev"
    assert box.shell(script, mounts=[tmpfs("/dev", "nosuid", "size=8k", "mode=750")]).split() == ["8192", "750"]


def test_masked_paths_show_nothing(box):
    masked = ["/srv/keys", "/srv/app/secret", "/proc/meminfo", "/proc/sys/kernel/ostype", "/sys/kernel", "/proc/kcore"]
    script = """cat /srv/app/secret /proc/meminfo /proc/sys/kernel/ostype; ls /srv/keys /sys/kernel | grep -v :
        rm /srv/app/secret || try write /srv/keys/new read /proc/sys/kernel/osrelease"""
    linux = {"maskedPaths": masked, "readonlyPaths": ["/proc/sys", "/srv"]}
    assert box.shell(script, linux=linux).split() == ["EROFS", "ok"]


def test_file_can_be_bound_in_proc(box, tmp_path):
    (source := tmp_path / "uptime").write_text("1 2\n")
    assert box.shell("cat /proc/uptime", mounts=[bind(source, "/proc/uptime")]) == "1 2\n"


def test_devices_are_nodes_without_the_hosts_drivers(box):
    devices = [
        {"path": "/dev/sink", "type": "c", "major": 1, "minor": 3, "fileMode": 0o640, "gid": 6},
        {"path": "/dev/net/tun", "type": "c", "major": 10, "minor": 200},
    ]
    output = box.shell("stat -c '%a %g' /dev/sink; try write /dev/sink read /dev/net/tun", linux={"devices": devices})
    assert output.split() == ["640", "6", "ok", "ENXIO"]


def test_low_ports_take_a_capability_unless_a_sysctl_opens_them(box):
    user, opened = {"user": {"uid": 5, "gid": 5}}, {"sysctl": {"net.ipv4.ip_unprivileged_port_start": "80"}}
    assert box.shell("try bind 80") == "ok\n"
    assert box.shell("try bind 1023 bind 1024 bind 0", process=user).split() == ["EACCES", "ok", "ok"]
    assert box.shell("try bind 79 bind 80", process=user, linux=opened).split() == ["EACCES", "ok"]


def test_longest_backlog_is_a_sysctl(box):
    read = "read -r most </proc/sys/net/core/somaxconn; echo $most"
    assert box.shell(read, linux={"sysctl": {"net.core.somaxconn": "9000"}}) == "9000\n"


def test_the_groups_that_may_ping_are_a_sysctl(box):
    user, groups = {"user": {"uid": 5, "gid": 5}}, "net.ipv4.ping_group_range"
    for allowed, outcome in ("0 4", "EACCES"), ("5 5", "ok"):
        answers = box.shell("try icmp ping icmp raw", process=user, linux={"sysctl": {groups: allowed}})
        assert answers.split() == [outcome, "EPERM"]


def test_names_and_priorities_are_as_given(box):
    process = {"scheduler": {"policy": "SCHED_BATCH", "nice": 19}, "ioPriority": {"class": "IOPRIO_CLASS_IDLE"}}
    pid = box.state(box.start("sleep", "1000", process=process))["pid"]
    assert (os.sched_getscheduler(pid), os.getpriority(os.PRIO_PROCESS, pid)) == (os.SCHED_BATCH, 19)
    assert output_of("ionice", "-p", pid) == "idle\n"
    assert box.shell("try domain example.org", domainname="example.org") == "ok\n"


def test_what_engines_send_by_default_is_taken(box):
    process = {"apparmorProfile": "containers-default-0.50.1", "selinuxLabel": "system_u:system_r:container_t:s0:c1,c2"}
    if Path("/proc/self/attr/apparmor/current").exists():
        # There the profile would have to be loaded, which test_oci_apparmor.py does.
        process["apparmorProfile"] = "unconfined"
    resources = {"devices": [{"allow": False, "access": "rwm"}], "blockIO": {}, "memory": {"disableOOMKiller": False}}
    linux = {"sysctl": {"net.ipv4.ping_group_range": "0 0"}, "resources": resources, "rootfsPropagation": "rprivate"}
    assert box.shell("echo up", process=process, linux=linux) == "up\n"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"process": {"apparmorProfile": "mine"}}, "no AppArmor to enforce the profile 'mine'"),
        ({"process": {"apparmorProfile": "docker-default-strict"}}, "no AppArmor"),
        ({"process": {"apparmorProfile": "containers-default-mine"}}, "no AppArmor"),
        ({"process": {"selinuxLabel": "u:r:mine_t:s0"}}, "no SELinux"),
        ({"process": {"scheduler": {"policy": "SCHED_FIFO"}}}, "can't run under 'SCHED_FIFO'"),
        ({"process": {"ioPriority": {"class": "IOPRIO_CLASS_BE", "priority": 8}}}, "from 0 to 7"),
        ({"linux": {"seccomp": {"defaultAction": "SCMP_ACT_NOTIFY"}}}, "'SCMP_ACT_NOTIFY' is no action"),
        ({"linux": {"sysctl": {"kernel.shmmax": "1"}}}, "no sysctl 'kernel.shmmax'"),
        ({"linux": {"personality": {"domain": "LINUX32"}}}, "personality"),
        ({"linux": {"intelRdt": {"closID": "a"}}}, "linux.intelRdt"),
        ({"linux": {"memoryPolicy": {"mode": "MPOL_BIND"}}}, "linux.memoryPolicy"),
        ({"linux": {"netDevices": {"eth9": {}}}}, "linux.netDevices"),
        ({"linux": {"timeOffsets": {"monotonic": {"secs": 1}}}}, "linux.timeOffsets"),
        ({"linux": {"resources": {"network": {"classID": 1}}}}, "resources.network"),
        ({"linux": {"resources": {"memory": {"disableOOMKiller": True}}}}, "disableOOMKiller"),
        ({"mounts": [bind("/", "/m", "idmap")]}, "idmap"),
        ({"mounts": [tmpfs("/m", "nr_inodes=1")]}, "no option 'nr_inodes=1'"),
    ],
)
def test_field_that_cant_be_held_is_refused(box, changes, cause):
    assert cause in box.refusal("true", **changes)
