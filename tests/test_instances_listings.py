"""What `logs`, `ps`, `inspect`, `stats` and `volume` show."""

import json
import re
import subprocess

from framework.guest import wait_until

SLEEP = ("busybox", "sleep", "1000")


def test_logs_keep_the_streams_apart_and_choose_lines(docker, tools):
    script = "echo one; printf tw; read l; echo error >&2; read l; echo o; printf three"
    docker("create", "-i", "--name=a", "--mpk=off", tools, "dash", "-c", script)
    process = docker.start("start", "-i", "a", stdin=subprocess.PIPE, stderr=subprocess.STDOUT, bufsize=0)
    process.expect("tw")
    follower = docker.start("logs", "-f", "--tail=1", "a")
    assert follower.expect("tw") == "tw"
    process.stdin.write(b"\n")
    process.expect("error")
    process.stdin.write(b"\n")
    assert (follower.finish().stdout, process.wait()) == ("o\nthree", 0)

    def logs(*options):
        result = docker.attempt("logs", *options, "a")
        return result.stdout, result.stderr

    assert logs() == logs("-f") == logs("--tail=9") == logs("--since=1h") == ("one\ntwo\nthree", "error\n")
    assert [logs("-n", count) for count in "023"] == [("", ""), ("three", "error\n"), ("two\nthree", "error\n")]
    stamped, error = logs("-t")
    assert re.fullmatch("{0}one\n{0}two\n{0}three".format(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{9}Z "), stamped)
    assert logs("--since", error.split()[0]) == ("three", "error\n")
    assert logs("--until", error.split()[0]) == ("one\ntwo\n", "")


def test_log_is_bounded_and_keeps_the_end(docker, tools):
    def size(name):
        return sum(file.stat().st_size for file in (docker.home / "instances" / name).glob("log.*"))

    bounds = ["--log-opt", "max-size=64k", "--log-opt=max-file=2"]
    docker("run", "-d", "--name=small", *bounds, tools, "busybox", "seq", "100000")
    docker("run", "-d", "--name=large", tools, "busybox", "head", "-c", str(48 << 20), "/dev/zero")
    assert docker("wait", "small", "large") == "0\n0"
    numbers = [int(line) for line in docker("logs", "small").split()[1:]]
    assert numbers == list(range(numbers[0], 100001))
    assert 32 << 10 < size("small") <= 128 << 10
    assert 19 << 20 < size("large") <= 30 << 20


def test_ps_filters_and_formats(docker, tools):
    web = docker("run", "-d", "--name=web", "-l", "tier=front", "--label=shared", tools, *SLEEP)
    docker("run", "-d", "--name=web-old", "-lshared", tools, "dash", "-c", "exit 4 # and a long comment")
    docker("wait", "web-old")
    invented = docker.inspect(docker("create", tools, *SLEEP))["Name"][1:]
    assert re.fullmatch("[a-z]+_[a-z]+", invented)
    for options, names in [
        ("", ["web"]),
        ("-a", [invented, "web-old", "web"]),
        ("-l", [invented]),
        ("-n2", [invented, "web-old"]),
        ("-af name=web", ["web-old", "web"]),
        ("-af name=^web$", ["web"]),
        ("-f status=exited -f status=created", [invented, "web-old"]),
        ("-af exited=4", ["web-old"]),
        ("-af label=shared -f label=tier=front", ["web"]),
        (f"-af ancestor={tools}:latest -f id={web[:20]}", ["web"]),
    ]:
        assert docker.names(*options.split()) == names, options
    assert (docker("ps", "-q"), docker("container", "ls", "-q", "--no-trunc")) == (web[:12], web)
    table = docker("ps", "-af", "name=web", "--format", r"table {{.Names}}\t{{.Command}}")
    assert table == 'NAMES     COMMAND\nweb-old   "dash -c exit 4 # an…"\nweb       "busybox sleep 1000"'
    assert json.loads(docker("ps", "--json"))[0]["Labels"] == "shared=,tier=front"
    assert json.loads(docker("ps", "--format=json"))["State"] == "running"
    template = '{{.State.Running}} {{index .Config.Labels "tier"}} {{join .Args "+"}} {{json .Args}}'
    assert docker("inspect", "-f", template, "web") == 'true front sleep+1000 ["sleep","1000"]'
    assert docker("inspect", "-f", "{{.Config.Cmd}}", "web") == "[busybox sleep 1000]"
    docker.refuse("inspect", "-f", "{{.State.Colour}}", "web", cause="no field Colour")
    docker("container", "prune", "-f")
    assert docker.names("-a") == ["web"]


def test_no_escape_code_reaches_the_terminal(docker, tools, tmp_path):
    codes = "\x1b]0;title\x07\x9b2J\x7f\r\n\t\u202e\u2066\u2028end"
    options = ["-l", f"{codes}={codes}", "-e", f"A={codes}", "-v", f"{tmp_path}/{codes}:/{codes}"]
    docker("create", "--name=a", *options, tools, codes)
    everything = "{{.Names}} {{.Labels}} {{.Mounts}} {{.Command}}"
    for words, lines in [
        (["ps", "-a", "--no-trunc"], 2),
        (["ps", "-a", "--format", everything], 1),
        (["ps", "-a", "--format", f"table {everything}"], 2),
        (["ps", "-a", "--format", "json"], 1),
        (["inspect", "-f", "{{.Config}} {{json .}} {{range $k, $v := .Config.Labels}}{{$k}}{{end}}", "a"], 1),
        (["inspect", "a"], None),
    ]:
        output = docker(*words)
        assert "title" in output and output.replace("\n", "").isprintable(), words
        assert lines in (None, output.count("\n") + 1)
    assert docker.inspect("a")["Config"]["Labels"] == {codes: codes}
    assert json.loads(docker("inspect", "-f", "{{json .Config.Labels}}", "a")) == {codes: codes}


def test_stats_count_all_of_a_guests_processes(docker, tools, tap):
    device = tap()
    child = "(big=$(busybox seq 2000000); echo ready; while :; do :; done) & wait"
    docker("run", "-d", "--name=busy", "-m", "1g", tools, "dash", "-c", child)
    docker("run", "-d", "--name=idle", f"--tap={device.name}", f"--ip={device.guest}/24", tools, *SLEEP)
    docker.await_log("busy", "ready")
    subprocess.run(["ping", "-c1", "-s1000", "-w60", device.guest], check=True, capture_output=True)

    def spinning():
        rows = json.loads(docker("stats", "--no-stream", "--json"))
        return float(rows[0]["CPUPerc"][:-1]) > 1 and rows

    busy, idle = wait_until(spinning, "the child to be seen")
    assert (busy["Name"], busy["PIDs"], idle["PIDs"]) == ("busy", "2", "1")
    assert float(re.fullmatch(r"([\d.]+)MiB / 1GiB", busy["MemUsage"])[1]) > 14
    assert re.fullmatch(r"1\.\d+kB / 1\.\d+kB", idle["NetIO"])
    assert re.split("   +", docker("stats", "idle"))[:4] == ["CONTAINER ID", "NAME", "CPU %", "MEM USAGE / LIMIT"]


def test_volume_is_removed_only_when_nothing_has_it(docker, tools):
    assert docker("volume", "create", "-o", "size=32M,uid=65534", "data") == "data"
    random = docker("volume", "create", "-osize=16M")
    assert docker("run", "--name=a", "-u", "nobody", "-v", "data:/data", tools, "dash", "-c", "echo x >/data/f") == ""
    docker("volume", "create", "data")
    assert json.loads(docker("volume", "inspect", "data"))[0]["Capacity"] == 32 << 20
    assert docker("volume", "ls", "-f", "dangling=false") == "DRIVER    VOLUME NAME\nlocal     data"
    docker.refuse("volume", "rm", "data", cause="in use by the instance a")
    docker("rm", "-v", "a")

    plain = docker.start("run", "-v", "data:/data", tools, "dash", "-c", f"busybox cat /data/f; exec {' '.join(SLEEP)}")
    plain.expect("x")
    docker.refuse("volume", "rm", "data", cause=f"in use by process {plain.pid}")
    plain.kill()
    plain.wait()
    assert docker.attempt("volume", "prune", "-a").stdout == ""
    assert (docker("volume", "prune", "-f"), docker("volume", "rm", "data")) == (random, "data")
    assert docker("volume", "ls", "-q") == docker("volume", "rm", "-f", "data") == ""
    docker.refuse("volume", "rm", "data", cause="no such volume")
    docker.refuse("volume", "create", "../x", cause="a volume's name")
