/* Multicast groups. Every packet stays on the loopback interface. */
#include "sockets.h"

#define GROUP "239.7.7.7"

static int change(int fd, int option, const char *group, const char *interface)
{
    struct ip_mreq request = {{inet_addr(group)}, {inet_addr(interface)}};
    return setsockopt(fd, IPPROTO_IP, option, &request, sizeof request);
}

static int change_by_index(int fd, int option, const char *group, int index)
{
    struct group_req request = {.gr_interface = index};
    struct address it = ip(group, 0);
    memcpy(&request.gr_group, &it, it.length);
    return setsockopt(fd, it.any.sa_family == AF_INET ? IPPROTO_IP : IPPROTO_IPV6, option, &request, sizeof request);
}

static int sharing(const char *host, int port)
{
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    set(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    bind_to(fd, ip(host, port));
    return fd;
}

static void delivery(void)
{
    int member = sharing("0.0.0.0", 0), port = port_of(member), bystander = sharing(GROUP, port);
    int choosy = sharing("0.0.0.0", port), sender = socket(AF_INET, SOCK_DGRAM, 0);
    if (SHOW(set(sender, IPPROTO_IP, IP_MULTICAST_IF, inet_addr("127.0.0.1"))) != 0)
        abort();
    SHOW(get(sender, IPPROTO_IP, IP_MULTICAST_IF));
    SHOW(set(choosy, IPPROTO_IP, IP_MULTICAST_ALL, 0));
    SHOW(say_to(sender, "too early", ip(GROUP, port)));
    SHOW(change(member, IP_ADD_MEMBERSHIP, GROUP, "127.0.0.1"));
    SHOW(say_to(sender, "to all", ip(GROUP, port)));
    show_received(member, 20, 0);
    show_received(bystander, 20, 0);
    show_received(choosy, 20, MSG_DONTWAIT);

    SHOW(change_by_index(choosy, MCAST_JOIN_GROUP, GROUP, 1));
    close(member);
    SHOW(say_to(sender, "to the rest", ip(GROUP, port)));
    show_received(choosy, 20, 0);
    show_received(bystander, 20, 0);
    SHOW(change(choosy, IP_DROP_MEMBERSHIP, GROUP, "127.0.0.1"));
    SHOW(say_to(sender, "too late", ip(GROUP, port)));
    show_received(bystander, 20, MSG_DONTWAIT);
}

static void refusals(void)
{
    int fd = socket(AF_INET, SOCK_DGRAM, 0), v6 = socket(AF_INET6, SOCK_DGRAM, 0);
    SHOW(change(fd, IP_ADD_MEMBERSHIP, "127.0.0.9", "127.0.0.1"));
    SHOW(change(fd, IP_ADD_MEMBERSHIP, GROUP, "192.0.2.99"));
    SHOW(change(fd, IP_DROP_MEMBERSHIP, GROUP, "127.0.0.1"));
    SHOW(change(fd, IP_ADD_MEMBERSHIP, GROUP, "127.0.0.1"));
    SHOW(change(fd, IP_ADD_MEMBERSHIP, GROUP, "127.0.0.1"));
    SHOW(set(fd, IPPROTO_IP, IP_ADD_MEMBERSHIP, 0));
    SHOW(change(socket(AF_INET, SOCK_STREAM, 0), IP_ADD_MEMBERSHIP, GROUP, "127.0.0.1"));
    SHOW(set(fd, IPPROTO_IP, IP_MULTICAST_IF, inet_addr("192.0.2.99")));

    struct ipv6_mreq request = {ip("ff15::7", 0).v6.sin6_addr, 1};
    SHOW(setsockopt(v6, IPPROTO_IPV6, IPV6_JOIN_GROUP, &request, sizeof request));
    SHOW(change_by_index(v6, MCAST_JOIN_GROUP, "ff15::7", 1));
    SHOW(change_by_index(v6, MCAST_JOIN_GROUP, "ff15::7", 99999));
    SHOW(change_by_index(v6, MCAST_LEAVE_GROUP, "ff15::7", 1));
    SHOW(setsockopt(v6, IPPROTO_IPV6, IPV6_LEAVE_GROUP, &request, sizeof request));
    SHOW(set(v6, IPPROTO_IPV6, IPV6_MULTICAST_IF, 99999));
    SHOW(set(v6, IPPROTO_IPV6, IPV6_MULTICAST_IF, 1) + get(v6, IPPROTO_IPV6, IPV6_MULTICAST_IF));
    SHOW(set(v6, IPPROTO_IPV6, IPV6_MULTICAST_LOOP, 2));
}

int main(void)
{
    delivery();
    refusals();
}
