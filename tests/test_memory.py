"""Memory is counted as Linux counts it, and when it is used up, Linux's rule says which process is killed."""

import re
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
from framework.guest import BUILD, wait_until
from framework.process import forks, memory_of_host
from harness.fleet import one_for_each_memory

CROWD, SQUEEZE = (BUILD / "tests/linux/guest" / name for name in ("crowd", "squeeze"))
MIB = 1 << 20
KILLED = "was killed: the guest's 64 MiB of memory are used up"


@pytest.fixture
def crowd(linux):
    def start(scenario, *options):
        return linux.start(linux.build(CROWD), CROWD, scenario, options=["--mem=64", *options], stdin=subprocess.PIPE)

    return start


def taken_on_host(pid):
    """The MiB of a guest's anonymous memory, with shared pages once, of its page tables, and of its shared memory."""
    private, processes = 0, one_for_each_memory([pid, *forks(pid)])
    for path in (Path(f"/proc/{it}/{name}") for it in processes for name in ("smaps_rollup", "status")):
        # A process that was killed may be ending.
        with suppress(FileNotFoundError, ProcessLookupError):
            private += sum(map(int, re.findall(r"(?:Pss_Anon|VmPTE):\s+(\d+)", path.read_text())))
    assert private > 0
    return private / 1024 + Path(f"/proc/{pid}/fd/4").stat().st_blocks * 512 / MIB


def test_pages_that_children_only_read_count_once(crowd, either_way):
    running = crowd("readers", *either_way)
    killed, used = map(int, running.expect("\n").split())
    assert killed == 0 and 40 <= used < 52
    assert taken_on_host(running.pid) < used + 3


def test_children_that_store_to_every_page_meet_the_limit(crowd):
    running = crowd("writers")
    killed, used = map(int, running.expect("\n").split())
    assert killed in (18, 19) and used < 64
    # The last victim may still be ending, and the tender's own pages come on top of the limit.
    assert taken_on_host(running.pid) < 66
    assert running.finish().stderr.count(KILLED) == 19


def test_pages_that_a_parent_leaves_to_its_children_count(crowd):
    assert KILLED in crowd("parent_writes").finish().stderr


def test_only_the_touched_pages_of_large_mappings_count(crowd):
    result = crowd("sparse").finish()
    assert result.status == 0 and 52 <= int(result.stdout) < 60, result.stderr


def test_untouched_pages_are_free_to_read_and_count_once_stored_to(crowd):
    result = crowd("read_only").finish()
    total, used = map(int, result.stdout.split())
    assert (total, result.status) == (0, 137) and used < 4


@pytest.mark.parametrize(("scenario", "expected"), [("scattered", range(52, 60)), ("wandering", range(10))])
def test_page_tables_count_and_are_freed(crowd, scenario, expected):
    running = crowd(scenario)
    used = int(running.expect("\n"))
    assert used in expected and taken_on_host(running.pid) < used + 3


def test_what_was_freed_goes_back_to_the_host_before_the_limit_is_used_again(crowd, either_way):
    running = crowd("refilled", *either_way)
    with_threads, used = map(int, running.expect("\n").split())
    assert with_threads > 32 and used >= 56
    assert taken_on_host(running.pid) < 66


def test_what_was_freed_goes_back_to_the_host_after_a_while(crowd):
    running = crowd("freed", "--mem=1024")
    running.expect("\n")
    # Of the 48 MiB, up to 16 are kept for good.
    wait_until(lambda: taken_on_host(running.pid) < 16 + 8, "the memory's return")


def test_hog_of_shared_memory_is_the_only_victim(crowd):
    assert crowd("shared_hog").finish().stdout == "0 9\n"


def test_generations_keep_their_own_bytes_and_give_all_back(crowd, either_way):
    agreed, left = crowd("generations", *either_way).finish().stdout.split()
    assert agreed == "agreed" and 0 <= int(left) <= 64 << 10


def test_every_report_tells_the_same_story(crowd):
    """There are 24 MiB of private memory, which a child shares, and 8 of shared memory."""
    lines = map(str.split, crowd("figures").finish().stdout.splitlines())
    figures = {name.rstrip(":"): int(number) / MIB for name, number in lines}
    expected = dict.fromkeys(["current", "sysinfo", "maxrss", "statm", "VmRSS", "Rss"], 33)
    expected |= dict.fromkeys(["mincore", "anon", "AnonPages", "RssAnon"], 25)
    expected |= {"seen": 8, "Shmem": 8, "RssShmem": 8, "MemAvailable": 31, "Pss": 20}
    assert figures == pytest.approx(expected, abs=1.5)


def test_default_is_half_of_the_hosts_memory(linux):
    result = linux.run(linux.build("/bin/cat"), "cat", "/sys/fs/cgroup/memory.max")
    assert int(result.stdout) == pytest.approx(memory_of_host() / 2, abs=MIB)


def test_instance_says_that_a_process_was_killed_until_its_next_start(docker, images):
    image = images.build(CROWD, "/bin/dash", "/bin/sleep")
    docker("run", "-d", "--name=a", "-m", "64m", image, "sleep", "1000")
    assert docker.state("a")["OOMKilled"] is False
    assert docker.attempt("exec", "a", CROWD, "read_only").status == 137
    wait_until(lambda: docker.state("a")["OOMKilled"], "the report")
    assert docker.state("a")["Running"]
    assert f"crowd {KILLED}" in docker.attempt("logs", "a").stderr
    docker("restart", "a")
    assert docker.state("a")["OOMKilled"] is False


@pytest.mark.parametrize("options", [["-d"], [], ["--no-fork"]])
def test_instance_that_ends_for_its_memory_says_so(docker, images, options):
    docker.attempt("run", *options, "--name=a", "-m", "64m", images.build(CROWD), CROWD, "read_only")
    assert docker("wait", "a").strip() == "137"
    assert docker.state("a")["OOMKilled"] is True


@pytest.mark.parametrize(
    ("adjustments", "victim", "peak"),
    [
        (["0", "0"], "large", range(36, 42)),
        (["0", "1000"], "small", range(4, 8)),
        (["-1000", "0"], "toucher", range(8, 26)),
    ],
)
def test_largest_process_is_killed_unless_its_score_is_adjusted(linux, adjustments, victim, peak):
    options = ["--mem=64", "--cap-add=SYS_RESOURCE"]
    result = linux.run(linux.build(SQUEEZE), SQUEEZE, *adjustments, options=options)
    assert result.stdout.split()[0] == victim, result.stderr
    assert int(result.stdout.split()[1]) in peak, "the peak is the victim's own"
    assert "squeeze was killed: the guest's 64 MiB of memory are used up" in result.stderr
