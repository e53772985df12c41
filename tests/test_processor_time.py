"""The limit on processor time as the host gives it, and the host's clock that it rests on."""

import os
import signal

import pytest
from framework.guest import BUILD
from framework.puppet import CLOCK, INVALID, OK, Died

BUSYBOX = "/bin/busybox"
SPIN = "while :; do :; done"
CLOCK_GETTIME, PROCESS_CLOCK, THREAD_CLOCK, CLOCK_OF_PROCESS_ONE = 228, 2, 3, -14


def test_ulimit_warns_at_the_soft_limit_and_kills_at_the_hard_one(linux):
    script = f"trap 'echo warned' XCPU; {SPIN}"
    result = linux.run(linux.build(BUSYBOX), BUSYBOX, "sh", "-c", script, options=["--ulimit=cpu=1:2"])
    assert (result.stdout, result.status) == ("warned\n", 128 + signal.SIGKILL)


def test_library_os_may_read_no_processor_time_but_its_own(libos):
    assert [libos().hypercall(CLOCK, clock)[0] for clock in (THREAD_CLOCK, PROCESS_CLOCK)] == [OK, INVALID]
    for clock in (PROCESS_CLOCK, CLOCK_OF_PROCESS_ONE):
        hostile = libos("--mpk=off")
        with pytest.raises(Died, match="refused system call: clock_gettime"):
            hostile.system_call(CLOCK_GETTIME, clock, hostile.heap)


@pytest.mark.full
def test_nice_process_gives_way_on_a_processor_that_it_shares(linux):
    program = BUILD / "tests/linux/guest/rivals"
    one = {min(os.sched_getaffinity(0))}

    def share(nice):
        return int(
            linux.run(linux.build(program), program, nice, preexec_fn=lambda: os.sched_setaffinity(0, one)).stdout
        )

    assert share("19") < 250 < share("0")
