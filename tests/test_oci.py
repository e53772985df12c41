"""solo5-nabla-oci, called directly: a container's life, its process, its mounts, hooks and refusals."""

import fcntl
import json
import os
import shutil
import signal
import struct
import termios
from pathlib import Path

import pytest
from framework.guest import BUILD, wait_until
from framework.oci import NAMESPACES, console_socket, read_until
from framework.process import memory_of_host, status
from harness.enclosure import why_not_here


def wait_for_stop(oci, name):
    wait_until(lambda: oci.state(name)["status"] == "stopped", "the container's end")


def bind(source, destination, *options):
    return {"type": "bind", "source": str(source), "destination": destination, "options": ["rbind", *options]}


def test_life_cycle(oci):
    pid_file = oci.folder / "pid"
    script = "trap 'echo leaving; exit' TERM; echo ready; sleep 1000 & wait"
    name = oci.create("sh", "-c", script, options=["--pid-file", pid_file], annotations={"a": "b"})
    state = oci.state(name)
    assert (state["status"], state["pid"], state["annotations"]) == ("created", int(pid_file.read_text()), {"a": "b"})
    assert state["bundle"] == str(oci.folder / name) and "ready" not in oci.output(name)
    assert "already exists" in oci("create", "--bundle", state["bundle"], name).stderr

    oci.must("start", name)
    wait_until(lambda: "ready" in oci.output(name), "the script")
    assert oci.state(name)["status"] == "running" and oci.state(name)["pid"] == state["pid"]
    assert "which is running" in oci("start", name).stderr and "--force" in oci("delete", name).stderr
    pids = json.loads(oci.must("ps", "--format", "json", name))
    assert pids[0] == state["pid"] and len(pids) > 1
    assert [it["id"] for it in json.loads(oci.must("list", "--format=json"))] == [name]

    oci.must("kill", name, "sigterm")
    wait_for_stop(oci, name)
    assert "leaving" in oci.output(name) and "container not running" in oci("kill", name, "9").stderr
    oci.must("delete", name)
    assert "does not exist" in oci("state", name).stderr and oci("delete", name).status == 1
    oci.must("delete", name, "--force")
    assert not any(Path(f"/proc/{pid}/exe").exists() for pid in pids)


def test_run_gives_the_status_and_passes_signals_on(oci):
    assert oci.run("sh", "-c", "exit 7").status == 7
    running = oci.launch("run", *oci.bundle("sh", "-c", "trap 'exit 3' USR1; echo ready; sleep 1000 & wait"))
    running.expect("ready")
    running.send_signal(signal.SIGUSR1)
    assert running.finish().status == 3 and oci.must("list", "-q") == ""


@pytest.mark.parametrize("is_started", [False, True])
def test_guest_that_spins_is_stopped_by_sigterm(oci, is_started):
    name = oci.create("sh", "-c", "echo ready; while :; do :; done")
    if is_started:
        oci.must("start", name)
        wait_until(lambda: "ready" in oci.output(name), "the loop")
    oci.must("kill", name)
    wait_for_stop(oci, name)


def test_pause_stops_every_process(oci):
    name = oci.start("sh", "-c", "sleep 1000 & echo ready; wait")
    wait_until(lambda: "ready" in oci.output(name), "the script")
    pids = json.loads(oci.must("ps", "-f", "json", name))
    for command, state, letter in ("pause", "paused", "T"), ("resume", "running", "S"):
        oci.must(command, name)
        assert oci.state(name)["status"] == state
        wait_until(lambda letter=letter: all(status(pid)["State"][0] == letter for pid in pids), state)


def test_process_gets_its_environment_user_folder_and_limits(oci):
    values = ["A=two  words", "B=\"quoted\" 'too'", "C=x=y=z", "D=déjà vu", "E=", "F=$HOME\n`id`"]
    assert oci.run("/bin/env", process={"env": values}).stdout == "\n".join([*values, "HOME=/root\n"])
    process = {
        "user": {"uid": 65534, "gid": 5, "additionalGids": [7, 8], "umask": 0o27},
        "cwd": "/made/here",
        "rlimits": [{"type": "RLIMIT_NOFILE", "soft": 77, "hard": 99}],
    }
    script = "id -u; id -G; umask; pwd; echo $HOME; ulimit -n; ulimit -Hn; hostname"
    expected = ["65534", "5 7 8", "0027", "/made/here", "/nowhere", "77", "99", "web-1"]
    assert oci.shell(script, process=process, hostname="web-1").splitlines() == expected


