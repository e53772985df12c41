"""Real debuggers and monitors work inside a guest. tests/linux/tracing.c has the rules of ptrace."""

import json
import re

import pytest
from framework.guest import BUILD

TOOLS = ["strace", "ps", "top", "free", "vmstat", "ionice", "lsof", "lscpu", "lslocks", "flock", "dmesg", "ipcmk"]
PROGRAMS = ["/bin/busybox", "/bin/dash", "/bin/sleep", "/bin/cat", "/sbin/sysctl", *(f"/usr/bin/{it}" for it in TOOLS)]
DEBUGGED = BUILD / "tests/linux/guest/debugged"
WAIT_FOR_SLEEP = "sleep 1000 & until busybox grep -q '(sleep) S' /proc/$!/stat; do :; done"


@pytest.fixture
def image(linux):
    return linux.build(*PROGRAMS, copy={"/lib/terminfo/d/dumb": "/lib/terminfo/d/dumb"})


@pytest.fixture
def shell(linux, image):
    """Runs a script, all of which must succeed."""

    def run(script, *options):
        result = linux.run(image, "dash", "-ec", script, options=["--network=none", *options])
        assert result.status == 0, result.stdout + result.stderr
        return result

    return run


@pytest.mark.parametrize("way", ["", "--seccomp-bpf"])
def test_strace_follows_children(shell, way, either_way):
    script = f"strace -f {way} -e trace=execve,openat,write dash -c 'echo one | cat; cat /absent; exit 0'"
    result = shell(script, *either_way)
    assert result.stdout == "one\n"
    assert len(re.findall(r'execve\("(/usr)?/bin/cat"', result.stderr)) == 2
    assert result.stderr.count(r'write(1, "one\n", 4') == 2
    assert 'openat(AT_FDCWD, "/absent", O_RDONLY) = -1 ENOENT' in result.stderr
    assert re.findall(r"exited with (\d)", result.stderr) == ["0", "0", "1", "0"]


def test_strace_attaches_and_leaves(shell):
    script = f"""{WAIT_FOR_SLEEP}; sleeper=$!; : >/log
        strace -o /log -p $sleeper & until busybox grep -q restart_syscall /log; do sleep 0.01; done
        kill $!; wait $! || :; cat /log; echo; busybox grep TracerPid /proc/$sleeper/status"""
    lines = shell(script).stdout.split("\n")
    assert lines[0].startswith("restart_syscall(<... resuming interrupted")
    assert "TracerPid:\t0" in lines


def debug(linux, debian, script):
    options = ["--network=none", "-v", f"{DEBUGGED}:/debugged:ro"]
    result = linux.run(debian, "sh", "-ec", script, options=options)
    assert result.status == 0, result.stdout + result.stderr
    assert "Can't read" not in result.stderr
    return result.stdout


def gdb(*commands):
    return "gdb -q -batch " + " ".join(f"-ex '{command}'" for command in commands)


@pytest.mark.full
def test_gdb_breaks_steps_and_calls(linux, debian):
    commands = ["break add", "run", "bt", "info threads", "delete", "print add(20, 22)", "set var total = 100"]
    output = debug(linux, debian, gdb(*commands, "next", "finish", "stepi", "continue") + " /debugged")
    assert re.search(r"#0 +add \(.*\n#1 .* in work ", output), output
    assert len(re.findall(r"^[* ] +\d +Thread ", output, re.MULTILINE)) == 2, output
    for line in "$1 = 42", "Value returned is $2 = 3", "total 103", "exited normally":
        assert line in output


@pytest.mark.full
def test_gdb_attaches_to_every_thread(linux, debian):
    script = f"""mkfifo /in; /debugged wait </in >/out & exec 3>/in; until [ -s /out ]; do sleep 0.01; done
        {gdb("thread apply all bt", "print add(2, 3)", "set var total = 50")} -p $!; echo >&3; wait $!; cat /out"""
    output = debug(linux, debian, script)
    for text in " in work (", " in main (", "$1 = 5", "total 53":
        assert text in output


def test_monitors_read_what_they_need(shell):
    script = f"""{WAIT_FOR_SLEEP}
        ps -o stat=,wchan=,tty=,comm= -p $!
        top -bn1 | busybox grep Tasks
        free -m | busybox awk '/Mem/ {{print $2}}'
        vmstat -s | busybox head -1
        vmstat | busybox tail -1 | busybox wc -w
        ionice -c2 -n6 -p $!; ionice -p $!
        lscpu -p=cpu,core,socket,node | busybox grep -m1 ^0
        busybox zcat /proc/config.gz | busybox grep _AIO
        dmesg"""
    result = shell(script, "-m", "256m")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert re.fullmatch(r"Tasks: \d total, .* 0 zombie", lines.pop(1))
    assert lines[:4] == ["S - ? sleep", "256", "262144 K total memory", "17"]
    assert lines[4:] == ["best-effort: prio 6", "0,0,0,0", "CONFIG_AIO=y"]
    assert result.stderr == ""


def test_lsof_shows_access_and_locks(shell):
    script = "exec 4>/written 5</written; flock 4; lsof -a -p $$ -d 4,5 -F fal; lslocks -no type,mode,path"
    assert shell(script).stdout.split() == ["p1", "f4", "aw", "lW", "f5", "ar", "lW", "FLOCK", "WRITE", "/written"]


def test_settings_take_effect(shell):
    script = """sysctl -qw kernel.hostname=named kernel.shmmax=8192 kernel.msgmni=1
        busybox hostname; ipcmk -M 8192 >&2; ipcmk -Q >&2
        for refused in 'ipcmk -M 8193' 'ipcmk -Q' 'sysctl -w kernel.msgmni=40000' 'sysctl -w fs.nr_open=999'; do
            $refused >/dev/null || :
        done
        sysctl -n kernel.msgmni fs.nr_open; busybox cat /proc/sysvipc/shm /proc/sysvipc/msg | busybox wc -l
        sysctl -a >/dev/null; sysctl -qw kernel.pid_max=301
        for _ in $(busybox seq 310); do (:); done; dash -c 'echo $(($$ < 100))'"""
    assert shell(script, "--privileged").stdout.split() == ["named", "1", "1048576", "4", "1"]


def test_settings_are_read_only_by_default(shell):
    result = shell("sysctl -w kernel.msgmni=1 >&2 || :; sysctl -n kernel.msgmni")
    assert (result.stdout, "Read-only file system" in result.stderr) == ("32000\n", True)


def test_reboot_takes_the_capability_and_ends_the_guest(linux, image):
    def status(*options):
        return linux.run(image, "dash", "-c", "busybox reboot -f; exit 7", options=options).status

    assert (status(), status("--cap-add=SYS_BOOT")) == (7, 129)


@pytest.mark.full
def test_fio_verifies_what_it_wrote_with_libaio(linux):
    job = ["--name=job", "--filename=/data/file", "--size=2m", "--ioengine=libaio", "--iodepth=16", "--direct=1"]
    job += ["--rw=randwrite", "--verify=crc32c", "--output-format=json"]
    result = linux.run(linux.build("/usr/bin/fio"), "fio", *job, options=["-v", "data:/data"])
    assert result.status == 0, result.stdout + result.stderr
    (report,) = json.loads(result.stdout)["jobs"]
    assert (report["error"], report["write"]["io_kbytes"], report["read"]["io_kbytes"]) == (0, 2048, 2048)
