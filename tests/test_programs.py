"""Debian's programs do real work with default settings. Each has a script in tests/programs."""

import pytest
from framework.guest import ROOT

pytestmark = pytest.mark.full

MD5_OF_ABC = "900150983cd24fb0d6963f7d28e17f72"
OUTPUTS = {
    "gcc": "41 0 42",
    "git": "needle 2 needle 1 ours theirs first",
    "go": "5050",
    "gunicorn": f"32 {(32 << 20) + 1}",
    "java": "500 from Java compiled status 143",
    "luajit": "148933 true 1 3",
    "mariadb": "40000 100020000 5000",
    "node": f"hash-1.2.3.tgz node_modules/hash/built {50_000_000 * 49_999_999 // 2 % 1_000_003} {MD5_OF_ABC}",
    "php": "200 fpm-fcgi example 11",
    "postgresql": "number of transactions actually processed: 500/500 500|t",
    "ruby": f"90000 0 400040000 {MD5_OF_ABC} SystemStackError Timeout::Error",
    "shellcheck": "undefined is referenced",
    "sshd": "ann /dev/pts/0 copied",
}
# In MiB: the peak of anonymous, shared and kernel memory in the cgroup of the same script under crun.
LIMITS_UNDER_CRUN = {"gunicorn": 166, "postgresql": 187}


def assert_works(linux, debian, name, *options):
    folders = ["-v", f"{ROOT}/tests/programs:/programs:ro", "-v", f"{ROOT}/benchmarks/guests:/guests:ro"]
    result = linux.run(debian, "/programs/run", name, options=[*folders, *options])
    assert (result.status, result.stdout.split()) == (0, OUTPUTS[name].split()), result.stderr
    assert "solo5-nabla:" not in result.stderr


@pytest.mark.parametrize("name", sorted(it.stem for it in ROOT.glob("tests/programs/*.sh")))
def test_program_works(linux, debian, name):
    assert_works(linux, debian, name)


@pytest.mark.parametrize("name", LIMITS_UNDER_CRUN)
def test_server_of_many_processes_fits_in_a_quarter_more_than_under_crun(linux, debian, name):
    assert_works(linux, debian, name, f"--mem={LIMITS_UNDER_CRUN[name] * 5 // 4}")
