"""Sandboxed children on the library OS, asked for by the program or by its image, and the example server."""

import http.client
import subprocess

import pytest
from framework.guest import BIN, BUILD, PATIENCE
from framework.images import nabla, on_tap, wait_for_port

PROGRAM = BUILD / "tests/linux/guest/sandbox"
WITH_AND_WITHOUT_KEYS = [pytest.param("--mpk=require", marks=pytest.mark.keys), "--mpk=off"]
SECRET = ["-e", "SECRET=hunter2"]
WEAK = "so the sandbox stops a child's mistakes but not hostile code\n"


@pytest.fixture
def facts(linux):
    """Runs the program, and returns the lines that it prints as a dictionary."""

    def run(*words, options=(), build=(), before=()):
        image = linux.build(PROGRAM, *before[:1], options=[*SECRET, *build])
        result = linux.run(image, *before, PROGRAM, *words, options=options)
        assert result.status == 0, result.stderr
        return dict(line.split(": ") for line in result.stdout.splitlines())

    return run


@pytest.mark.parametrize("keys", WITH_AND_WITHOUT_KEYS)
def test_descendants_inherit_denied_calls_and_cant_shed_them(facts, keys):
    denied = ["child", "high bits", "thread", "grandchild", "emptier", "stricter", "added", "vfork and exec", "exec"]
    others = {"refused": "1000", "x32": "ENOSYS", "not added": "ok", "parent": "ok"}
    assert facts("shed", options=[keys]) == dict.fromkeys(denied, "EPERM") | others


@pytest.mark.keys
def test_hostile_child_cant_rewrite_its_denials(facts):
    assert facts("rewrite", options=["--mpk=require"]) == {"killed": "SEGV"}
    refused = dict.fromkeys(["copy out", "copy in", "own call"], "EFAULT") | {"unmap": "ENOMEM", "afterwards": "EPERM"}
    assert facts("rewrite", "through calls", options=["--mpk=require"]) == refused


def test_same_child_sheds_them_without_keys(facts):
    assert facts("rewrite", options=["--mpk=off"]) == {"afterwards": "ok"}


def test_child_gets_a_copy_a_share_zeroes_or_nothing(facts):
    assert facts("memory") == {
        "child": "cz000z!!s!",
        "killed": "SEGV",
        "parent": "czzzzznsSs",
        "mistakes": " ".join(["EINVAL"] * 6 + ["ENOMEM"] * 2),
        "too many": "E2BIG",
        "misspelt": "EINVAL",
        "after vfork": "n",
    }


def test_child_stops_sharing_its_parents_tables(facts):
    assert facts("tables", "sandboxed") == {"its descriptor": "EBADF", "its folder": "ENOENT"}
    assert facts("tables") == {"its descriptor": "ok", "its folder": "ok"}


def test_sandbox_starts_with_empty_vector_registers(facts):
    assert facts("registers") == {"left": "0"}


def test_child_cant_reach_its_parent_through_proc_or_ptrace(facts):
    stopped = {"environ": "EBADF", "descriptor": "EBADF", "limits": "EPERM", "own": "ok", "through a child": "ENODATA"}
    stopped |= {"mem": "ENOENT", "readv": "EPERM", "take": "EPERM", "trace": "EPERM"}
    assert facts("proc", "sandboxed") == stopped
    assert facts("proc") == dict.fromkeys(stopped, "ok")


@pytest.mark.parametrize("keys", WITH_AND_WITHOUT_KEYS)
def test_one_process_cant_address_anothers_private_memory(facts, keys):
    assert facts("privacy", options=[keys]) == {"child": "e!", "mapped there": "0", "parent": "pp", "killed": "SEGV"}


def test_a_child_that_cant_open_files_cant_regain_their_memory(facts):
    denied = dict.fromkeys(["attach", "look at a queue", "grow", "grow a reservation"], "EPERM")
    assert facts("regain") == denied | {"parent attaches": "ok", "parent grows": "ok"}


def test_sandbox_without_keys_says_so_once_and_a_denial_is_named_once(linux):
    def stderr(image, what, *options):
        command = [BIN / "solo5-nabla", "run", *options, image, PROGRAM, *what]
        return subprocess.run(command, env=linux.environment, capture_output=True, text=True, timeout=PATIENCE).stderr

    plain, configured = linux.build(PROGRAM), linux.build(PROGRAM, options=["--sandbox-deny=socket"])
    said = stderr(plain, ["shed"], "--mpk=off")
    assert said.startswith(f"solo5-nabla: running without protection keys, {WEAK}")
    assert (said.count(WEAK), said.count("a sandboxed process is denied socket, and gets EPERM\n")) == (1, 1)
    assert stderr(configured, ["socket", "no child"], "--mpk=off").endswith(WEAK)
    assert stderr(plain, ["socket", "no sandbox"], "--mpk=off") == ""
    assert WEAK in stderr(plain, ["shed"], "--x-exec-heap")


