"""The Debian package and a fresh clone each run nginx with the checkout gone. Man pages and completions come along."""

import os
import re
import shutil
import subprocess

import pytest
from framework.guest import BIN, BUILD, PATIENCE, ROOT
from framework.images import nabla, output_of

# $0 is the prefix. The checkout is hidden, and the instance removed however the script ends.
SERVE_NGINX = """
    cd / && mount -t tmpfs none "$CHECKOUT"
    PATH=$0/bin:$PATH
    "$0/share/solo5-nabla/recipes/nginx/build"
    trap 'solo5-nabla rm -f web >/dev/null' EXIT
    solo5-nabla run -d --name web -p 127.0.0.1:8080:80 nginx >/dev/null
    curl -sSf --noproxy '*' --retry 100 --retry-delay 1 --retry-all-errors http://127.0.0.1:8080/
"""
# What dpkg writes lands in memory, and only this mount namespace sees it.
INSTALL_PACKAGE = """
    mount -t tmpfs none "$LAYERS"
    for folder in usr etc var; do
        mkdir "$LAYERS/$folder" "$LAYERS/$folder.work"
        mount -t overlay none "/$folder" -o "lowerdir=/$folder,upperdir=$LAYERS/$folder,workdir=$LAYERS/$folder.work"
    done
    dpkg --no-triggers --force-unsafe-io --install "$PACKAGE" >&2
    test -z "$(dpkg --verify solo5-nabla)"
    man --where solo5-nabla-run >&2
"""


def assert_serves_nginx(prefix, tmp_path, before="", **variables):
    environment = {**os.environ, "SOLO5_NABLA_HOME": tmp_path / "home", "CHECKOUT": ROOT, **variables}
    page = output_of("unshare", "--mount", "sh", "-ec", before + SERVE_NGINX, prefix, env=environment)
    assert page == (ROOT / "unikernels/nginx/index.html").read_text()


def test_package_runs_nginx_without_the_checkout(tmp_path):
    if os.stat("/usr").st_uid != 0:
        pytest.skip("dpkg needs the host's root, even in a mount namespace")
    output_of("make", "-C", ROOT, "--assume-old=all", "deb", f"DEB_FOLDER={tmp_path}", umask=0o077)
    [package] = tmp_path.glob("solo5-nabla_*_amd64.deb")
    (tmp_path / "layers").mkdir()
    assert_serves_nginx("/usr", tmp_path, INSTALL_PACKAGE, PACKAGE=package, LAYERS=tmp_path / "layers")


@pytest.mark.full
def test_clone_runs_nginx_without_the_checkout(tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this copy is not a git repository")
    clone, prefix = tmp_path / "clone", tmp_path / "prefix"
    output_of("git", "clone", "--quiet", f"file://{ROOT}", clone)
    # cargo keeps other people's crates from there, and builds the clone's own again, since they are newer.
    kept = ["tar", "-C", ROOT, "--exclude=debug", "--exclude=incremental", "-c", "target"]
    with subprocess.Popen(kept, stdout=subprocess.PIPE) as archive:
        output_of("tar", "-C", clone, "-x", stdin=archive.stdout)
    environment = {**os.environ, "PATH": f"{BUILD}/toolchain:{os.environ['PATH']}"}
    subprocess.run(["make", "-C", clone, "install", f"PREFIX={prefix}"], env=environment, check=True, timeout=3600)
    shutil.rmtree(clone)
    assert_serves_nginx(prefix, tmp_path)


def test_each_command_and_option_of_the_help_has_its_man_page():
    commands = re.findall(r"^  (\w+)  ", nabla("--help").stdout, re.M)
    assert {"run", "build", "ps", "volume", "doctor"} < set(commands)
    for command in commands:
        usage = nabla(command, "--help")
        text = (BUILD / f"share/man/man1/solo5-nabla-{command}.1").read_text().replace("\\-", "-")
        options = re.findall(r"^ +(?:-\w, )?(--[\w:-]+)", usage.stdout, re.M)
        assert (usage.returncode, bool(options), [option for option in options if option not in text]) == (0, True, [])
    page = subprocess.run(
        ["man", "--warnings", "-l", BUILD / "share/man/man1/solo5-nabla-run.1"],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
    )
    assert (page.stderr, "--block:NAME" in page.stdout) == ("", True)


def test_bash_completes_commands_options_and_names(docker, tools):
    docker("create", "--name=stopped", tools)
    script = """
        source <("$0" completion bash)
        COMP_WORDS=("$0" "$@") COMP_CWORD=$#
        $(complete -p solo5-nabla | sed 's/.*-F \\([^ ]*\\).*/\\1/') "$0" "${@: -1}" "${COMP_WORDS[-2]}"
        echo "${COMPREPLY[@]}"
    """
    environment = {**docker.popen["env"], "PATH": f"{BIN}:{os.environ['PATH']}"}
    for words, completions in [
        (["sta"], "start stats"),
        (["run", "--rest"], "--restart"),
        (["logs", "--ta"], "--tail"),
        (["start", "s"], "stopped"),
        (["stop", "s"], ""),
        (["run", "-d", tools[:-1]], tools),
    ]:
        assert output_of("bash", "-c", script, "solo5-nabla", *words, env=environment).strip() == completions
