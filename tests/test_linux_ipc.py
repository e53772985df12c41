"""The tools of util-linux find System V's objects through /proc/sysvipc, and remove them by index and by key."""

import re

TOOLS = ["/bin/sh", "/usr/bin/ipcmk", "/usr/bin/ipcs", "/usr/bin/ipcrm"]


def test_ipcs_lists_what_ipcmk_made_until_ipcrm_removes_it(linux):
    script = "ipcmk -M 5000 -S 7 -Q -p 640 >/dev/null; ipcs; echo removed; ipcrm -a; ipcs"
    result = linux.run(linux.build(*TOOLS), "sh", "-ec", script)
    assert (result.status, result.stderr) == (0, "")
    before, after = (re.findall(r"(?m)^0x\w{8} (.*)", part) for part in result.stdout.split("removed"))
    assert [" ".join(row.split()) for row in before] == ["0 root 640 0 0", "0 root 640 5000 0", "0 root 640 7"]
    assert after == []
