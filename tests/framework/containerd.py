"""containerd's settings for pods, with the part that users get."""

import json

from framework.guest import ROOT

IMAGE = "localhost/box:latest"
SOCKET = "/run/containerd/containerd.sock"
PODS = "10.78.0.0/24"
CONFIGURATION = """
version = 2
disabled_plugins = ["io.containerd.internal.v1.opt"]

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{image}"
disable_apparmor = true
restrict_oom_score_adj = true
cni.bin_dir = "/usr/lib/cni"
cni.conf_dir = "{networks}"
containerd.runtimes.runc.runtime_type = "io.containerd.runc.v2"
"""
ADDRESSES = {"type": "host-local", "subnet": PODS, "routes": [{"dst": "0.0.0.0/0"}]}
NETWORK = {"cniVersion": "0.4.0", "name": "pods", "plugins": [{"type": "ptp", "ipam": ADDRESSES}]}


def configure(folder, has_kubelet=False):
    """Writes `containerd.toml` there."""
    (networks := folder / "cni").mkdir()
    (networks / "pods.conflist").write_text(json.dumps(NETWORK))
    shipped = (ROOT / "launcher/oci/share/containerd.toml").read_text()
    if has_kubelet:
        # No systemd runs here, so the kubelet's driver is cgroupfs.
        shipped = shipped.replace("SystemdCgroup = true", "SystemdCgroup = false")
    (folder / "containerd.toml").write_text(CONFIGURATION.format(image=IMAGE, networks=networks) + shipped)
