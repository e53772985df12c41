"""What a guest takes over from a container's interface."""

MAC, GATEWAY_MAC = "02:00:00:00:00:42", "02:00:00:00:00:01"


def test_a_guest_has_the_containers_settings_whatever_was_left_there(oci, site):
    # As AWS's plugin does it: a gateway that answers no ARP, and no network on the link.
    site.outside.shell(f"""
        ip link set eth0 address {GATEWAY_MAC}
        ip address add 192.0.2.1/32 dev lo
        ip address add fd00::1/64 dev eth0 nodad
        ip route add 10.9.0.0/16 dev eth0
    """)
    site.host.shell(f"""
        ip address flush dev eth0
        ip link set eth0 address {MAC} mtu 1400
        ip address add 10.9.0.2/32 dev eth0
        ip address add 10.9.0.3/32 dev eth0
        ip address add fd00::2/64 dev eth0 nodad
        ip route add 192.0.2.0/24 via 169.254.1.1 dev eth0 onlink
        ip neighbour add 169.254.1.1 lladdr {GATEWAY_MAC} dev eth0
        ip tuntap add nabla mode tun
        tc qdisc add dev eth0 ingress
        tc filter add dev eth0 parent ffff: prio 1 u32 match u32 0 0 action mirred egress redirect dev lo
    """)
    namespaces = [{"type": "pid"}, {"type": "mount"}, {"type": "network", "path": str(site.host.namespace)}]
    oci.start("sh", "-c", "ip link >/tmp/index.html; exec httpd -f -h /tmp", linux={"namespaces": namespaces})
    fetch = "curl --silent --fail --noproxy '*' --max-time 100 --retry 100 --retry-delay 1 --retry-connrefused"
    for target in "--interface 192.0.2.1 10.9.0.2", "--interface 192.0.2.1 10.9.0.3", "'http://[fd00::2]/'":
        page = site.outside.shell(f"{fetch} {target}")
        assert MAC in page and "mtu 1400" in page