def test_guest_is_sealed_in_namespaces_of_its_own_with_none_of_the_hosts_files(oci):
    names = [oci.start("sh", "-c", "echo ready; exec sleep 1000") for _ in range(2)]
    wait_until(lambda: all("ready" in oci.output(name) for name in names), "both guests")
    pids = [oci.state(name)["pid"] for name in names]
    for kind in "pid", "net", "ipc", "uts", "mnt":
        assert len({os.readlink(f"/proc/{pid}/ns/{kind}") for pid in [*pids, "self"]}) == 3
    for pid in pids:
        assert os.listdir(f"/proc/{pid}/root") == []
        assert len(Path(f"/proc/{pid}/mountinfo").read_text().splitlines()) == 1
        assert status(pid)["Seccomp"] == "2"
    if not why_not_here():
        assert [int(status(pid)["Uid"].split()[0]) for pid in pids] == [0x70000000 + pid for pid in pids]


def test_memory_limit_holds_and_zero_means_half_of_the_hosts(oci):
    def total(limit):
        linux = {"resources": {"memory": {"limit": limit}}}
        words = oci.bundle("grep", "MemTotal", "/proc/meminfo", linux=linux)
        return int(oci.must("--cgroup-manager=disabled", "run", *words).split()[1]) << 10

    assert total(64 << 20) == 64 << 20
    assert total(0) == total(-1) == pytest.approx(memory_of_host() / 2, abs=1 << 20)


def test_process_limit_holds(oci):
    script = "for i in 1 2 3 4 5 6; do sleep 1000 & echo $i; done"
    words = oci.bundle("sh", "-c", script, linux={"resources": {"pids": {"limit": 4}}})
    result = oci("--cgroup-manager=disabled", "run", *words)
    assert result.stdout.split() == ["1", "2", "3"] and "can't fork" in result.stderr


def test_mounts(oci, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (hosts := tmp_path / "hosts").write_text("10.1.1.1 db\n")
    mounts = [
        {"type": "proc", "source": "proc", "destination": "/proc"},
        {"type": "tmpfs", "source": "tmpfs", "destination": "/scratch", "options": ["mode=750", "uid=9"]},
        {"type": "tmpfs", "source": "tmpfs", "destination": "/guests", "options": ["tmpcopyup"]},
        bind(shared, "/scratch/shared"),
        bind(shared, "/kept", "ro"),
        bind(hosts, "/etc/hosts"),
    ]
    script = """
        stat -c '%a %u' /scratch; echo out >/scratch/shared/file; cat /kept/file
        echo more >>/etc/hosts; cat /etc/hosts; touch /guests/new; echo /guests/*
        for path in /kept/x /x /tmp/x; do touch $path 2>&1; done; true
    """
    assert oci.shell(script, mounts=mounts, root={"readonly": True}).splitlines() == [
        "750 9",
        "out",
        "10.1.1.1 db",
        "more",
        "/guests/hello.nabla /guests/kv.nabla /guests/new",
        *(f"touch: {path}: Read-only file system" for path in ("/kept/x", "/x", "/tmp/x")),
    ]
    assert (shared / "file").read_text() == "out\n"


def test_tmpfs_holds_no_more_than_its_size(oci):
    mounts = [{"type": "tmpfs", "destination": "/small", "options": ["size=64k"]}]
    fill = "head -c 99999 /dev/zero >/small/$name; stat -c %s /small/$name"
    script = f"for name in a b; do {fill}; done; rm /small/a; name=c; {fill}; stat -fc '%b %a' /small"
    assert oci.shell(script, mounts=mounts).split() == ["65536", "0", "65536", "16", "0"]


def test_program_is_found_through_links_and_mounts(oci, tmp_path):
    (tools := tmp_path / "tools").mkdir()
    (tools / "echo").symlink_to("../../bin/echo")
    (tools / "escape").symlink_to("/usr/bin/python3")
    changes = {"mounts": [bind(tools, "/opt/tools")], "process": {"env": ["PATH=/opt/tools"]}}
    assert oci.run("echo", "found", **changes).stdout == "found\n"
    assert "not found in $PATH" in oci.refusal("escape", **changes)


def test_console_socket_gets_a_terminal_that_may_be_resized(oci):
    script = 'while read -r line; do echo "$line: $(stty size) $(tty)"; done'
    with console_socket(oci.folder / "console") as receive:
        process = {"terminal": True, "consoleSize": {"height": 24, "width": 80}}
        name = oci.start("sh", "-c", script, process=process, options=["--console-socket", oci.folder / "console"])
        master = receive()
        os.write(master, b"first\n")
        assert "first: 24 80 /dev/" in read_until(master, "/dev/")
        fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("4H", 50, 132, 0, 0))
        wait_until(
            lambda: os.write(master, b"next\n") and "next: 50 132" in read_until(master, "/dev/"), "the new size"
        )
        assert oci.state(name)["status"] == "running"
        os.write(master, b"\x03")
        wait_for_stop(oci, name)


def test_run_in_the_foreground_relays_a_terminal(oci):
    assert oci.shell("test -t 0 && echo yes", process={"terminal": True}).endswith("yes\r\n")


