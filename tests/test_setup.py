"""ci/setup, in a copy of the checkout, with stand-ins for dpkg, apt and cargo so that it installs nothing."""

import shutil
import subprocess

import pytest
from framework.guest import ROOT


class Host:
    def __init__(self, folder):
        self.checkout, self.tools, self.apt_log = folder / "a checkout", folder / "tools", folder / "apt.log"
        shutil.copytree(ROOT / "ci", self.checkout / "ci")
        shutil.copy(ROOT / "Cargo.toml", self.checkout)
        self.tools.mkdir()
        self.apt_log.touch()
        self.tool("apt-get", f'echo "$@" >>"{self.apt_log}"')
        self.tool("cargo", "echo cargo 1.100.0")
        self.tool(self.checkout / "ci/lab", 'echo "$@" >lab.log')
        self.lacks()

    def tool(self, name, script):
        (self.tools / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.tools / name).chmod(0o755)

    def lacks(self, *packages):
        absent = " ".join(f"-e {package}" for package in packages)
        self.tool("dpkg-query", f'shift 3; printf "%s\\n" "$@" | grep -vxF -e "" {absent} | sed "s/^/installed /"')

    def setup(self, *groups):
        environment = {"PATH": f"{self.tools}:/usr/bin:/bin"}
        return subprocess.run([self.checkout / "ci/setup", *groups], env=environment, capture_output=True, text=True)

    def installed(self):
        return self.apt_log.read_text().partition("Timeout=300")[2].split()


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


def test_silent_when_nothing_is_missing(host):
    result = host.setup("test")
    assert (result.returncode, result.stdout, result.stderr, host.apt_log.read_text()) == (0, "", "", "")


@pytest.mark.parametrize(
    ("group", "needed"), [("run", ["libaio-dev"]), ("test", ["libaio-dev", "ocaml", "qemu-system-x86"])]
)
def test_installs_and_names_only_what_the_group_lacks(host, group, needed):
    host.lacks("libaio-dev", "ocaml", "qemu-system-x86", "cargo-web")
    result = host.setup(group)
    assert (result.returncode, result.stderr) == (0, f"ci/setup: installing {' '.join(needed)}\n")
    assert host.installed() == needed


def test_only_a_server_that_we_install_is_kept_from_starting(host):
    host.lacks("nginx", "gcc")
    host.tool("systemctl", f'echo systemctl "$@" >>"{host.apt_log}"')
    assert "masking nginx.service" in host.setup("test").stderr
    steps = host.apt_log.read_text().splitlines()
    assert (len(steps), steps[1]) == (3, "systemctl mask nginx.service")


def test_kernels_are_downloaded_before_the_tests_lose_the_network(host):
    host.setup("run")
    assert not (host.checkout / "lab.log").exists()
    host.setup("test")
    assert (host.checkout / "lab.log").read_text() == "--download\n"


def test_old_cargo_brings_debians(host):
    host.tool("cargo", "echo cargo 1.63.0")
    host.lacks("cargo-web", "rustc-web")
    host.setup("run")
    assert host.installed() == ["cargo-web", "rustc-web"]


def test_failed_install_names_the_way_out(host):
    host.lacks("gcc")
    host.tool("apt-get", "echo no network; exit 100")
    result = host.setup("run")
    assert result.returncode == 1
    assert "no network" in result.stderr
    assert result.stderr.endswith("apt-get install gcc\n")


def test_unknown_group_is_refused(host):
    result = host.setup("everything")
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "'everything'" in result.stderr
