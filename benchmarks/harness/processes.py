"""Starts processes for a benchmark, and reads what they cost."""

import os
import statistics
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from harness import BenchmarkError, Command

PATIENCE = 60


@contextmanager
def running(command: Command, ready: str) -> Iterator["subprocess.Popen[str]"]:
    """Starts a command, waits for a line of its output that holds `ready`, and kills it afterwards."""
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        watchdog = threading.Timer(PATIENCE, process.kill)
        try:
            watchdog.start()
            said = ""
            for line in process.stdout or ():
                said += line
                if ready in line:
                    break
            else:
                raise BenchmarkError(f"{command[0]} never became ready: {said[-500:]}")
            watchdog.cancel()
            yield process
        finally:
            watchdog.cancel()
            process.kill()


def seconds_to_exit(command: Command) -> float:
    """From just before the process is made until it has been reaped."""
    words = [str(word) for word in command]
    silence = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_WRONLY, 0) for stream in (1, 2)]
    start = time.perf_counter()
    _, status = os.waitpid(os.posix_spawn(words[0], words, {}, file_actions=silence), 0)
    elapsed = time.perf_counter() - start
    if status != 0:
        raise BenchmarkError(f"{' '.join(words)} ended with {os.waitstatus_to_exitcode(status)}")
    return elapsed


def start_time(command: Command, runs: int) -> float:
    """The median of that many, in microseconds."""
    return statistics.median(seconds_to_exit(command) for _ in range(runs)) * 1e6


def private_kilobytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith("Private_"))


def processor_seconds(pid: int) -> float:
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def run_times(pid: int) -> dict[str, int]:
    """In nanoseconds, for each thread of a process and of its descendants."""
    times = {}
    # Any of them may end meanwhile.
    with suppress(FileNotFoundError, ProcessLookupError):
        for task in Path(f"/proc/{pid}/task").iterdir():
            with suppress(FileNotFoundError, ProcessLookupError):
                times[task.name] = int((task / "schedstat").read_text().split()[0])
                for child in (task / "children").read_text().split():
                    times |= run_times(int(child))
    return times


def wait_until_quiet(patience: float = PATIENCE) -> None:
    """Until all that this process has started takes under a tenth of a core."""
    deadline, after = time.monotonic() + patience, run_times(os.getpid())
    while time.monotonic() < deadline:
        time.sleep(0.1)
        before, after = after, run_times(os.getpid())
        if sum(spent - before.get(task, 0) for task, spent in after.items() if task != str(os.getpid())) < 10_000_000:
            return
    raise BenchmarkError(f"a server is still busy {patience:g} s after its turn")
