"""The library OS's files where Linux gives nothing to compare with: the host's streams, the image, the limit."""

import subprocess

from framework.guest import BUILD

BUSYBOX = "/bin/busybox"


def shell(linux, script, copy=None, **how):
    """Starts busybox's shell. There is no fork, so a script has only built-in commands and a last `exec`."""
    return linux.start(linux.build(BUSYBOX, copy=copy), BUSYBOX, "sh", "-c", script, **how)


def test_any_user_can_open_the_streams_again_by_name(linux):
    result = shell(linux, "echo out >/dev/stdout; echo error >>/dev/stderr", options=["-u", "1000"]).finish()
    assert (result.status, result.stdout, result.stderr) == (0, "out\n", "error\n")


def test_input_is_read_as_it_comes(linux):
    running = shell(linux, 'while read -r line; do echo "<$line>"; done; echo end', stdin=subprocess.PIPE)
    for word in ("one", "two"):
        running.stdin.write(f"{word}\n".encode())
        running.stdin.flush()
        running.expect(f"<{word}>\n")
    assert running.finish().stdout == "end\n"


def test_large_input_passes_through_unchanged(linux, tmp_path):
    text = "".join(f"{number}\n" for number in range(400_000))
    (tmp_path / "input").write_text(text)
    with (tmp_path / "input").open() as file:
        assert shell(linux, f"exec {BUSYBOX} cat", stdin=file).finish().stdout == text


def test_closed_output_ends_the_program_with_sigpipe(linux):
    running = shell(linux, f"exec {BUSYBOX} yes")
    running.expect("y\n")
    running.stdout.close()
    assert running.wait(120) in (141, -13)


def test_changes_to_the_image_last_for_one_run(linux, tmp_path):
    (tmp_path / "note").write_text("first\n")
    for _ in range(2):
        script = f"echo second >>/note; exec {BUSYBOX} cat /note"
        assert shell(linux, script, copy={"/note": tmp_path / "note"}).finish().stdout == "first\nsecond\n"


def test_files_in_memory_meet_the_limit_as_enospc(linux):
    result = shell(linux, f"exec {BUSYBOX} dd if=/dev/zero of=/dev/shm/large bs=1M", options=["--mem=32"]).finish()
    assert result.status == 1
    assert "No space left on device" in result.stderr


def test_usage_counts_the_blocks_and_faults_of_a_volume(linux):
    program, blocks = BUILD / "tests/linux/guest/usage", (4 << 20) // 512

    def counts(action, path):
        result = linux.run(linux.build(program), program, action, path, options=["-v", "data:/data"])
        return [int(word) for word in result.stdout.split()]

    assert counts("write", "/dev/shm/file") == [0, 0, 0]
    assert counts("write", "/data/file")[2] == blocks
    for action in ("read", "map"):
        major_faults, read, written = counts(action, "/data/file")
        assert (major_faults > 0, written) == (action == "map", 0)
        assert blocks / 2 < read < 2 * blocks


def test_tmpfs_on_dev_limits_it_and_keeps_its_devices(linux):
    script = (
        "stat -c %a /dev; head -c 70000 /dev/zero >/dev/shm/file; head -c 70000 /dev/zero >/dev/file; wc -c </dev/file"
    )
    image = linux.build("/bin/sh", "/usr/bin/head", "/usr/bin/wc", "/usr/bin/stat")
    result = linux.run(image, "sh", "-c", script, options=["--tmpfs", "/dev:size=64k,mode=751,dev"])
    assert result.stdout == "751\n65536\n", result.stderr
    assert result.stderr.count("No space left on device") == 1
