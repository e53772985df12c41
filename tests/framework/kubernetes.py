"""A cluster of one node: etcd, Kubernetes' own five daemons, and containerd with the settings that users get."""

import json
import os

import pytest

from framework.containerd import PODS, SOCKET, configure
from framework.daemons import new_machine, require
from framework.guest import BUILD, ROOT

PROGRAMS = BUILD / "kubernetes/bin"
SHIPPED = ROOT / "launcher/oci/share"
NODE, SERVICES = "10.77.0.1", "10.79.0.0/24"
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "containerRuntimeEndpoint": f"unix://{SOCKET}",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "resolvConf": "",
    "volumePluginDir": "/var/lib/plugins",
    # How full the host's disk is must not matter.
    "evictionHard": {"memory.available": "1Mi"},
    "imageGCHighThresholdPercent": 100,
}
RUNC_CLASS = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": "runc"}, "handler": "runc"}


class Cluster:
    def __init__(self, machine):
        self.machine, self.folder = machine, machine.folder
        self.credentials = f"--kubeconfig={self.folder / 'kubeconfig'}"
        self.client = [PROGRAMS / "kubectl", self.credentials]

    def kubectl(self, *words, **how):
        return self.machine.output_of(*self.client, *words, **how)

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", input=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def start(self, name, *options):
        self.machine.start(name, PROGRAMS / name, *options)

    def start_control_plane(self):
        token, key = os.urandom(16).hex(), self.folder / "accounts.key"
        (self.folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": f"https://{NODE}:6443", "certificate-authority": f"{self.folder}/apiserver.crt"}
        credentials = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "current-context": "test",
        }
        (self.folder / "kubeconfig").write_text(json.dumps(credentials))
        self.machine.output_of("openssl", "genrsa", "-out", key)
        self.start("etcd", "--data-dir=/run/etcd")
        self.start(
            "kube-apiserver",
            "--etcd-servers=http://127.0.0.1:2379",
            f"--advertise-address={NODE}",
            f"--cert-dir={self.folder}",
            f"--token-auth-file={self.folder / 'tokens'}",
            f"--service-cluster-ip-range={SERVICES}",
            "--service-account-issuer=test",
            f"--service-account-key-file={key}",
            f"--service-account-signing-key-file={key}",
            "--kubelet-preferred-address-types=InternalIP",
        )
        self.machine.eventually(*self.client, "get", "--raw=/readyz")
        for name in ("kube-controller-manager", "kube-scheduler"):
            self.start(name, self.credentials, "--leader-elect=false", "--secure-port=0")

    def start_containerd(self, archive):
        configure(self.folder, has_kubelet=True)
        self.machine.start("containerd", "containerd", f"--config={self.folder / 'containerd.toml'}")
        self.machine.eventually("ctr", "--namespace=k8s.io", "image", "import", archive)

    def start_node(self):
        (settings := self.folder / "kubelet.json").write_text(json.dumps(KUBELET))
        node = [self.credentials, "--hostname-override=node"]
        self.start("kubelet", *node, f"--config={settings}", f"--node-ip={NODE}")
        self.machine.eventually(*self.client, "label", "node", "node", "solo5-nabla=true")
        # The size of the connection table is the whole kernel's.
        self.start("kube-proxy", *node, f"--cluster-cidr={PODS}", "--conntrack-max-per-core=0")


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, container_archive):
    """Has the runtime classes solo5-nabla and runc."""
    require(PROGRAMS / "kubelet", PROGRAMS / "kubectl", PROGRAMS / "etcd", "containerd", "runc", "iptables")
    with new_machine(tmp_path_factory.mktemp("cluster")) as machine:
        # The node's own calls to a Service need a route before they are translated. This one leads nowhere.
        link = f"link add node up type bridge\naddress add {NODE}/24 dev node\nroute add {SERVICES} dev node\n"
        machine.output_of("ip", "-batch", "-", input=link)
        made = Cluster(machine)
        made.start_containerd(container_archive)
        made.start_control_plane()
        made.start_node()
        made.kubectl("apply", "-f", SHIPPED / "runtime-class.yaml")
        made.apply(RUNC_CLASS)
        machine.eventually(*made.client, "get", "serviceaccount", "default")
        yield made
