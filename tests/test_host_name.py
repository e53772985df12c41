"""A guest's /etc/hosts and /etc/hostname are written when it starts, as a container's are."""

import pytest

BUSYBOX = "/bin/busybox"


@pytest.mark.parametrize(("options", "name"), [([], "nabla"), (["--hostname=box"], "box")])
def test_own_name_resolves_whatever_files_the_image_has(linux, tmp_path, options, name):
    (stale := tmp_path / "stale").write_text("10.9.9.9 builder\n")
    image = linux.build(BUSYBOX, copy={"/etc/hosts": stale, "/etc/hostname": stale})
    script = "busybox hostname; busybox cat /etc/hostname; busybox hostname -i"
    result = linux.run(image, BUSYBOX, "sh", "-c", script, options=["--network=none", *options])
    assert result.stdout.split() == [name, name, "127.0.1.1"], result.stderr
