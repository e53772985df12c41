"""Real containerd, with solo5-nabla-oci as its runtime: through ctr, and through the interface that Kubernetes uses."""

import io
import os
import subprocess
import tarfile

import grpc
import pytest
from framework.containerd import IMAGE, SOCKET, configure
from framework.guest import PATIENCE, ROOT, wait_until
from framework.images import output_of, run
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


class Cri:
    """Each call of tests/cri/runtime.proto is a method, which takes its request's fields."""

    def __init__(self, channel, scratch):
        output_of("protoc", f"--proto_path={ROOT}/tests/cri", f"--descriptor_set_out={scratch}/cri", "runtime.proto")
        pool = descriptor_pool.DescriptorPool()
        pool.Add(descriptor_pb2.FileDescriptorSet.FromString((scratch / "cri").read_bytes()).file[0])
        self.channel, self.kind = channel, message_factory.MessageFactory(pool).GetPrototype
        services = pool.FindFileByName("runtime.proto").services_by_name.values()
        self.methods = {method.name: (service, method) for service in services for method in service.methods}

    def __getattr__(self, name):
        service, method = self.methods[name]
        request, reply = self.kind(method.input_type), self.kind(method.output_type)
        call = self.channel.unary_unary(f"/{service.full_name}/{name}", request.SerializeToString, reply.FromString)
        return lambda **fields: call(request(**fields), timeout=PATIENCE)


@pytest.fixture(scope="module")
def ctr(engine_host, container_archive):
    folder, inside = engine_host.folder, [str(word) for word in engine_host.inside]
    configure(folder)
    # It ends with the enclosure.
    daemon = f"containerd --config={folder}/containerd.toml >{folder}/containerd.log 2>&1 &"
    subprocess.run([*inside, "sh", "-c", daemon], check=True)
    wait_until(engine_host.path(SOCKET).exists, "containerd")
    words = [*inside, "ctr", "--namespace=k8s.io"]
    output_of(*words, "image", "import", container_archive)
    return words


@pytest.fixture(scope="module")
def cri(engine_host, ctr):
    def has_image():
        try:
            return client.ImageStatus(image={"image": IMAGE}).image.id
        except grpc.RpcError:
            return False

    with grpc.insecure_channel(f"unix:{engine_host.path(SOCKET)}", [("grpc.enable_http_proxy", 0)]) as channel:
        client = Cri(channel, engine_host.folder)
        wait_until(has_image, "the image")
        yield client


def test_ctr_runs_enters_and_kills(ctr):
    start = [*ctr, "run", "--runc-binary", "solo5-nabla-oci"]
    result = run([*start, "--rm", "--env", "A=é b", IMAGE, "once", "sh", "-c", "echo $A; exit 7"])
    assert (result.returncode, result.stdout) == (7, "é b\n"), result.stderr
    assert "'nothing' in the container" in run([*start, "--rm", IMAGE, "absent", "nothing"]).stderr

    output_of(*start, "--detach", "--null-io", IMAGE, "long")
    result = run([*ctr, "task", "exec", "--exec-id=1", "long", "sh", "-c", "cat /proc/1/comm; exit 3"])
    assert (result.returncode, result.stdout) == (3, "sleep\n"), result.stderr
    assert len(output_of(*ctr, "task", "ps", "long").splitlines()) > 1
    output_of(*ctr, "task", "kill", "long")
    wait_until(lambda: "STOPPED" in output_of(*ctr, "task", "ls"), "the task's end")
    assert run([*ctr, "task", "delete", "long"]).returncode in (0, 143)
    output_of(*ctr, "container", "delete", "long")


def test_writes_land_in_the_snapshot(ctr):
    script = "echo one >>/count; rm /etc/group; sleep 1000"
    output_of(
        *ctr, "run", "--runc-binary", "solo5-nabla-oci", "--detach", "--null-io", IMAGE, "kept", "sh", "-c", script
    )
    is_done = [*ctr, "task", "exec", "--exec-id=1", "kept", "test", "!", "-e", "/etc/group"]
    wait_until(lambda: run(is_done).returncode == 0, "the script")
    output_of(*ctr, "task", "delete", "--force", "kept")
    difference = output_of(*ctr, "snapshots", "diff", "--media-type=application/vnd.oci.image.layer.v1.tar", "kept")
    with tarfile.open(fileobj=io.BytesIO(difference.encode())) as layer:
        assert layer.extractfile("count").read() == b"one\n" and "etc/.wh.group" in layer.getnames()
    output_of(*ctr, "container", "delete", "kept")


def test_pod(cri, engine_host, tmp_path):
    (tmp_path / "index.html").write_text("from a volume\n")
    config = {
        "metadata": {"name": "web", "uid": os.urandom(4).hex(), "namespace": "default"},
        "hostname": "web",
        "log_directory": str(tmp_path),
        "linux": {"cgroup_parent": "/kubepods.slice/kubepods-web.slice"},
    }
    pod = cri.RunPodSandbox(config=config, runtime_handler="solo5-nabla").id
    address = cri.PodSandboxStatus(id=pod).status.network.ip

    def start(name, attempt, command="nginx"):
        container = {
            "metadata": {"name": name, "attempt": attempt},
            "image": {"image": IMAGE},
            "command": ["sh", "-c", f"echo attempt {attempt} on $(hostname); exec {command}"],
            "mounts": [{"container_path": "/srv/www", "host_path": str(tmp_path), "readonly": True}],
            "log_path": f"{name}{attempt}.log",
            "linux": {"resources": {"memory_limit_in_bytes": 128 << 20}},
        }
        made = cri.CreateContainer(pod_sandbox_id=pod, config=container, sandbox_config=config).id
        cri.StartContainer(id=made)
        return made

    def serves():
        return run([*engine_host.inside, "curl", "-sm1", f"http://{address}/"]).stdout == "from a volume\n"

    for attempt in 0, 1:
        container = start("nginx", attempt)
        wait_until(serves, "nginx at the pod's address")
        log, line = tmp_path / f"nginx{attempt}.log", f" stdout F attempt {attempt} on web\n"
        wait_until(lambda log=log, line=line: line in log.read_text(), "the log")
        result = cri.ExecSync(id=container, cmd=["sh", "-c", "wget -qO- localhost; echo no >&2; exit 2"])
        assert (result.stdout, result.stderr, result.exit_code) == (b"from a volume\n", b"no\n", 2)
        if attempt == 0:
            sidecar = start("sidecar", 0, "sleep 1000")
            assert cri.ExecSync(id=sidecar, cmd=["wget", "-qO-", "localhost"]).stdout == b"from a volume\n"
            with pytest.raises(grpc.RpcError, match="timeout 1s exceeded"):
                cri.ExecSync(id=container, cmd=["sleep", "1000"], timeout=1)
            wait_until(lambda it=container: b"sleep" not in cri.ExecSync(id=it, cmd=["ps"]).stdout, "its end")
            assert serves()
        cri.StopContainer(id=container, timeout=PATIENCE // 2)
        report = cri.ContainerStatus(id=container)
        assert (report.status.state, report.status.exit_code) == (report.EXITED, 0)
        cri.RemoveContainer(id=container)

    cri.StopPodSandbox(id=pod)
    cri.RemovePodSandbox(id=pod)
    assert not list(engine_host.path("/run/containerd/runc/k8s.io").iterdir())
    assert not list(engine_host.path("/sys/fs/cgroup").glob("**/cri-containerd-*"))