def test_hooks_run_in_order_with_the_state(oci):
    def hook(step):
        script = f'{{ echo $STEP $(readlink /proc/self/ns/net); cat; echo; }} >>"{oci.folder}/hooks"'
        return [{"path": "/bin/sh", "args": ["sh", "-c", script], "env": [f"STEP={step}", "PATH=/usr/bin"]}]

    steps = ["prestart", "createRuntime", "createContainer", "poststart", "poststop"]
    assert json.loads(oci.must("features"))["hooks"] == steps
    oci.shell("true", hooks={step: hook(step) for step in steps})
    lines = (oci.folder / "hooks").read_text().splitlines()
    states = [json.loads(line) for line in lines[1::2]]
    assert [line.split()[0] for line in lines[::2]] == steps
    assert [line.split()[1] != os.readlink("/proc/self/ns/net") for line in lines[::2]] == [0, 0, 1, 0, 0]
    assert [state["status"] for state in states] == ["creating"] * 3 + ["running", "stopped"]
    assert len({state["pid"] for state in states[:4]}) == 1 and states[0]["pid"] > 1


@pytest.mark.parametrize(
    ("command", "changes", "message"),
    [
        (["nothing"], {}, "'nothing' in the container: executable file not found in $PATH"),
        (["/bin/nothing"], {}, "no such file or directory"),
        (["/etc/passwd"], {}, "permission denied"),
        (["\x1b[2J"], {}, r"'\u{1b}[2J'"),
        ([], {}, "has no command"),
        (["true"], {"ociVersion": "2.0.0"}, "only version 1"),
        (["true"], {"root": {"path": "absent"}}, "can't read the root"),
        (["true"], {"process": {"user": {"uid": -1}}}, "config.json is malformed"),
        (["true"], {"process": {"env": ["A"]}}, "not NAME=VALUE"),
        (["true"], {"process": {"cwd": "here"}}, "not an absolute path"),
        (["true"], {"process": {"terminal": True}}, "give --console-socket"),
        (["true"], {"process": {"rlimits": [{"type": "RLIMIT_X"}]}}, "no limit named 'RLIMIT_X'"),
        (["true"], {"mounts": [bind("/absent", "/data")]}, "can't mount /absent"),
        (["true"], {"mounts": [{"type": "nfs", "destination": "/data"}]}, "a guest has no 'nfs'"),
        (["true"], {"linux": {"namespaces": [{"type": "network", "path": "/absent"}]}}, "can't open the namespace"),
        (["true"], {"linux": {"namespaces": [{"type": "network", "path": "/dev/null"}]}}, "can't join the network"),
        (["true"], {"linux": {"cgroupsPath": "/a/../.."}}, "without '..'"),
        (["true"], {"annotations": {"solo5-nabla.mpk": "yes"}}, "expected auto or require or off"),
        (["true"], {"hooks": {"prestart": [{"path": "/bin/ls", "args": ["ls", "/absent"]}]}}, "cannot access"),
        (["true"], {"hooks": {"createContainer": [{"path": "/bin/false"}]}}, "hook /bin/false failed"),
        (["true"], {"hooks": {"prestart": [{"path": "/bin/sleep", "args": ["", "99"], "timeout": 1}]}}, "than its 1 s"),
    ],
)
def test_create_refuses(oci, command, changes, message):
    assert message in oci.refusal(*command, **changes)


@pytest.mark.parametrize("name", ["..", "a/b", "", "x" * 256])
def test_id_is_no_path(oci, name):
    assert "is no container's ID" in oci("delete", "--force", name).stderr


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("start --force a", "invalid option '--force'"),
        ("start a b", "'b' follows the container's ID"),
        ("kill a NOSUCH", "'NOSUCH' is no signal"),
        ("list -f xml", "--format xml: expected table or json"),
        ("create --preserve-fds 1 a", "leave out --preserve-fds"),
        ("create a --bundle", "missing argument"),
        ("exec -u ann a id", "--user ann: expected UID[:GID]"),
        ("checkpoint a", "no command 'checkpoint'"),
    ],
)
def test_bad_command_line_is_one_line_and_logged(oci, words, cause):
    result = oci(*words.split())
    assert (result.status, result.stderr.count("\n")) == (1, 1) and cause in result.stderr
    assert cause in json.loads(oci.log.read_text())["msg"]


def test_unknown_capability_is_a_warning(oci):
    result = oci.run("true", process={"capabilities": {"bounding": ["CAP_OF_A_LATER_LINUX"]}})
    assert result.status == 0 and "no capability 'CAP_OF_A_LATER_LINUX'" in result.stderr


