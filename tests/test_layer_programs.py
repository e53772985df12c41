"""Real programs keep their work in the writable layer."""

import subprocess
from pathlib import Path

import pytest
from framework.images import assert_volume_is_clean

pytestmark = pytest.mark.full

# As the official images' scripts do, each makes its database at the first start, and gives up root.
POSTGRESQL = """
PATH=$PATH:$(echo /usr/lib/postgresql/*/bin)
as_owner='setpriv --reuid postgres --regid postgres --init-groups'
if [ ! -s /data/PG_VERSION ]; then
    install -d -o postgres -g postgres -m 700 /data
    $as_owner initdb -A trust /data
    echo initialised
fi
exec $as_owner postgres -D /data -k /tmp
"""
MARIADB = """
if [ ! -d /data/mysql ]; then
    install -d -o mysql -g mysql /data
    mariadb-install-db --no-defaults --user=mysql --datadir=/data --innodb-log-file-size=8M
    echo initialised
fi
exec mariadbd --no-defaults --user=mysql --datadir=/data --innodb-log-file-size=8M --socket=/tmp/socket
"""
DATABASES = {
    "postgresql": (POSTGRESQL, "ready to accept connections", ["psql", "-h/tmp", "-Upostgres", "-qAtc"]),
    "mariadb": (MARIADB, "ready for connections", ["mariadb", "--socket=/tmp/socket", "test", "-Nse"]),
}
MAKE_DEB = r"""
mkdir -p /tmp/deb/DEBIAN /tmp/deb/usr/bin /tmp/python && cd /tmp
printf 'Package: greet\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: none\n' >deb/DEBIAN/control
printf '#!/bin/sh\necho configured >/etc/greet\n' >deb/DEBIAN/postinst
printf '#!/bin/sh\ncat /etc/greet\n' >deb/usr/bin/greet
chmod +x deb/DEBIAN/postinst deb/usr/bin/greet
dpkg-deb --build deb /packages/greet.deb
"""
MAKE_PACKAGES = rf"""{MAKE_DEB}
echo 'print("imported")' >python/answer.py
echo 'import setuptools; setuptools.setup(name="answer", version="1", py_modules=["answer"])' >python/setup.py
cd python && python3 setup.py -q bdist_wheel -d /packages
cd /packages && dpkg-scanpackages . >Packages
"""
BUILD = r"""
git init -q /origin && cd /origin
echo 'int answer(void) { return 41; }' >answer.c
printf '#include <stdio.h>\nint answer(void);\nint main(void) { printf("%%d\\n", answer()); }\n' >main.c
echo 'main: main.o answer.o' >Makefile
git add . && git -c user.name=a -c user.email=a@example.org commit -qm first && git gc -q
git clone -q /origin /work && make -sj2 -C /work && /work/main
"""


def shell(docker, script):
    result = docker.attempt("exec", "box", "sh", "-ec", script)
    assert result.status == 0, result
    return result.stdout


def assert_layer_is_clean_after_a_kill(docker):
    docker("kill", "box")
    assert_volume_is_clean(Path(docker.inspect("box")["GraphDriver"]["Data"]["UpperFile"]))


@pytest.mark.parametrize("name", DATABASES)
def test_database_that_a_script_has_initialised_outlasts_a_restart_and_a_kill(docker, debian, name):
    script, ready, client = DATABASES[name]
    docker("run", "-d", "--name=box", debian, "sh", "-ec", script)
    docker.await_log("box", ready)
    docker("exec", "box", *client, "create table t (n int); insert into t values (1)")
    docker("restart", "box")
    docker.await_log("box", ready, 2)
    docker("exec", "box", *client, "insert into t values (2)")
    assert_layer_is_clean_after_a_kill(docker)
    docker("start", "box")
    docker.await_log("box", ready, 3)
    assert docker("exec", "box", *client, "select n from t order by n").split() == ["1", "2"]
    assert docker.attempt("logs", "box").stdout.count("initialised\n") == 1


def test_packages_from_a_folder_are_still_installed_after_a_restart(docker, debian, tmp_path):
    (folder := tmp_path / "packages").mkdir()
    made = docker.attempt(
        "run", "-v", f"{folder}:/packages", debian, "sh", "-ec", MAKE_PACKAGES, stdin=subprocess.DEVNULL
    )
    assert made.status == 0, made
    docker("run", "-d", "--name=box", "-v", f"{folder}:/packages:ro", debian, "sleep", "infinity")
    shell(docker, "echo 'deb [trusted=yes] file:/packages ./' >/etc/apt/sources.list; apt-get update")
    shell(docker, "apt-get install -y greet; dpkg --purge luajit")
    shell(docker, "pip install --break-system-packages --no-index --find-links=/packages answer")
    docker("restart", "-t0", "box")
    look = "greet; python3 -c 'import answer'; dpkg --audit; dpkg --verify greet; test ! -e /usr/bin/luajit"
    assert shell(docker, look).split() == ["configured", "imported"]
    assert_layer_is_clean_after_a_kill(docker)


def test_build_goes_on_after_a_restart(docker, debian):
    docker("run", "-d", "--name=box", debian, "sleep", "infinity")
    assert shell(docker, BUILD) == "41\n"
    docker("restart", "-t0", "box")
    assert shell(docker, "cd /work; git fsck; make -q; git status --short -uno") == ""
    again = shell(docker, "cd /work; sed -i s/41/42/ answer.c; make; ./main; git status --short -uno")
    assert "main.c" not in again and again.endswith("42\n M answer.c\n"), again
    assert_layer_is_clean_after_a_kill(docker)


@pytest.mark.parametrize("anyones_docker", ["user"], indirect=True)
def test_user_keeps_a_package_and_writes_a_file_far_larger_than_memory(anyones_docker, debian_archive):
    docker = anyones_docker
    with debian_archive.open() as archive:
        assert docker.attempt("import", "-", "debian", stdin=archive).status == 0
    docker("run", "-d", "--name=box", "debian", "sleep", "infinity")
    shell(docker, f"mkdir /packages; {MAKE_DEB} dpkg -i /packages/greet.deb")
    docker("restart", "-t0", "box")
    assert shell(docker, "dpkg --verify greet; greet") == "configured\n"
    script = "yes $(head -c 3000 /dev/urandom | base64 -w0) | head -c 2G | tee /big | cksum && cksum </big"
    written, read = docker("run", "--rm", "-m128m", "debian", "sh", "-c", script).splitlines()
    assert written == read and written.endswith(f" {2 << 30}")