@pytest.mark.keys
def test_sandbox_with_keys_gives_no_warning(linux):
    process = linux.start(linux.build(PROGRAM, options=SECRET), PROGRAM, "registers", options=["--mpk=require"])
    assert WEAK.encode() not in process.communicate(timeout=PATIENCE)[1]


def test_header_fails_closed_on_linux():
    result = subprocess.run([PROGRAM, "shed"], capture_output=True)
    assert (result.returncode, result.stdout) == (1, b"")


FREE = {"child": "ok", "sees": "srh", "grandchild sees": "o", "spawned": "ok", "parent sees": "srh", "parent": "ok"}
DENIED = FREE | {"child": "EPERM", "spawned": "EPERM"}


@pytest.mark.parametrize(
    "options, expected",
    [
        ([], FREE),
        (["--sandbox-deny=@network,kill", "--sandbox-deny=-bind"], DENIED),
        (["--sandbox-withhold=shared"], FREE | {"sees": "!rh"}),
        (["--sandbox-withhold=/etc/../etc/passwd", "--sandbox-withhold=environment"], FREE | {"sees": "s!0"}),
    ],
)
def test_image_sandboxes_the_children_of_a_program_that_knows_nothing_of_it(facts, options, expected):
    assert facts("plain", build=options) == expected


def test_image_can_name_whose_children_it_sandboxes(facts):
    below_a_shell = ["/bin/dash", "-c", '"$0" "$1"; true']
    assert facts("plain", before=below_a_shell, build=["--sandbox-deny=socket"])["parent"] == "EPERM"
    named = ["--sandbox-deny=socket", f"--sandbox-children-of={PROGRAM}"]
    assert facts("plain", before=below_a_shell, build=named) == DENIED


@pytest.mark.parametrize(
    "option, message",
    [
        ("--sandbox-deny=read,opne", '"opne" is no system call; name calls as Linux does, or the groups @all, @open'),
        ("--sandbox-withhold=heap", "shared, environment or a file's absolute path"),
        ("--sandbox-children-of=/bin/absent", '"/bin/absent", which the image lacks'),
    ],
)
def test_mistaken_sandbox_is_refused_at_build(linux, option, message):
    result = nabla("build", "-t", "mistaken", f"--program={PROGRAM}", option, env=linux.environment)
    assert result.returncode == 1
    assert message in result.stderr


def test_only_an_image_with_a_sandbox_has_a_version_that_older_programs_refuse(linux):
    def version(*options):
        name = linux.build(PROGRAM, options=options)
        (file,) = (linux.home / "images").glob(f"{name}*")
        return int.from_bytes(file.read_bytes()[-12:-8], "little")

    assert (version(), version("--sandbox-deny=socket")) == (1, 2)


@pytest.mark.parametrize("is_sandboxed", [True, False])
def test_example_server(linux, tap, is_sandboxed):
    device = tap()
    command = [] if is_sandboxed else ["sandboxed-server", "--no-sandbox"]
    process = linux.start(linux.from_recipe("sandbox"), *command, options=on_tap(device))
    wait_for_port(process, device.guest, 8080)

    def get(path):
        connection = http.client.HTTPConnection(device.guest, 8080, timeout=PATIENCE)
        connection.request("GET", path)
        with connection.getresponse() as response:
            return response.status, response.read().decode()

    for attack, loot in [("/attack/secret", "the secret "), ("/attack/file", "root:x:0:0")]:
        status, text = get(attack)
        assert (status, loot in text) == ((400, False) if is_sandboxed else (200, True))
        assert get("/hello") == (200, "you asked to GET /hello\n")


def test_unchanged_nginx_serves_from_sandboxed_workers(linux, tap, tmp_path):
    """The worker is denied what `proxy_pass` needs, and nothing that a reply of its own does."""
    device, settings = tap(), tmp_path / "nginx.conf"
    settings.write_text(
        """user root; daemon off; pid /tmp/pid; error_log stderr; events {}
        http { access_log off; client_body_temp_path /tmp/body; proxy_temp_path /tmp/proxy;
            fastcgi_temp_path /tmp/fastcgi; uwsgi_temp_path /tmp/uwsgi; scgi_temp_path /tmp/scgi; server {
            listen 80; location / { return 200 served; } location /proxy { proxy_pass http://127.0.0.1/; } } }"""
    )
    for options, proxied in [([], 200), (["--sandbox-deny=@network,@exec,@fork"], 500)]:
        image = linux.from_recipe("nginx", f"--copy={settings}:/sandboxed.conf", *options)
        process = linux.start(image, "nginx", "-e", "stderr", "-c", "/sandboxed.conf", options=on_tap(device))
        wait_for_port(process, device.guest, 80)
        for path, status in [("/", 200), ("/proxy", proxied)]:
            connection = http.client.HTTPConnection(device.guest, timeout=PATIENCE)
            connection.request("GET", path)
            assert connection.getresponse().status == status
            connection.close()
        process.terminate()
        process.finish()