def test_copied_file_is_read_at_start(oci, tmp_path):
    """Rootless podman and Docker write it once the network is up."""
    (hosts := tmp_path / "hosts").write_text("at create\n")
    name = oci.create("cat", "/etc/hosts", mounts=[bind(hosts, "/etc/hosts")])
    hosts.write_text("at start\n")
    oci.must("start", name)
    wait_for_stop(oci, name)
    assert oci.output(name).endswith("at start\n")


def test_first_state_of_version_1_still_serves(oci):
    """The fields are those that the first release wrote."""
    name = oci.start("sleep", "1000")
    record = json.loads((path := oci.folder / "state" / name / "state.json").read_text())
    fields = "version bundle rootfs created annotations hooks cgroup network creator guest paused"
    user = {"uid": 7, "gid": 8, "umask": None, "additionalGids": []}
    process = {"terminal": False, "consoleSize": None, "user": user, "args": ["sleep"], "env": ["PATH=/bin", "A=old"]}
    process |= {"cwd": "/etc", "rlimits": [], "oomScoreAdj": None}
    path.write_text(json.dumps({field: record[field] for field in fields.split()} | {"process": process}))
    assert oci.state(name)["status"] == "running"
    assert oci.must("exec", name, "sh", "-c", "echo $A $PWD $(id -u)") == "old /etc 7\n"


def test_configuration_may_start_with_a_byte_order_mark(oci):
    words = oci.bundle("echo", "read")
    config = words[1] / "config.json"
    config.write_bytes(b"\xef\xbb\xbf" + config.read_bytes().replace(b", ", b",\r\n"))
    assert oci.must("run", *words) == "read\n"


def test_killed_create_leaves_what_delete_removes(oci):
    noted = oci.folder / "noted"
    hook = {"path": "/bin/sh", "args": ["sh", "-c", f"cat >{noted}; kill -9 $PPID"]}
    *words, name = oci.bundle("true", hooks={"prestart": [hook]})
    # It returns once the container's process has closed its streams too.
    assert oci("create", *words, name).status == 137
    assert oci.state(name)["status"] == "stopped" and json.loads(noted.read_text())["id"] == name
    oci.must("delete", name)


def test_user_who_is_not_root_runs_and_enters_a_container(public_oci):
    oci, mapping = public_oci, [{"containerID": 0, "hostID": 54321, "size": 1}]
    oci.inside = ["setpriv", "--reuid=54321", "--regid=54321", "--clear-groups"]
    linux = {"namespaces": [*NAMESPACES, {"type": "user"}], "uidMappings": mapping, "gidMappings": mapping}
    name = oci.start("sleep", "1000", linux={**linux, "resources": {"memory": {"limit": 64 << 20}}})
    assert oci.must("exec", name, "sh", "-c", "id -u | cat") == "0\n"
    assert "offers no cgroup for memory" in oci.log.read_text()
    for cpu, file in ({"quota": 5000}, "cpu.max"), ({"cpus": "0"}, "cpuset.cpus"):
        assert f"offers no cgroup for {file}" in oci.refusal("true", linux={**linux, "resources": {"cpu": cpu}})


def test_engines_user_writes_their_folder_though_its_group_is_not_mapped(public_oci):
    """The mapping is that of rootless podman's `--userns keep-id`, to which the user is 0."""
    oci = public_oci
    shutil.copy(BUILD / "lib/solo5-nabla/fileserver", oci.folder / "lib/solo5-nabla")
    (shared := oci.folder / "shared").mkdir(0o700)
    (shared / "old").write_text("old\n")
    for path in shared, shared / "old":
        os.chown(path, 0, 5000)
    mapping = [{"containerID": 0, "hostID": 200000, "size": 1000}, {"containerID": 1000, "hostID": 0, "size": 1}]
    linux = {"namespaces": [*NAMESPACES, {"type": "user"}], "uidMappings": mapping, "gidMappings": mapping}
    how = {"linux": linux, "mounts": [bind(shared, "/data")], "process": {"user": {"uid": 1000, "gid": 1000}}}
    assert (
        oci.shell("cd /data; echo more >>old; chmod 600 old; echo new >new; cat old new", **how) == "old\nmore\nnew\n"
    )
    assert ((shared / "new").stat().st_uid, (shared / "new").stat().st_gid) == (0, 0)


def test_user_namespace_shows_owners_as_mapped(public_oci):
    oci = public_oci
    mapping = [{"containerID": 0, "hostID": 200000, "size": 65536}]
    linux = {"namespaces": [*NAMESPACES, {"type": "user"}], "uidMappings": mapping, "gidMappings": mapping}
    name = oci.start("sh", "-c", "stat -c 'owner %u' /etc/passwd; exec sleep 1000", linux=linux)
    wait_until(lambda: "owner" in oci.output(name), "the script")
    assert "owner 65534" in oci.output(name)
    assert 200000 <= int(status(oci.state(name)["pid"])["Uid"].split()[0]) < 265536
    assert oci.must("exec", name, "echo", "inside") == "inside\n"
