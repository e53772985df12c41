"""Instances that the first release made, whose records hold the command line of `run` in place of a spec."""

import json
import os
import shutil

import pytest
from framework.guest import ROOT, image


@pytest.fixture
def project(tmp_path):
    """It stands for /srv/project, in which the records were made."""
    (folder := tmp_path / "project").mkdir()
    return folder


@pytest.fixture
def released(docker, tools, project):
    """Stores one of the records as an instance, and returns its name."""

    def store(name):
        (folder := docker.home / "instances" / name).mkdir(parents=True)
        text = (ROOT / f"tests/released/records-1/{name}.json").read_text()
        (folder / "record.json").write_text(text.replace("/srv/project", str(project)))
        if json.loads(text)["image_name"]:
            shutil.copy(docker.home / f"images/{tools}:latest.image", folder / "image")
        return name

    return store


def test_linux_guest_keeps_its_variables_mounts_and_limits(docker, released, project):
    (project / "data").mkdir()
    (project / "data/note").write_text("shared\n")
    environment = {**docker.popen["env"], "PASSED": "now", "UNSET": "now", "FROM_SHELL": "now"}
    lines = docker("start", "-a", released("linux"), env=environment, cwd="/").splitlines()
    assert lines == [
        "then|unset|flag|b c|then",
        " ff",
        "7 8 /work old-host",
        "shared",
        "read-only",
        "10.0.0.9\tdb",
        "nameserver 10.0.0.53",
    ]
    assert json.loads(docker("volume", "inspect", "kept"))[0]["Capacity"] == 32 << 20


@pytest.mark.parametrize("name", ["linux", "ports", "unikernel"])
def test_inspect_says_what_the_record_summed_up(docker, released, name):
    record = json.loads((docker.home / "instances" / released(name) / "record.json").read_text())
    summary, shown = record["summary"], docker.inspect(name)
    config = shown["Config"]
    assert (config["Image"], config["Cmd"], config["User"]) == (summary["image"], summary["command"], summary["user"])
    assert (config["WorkingDir"], config["Hostname"]) == (summary["working_folder"], summary["host_name"])
    assert (sorted(config["Env"]), config["Labels"]) == (sorted(summary["environment"]), record["labels"])
    assert (shown["Id"], shown["HostConfig"]["Memory"]) == (record["id"], summary["memory"])
    mounts = [(it["Name"] or it["Source"], it["Destination"], not it["RW"]) for it in shown["Mounts"]]
    assert sorted(mounts) == sorted((it["source"], it["path"], it["read_only"]) for it in summary["mounts"])


def test_options_of_the_instance_itself_are_kept(docker, released):
    shown = docker.inspect(released("linux"))
    assert (shown["Config"]["StopSignal"], shown["Config"]["StopTimeout"]) == ("SIGINT", 3)
    assert shown["HostConfig"]["RestartPolicy"] == {"Name": "on-failure", "MaximumRetryCount": 2}
    assert shown["HostConfig"]["LogConfig"]["Config"]["max-file"] == "2"


def test_unikernel_finds_its_file_and_disk_from_any_folder(docker, released, project):
    shutil.copy(image("tour-disk"), project / "guest.nabla")
    (project / "disk.img").write_bytes(bytes(512))
    docker("start", "-a", released("unikernel"), cwd="/")
    assert (project / "disk.img").read_bytes() == b"\1" * 512


def test_terminal_and_published_port_are_kept(docker, released):
    docker("start", released("ports"))
    assert docker("port", "ports", "80").startswith("127.0.0.1:")
    assert docker("exec", "ports", "dash", "-c", "echo $TERM; busybox readlink /proc/1/fd/0").startswith("xterm\n/dev/")


def test_root_lasts_across_a_restart(docker, released):
    docker("start", released("ports"))
    docker("exec", "ports", "dash", "-c", "echo kept >/tmp/note")
    docker("restart", "-t0", "ports")
    assert docker("exec", "ports", "busybox", "cat", "/tmp/note") == "kept"


def test_storage_server_is_the_one_that_run_had(docker, released, project):
    environment = {**docker.popen["env"], "SOLO5_BLKSERVER": "/another"}
    docker.refuse("start", released("server"), cause=f"{project}/server.sock", env=environment)


def test_relative_bind_is_not_made_anew_once_its_folder_has_gone(docker, released, project):
    project.rmdir()
    docker.refuse("start", released("linux"), cause="the working folder is gone")
    assert not project.exists()


def test_instance_without_its_image_is_still_listed(docker, released):
    os.unlink(docker.home / "instances" / released("ports") / "image")
    assert docker("ps", "-a", "--no-trunc", "--format={{.State}} {{.Command}}") == 'created "busybox sleep 1000"'
    docker.refuse("start", "ports", cause="there is no image released:latest")
