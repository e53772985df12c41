/* rtnetlink and sock_diag, in a network that has only its loopback. */
#include "sockets.h"

#include <ifaddrs.h>
#include <linux/capability.h>
#include <linux/inet_diag.h>
#include <linux/rtnetlink.h>
#include <linux/sock_diag.h>
#include <net/if.h>
#include <sys/syscall.h>

enum { MAKE = NLM_F_ACK | NLM_F_CREATE | NLM_F_EXCL };

static union {
    struct nlmsghdr header;
    char bytes[32768];
} request, reply;

static void begin(int type, int flags, const void *body, size_t length)
{
    request.header = (struct nlmsghdr){NLMSG_LENGTH(length), type, NLM_F_REQUEST | flags, 7, 0};
    memcpy(request.bytes + NLMSG_HDRLEN, body, length);
}

static void add(int type, const void *data, size_t length)
{
    struct rtattr *it = (void *)(request.bytes + request.header.nlmsg_len);
    *it = (struct rtattr){RTA_LENGTH(length), type};
    memcpy(RTA_DATA(it), data, length);
    request.header.nlmsg_len += RTA_SPACE(length);
}

static void *attribute(struct nlmsghdr *message, size_t head, int type)
{
    int left = NLMSG_PAYLOAD(message, head);
    for (struct rtattr *it = (void *)((char *)NLMSG_DATA(message) + head); RTA_OK(it, left); it = RTA_NEXT(it, left))
        if (it->rta_type == type)
            return RTA_DATA(it);
    return NULL;
}

/* Hands each message that waits to `each`, and returns the error that the last one tells of. */
static int take(int fd, void (*each)(struct nlmsghdr *))
{
    int error = 0;
    for (int left; (left = recv(fd, &reply, sizeof reply, MSG_DONTWAIT)) > 0;)
        for (struct nlmsghdr *it = &reply.header; NLMSG_OK(it, left); it = NLMSG_NEXT(it, left))
            if (it->nlmsg_type < NLMSG_MIN_TYPE)
                error = -*(int *)NLMSG_DATA(it);
            else
                each(it);
    return (errno = error) ? -1 : 0;
}

static int ask(int fd, void (*each)(struct nlmsghdr *)) { return write(fd, &request, request.header.nlmsg_len) < 0 ? -2 : take(fd, each); }

static const char *text_of(int family, const void *address)
{
    static char text[INET6_ADDRSTRLEN];
    return address ? inet_ntop(family, address, text, sizeof text) : "none";
}

static void show_link(struct nlmsghdr *message)
{
    struct ifinfomsg *it = NLMSG_DATA(message);
    printf("link %d %s: type %d, flags %#x, MTU %d\n", it->ifi_index, (char *)attribute(message, sizeof *it, IFLA_IFNAME), it->ifi_type,
           it->ifi_flags, *(int *)attribute(message, sizeof *it, IFLA_MTU));
}

static void show_own(struct nlmsghdr *message)
{
    struct ifaddrmsg *it = NLMSG_DATA(message);
    printf("message %d: %s/%d on %d, scope %d\n", message->nlmsg_type, text_of(it->ifa_family, attribute(message, sizeof *it, IFA_ADDRESS)),
           it->ifa_prefixlen, it->ifa_index, it->ifa_scope);
}

static void show_route(struct nlmsghdr *message)
{
    struct rtmsg *it = NLMSG_DATA(message);
    printf("route of type %d on %d from %s\n", it->rtm_type, *(int *)attribute(message, sizeof *it, RTA_OIF),
           text_of(it->rtm_family, attribute(message, sizeof *it, RTA_PREFSRC)));
}

static int link_named(int fd, const char *name)
{
    begin(RTM_GETLINK, 0, &(struct ifinfomsg){0}, sizeof(struct ifinfomsg));
    add(IFLA_IFNAME, name, strlen(name) + 1);
    return ask(fd, show_link);
}

static int change_address(int fd, int type, int flags, const char *text, int prefix, int index)
{
    begin(type, flags, &(struct ifaddrmsg){AF_INET, prefix, 0, 0, index}, sizeof(struct ifaddrmsg));
    add(IFA_LOCAL, &(in_addr_t){inet_addr(text)}, 4);
    return ask(fd, show_own);
}

static int route_to(int fd, const char *text)
{
    struct address it = ip(text, 0);
    int is_v4 = it.any.sa_family == AF_INET;
    begin(RTM_GETROUTE, 0, &(struct rtmsg){.rtm_family = it.any.sa_family, .rtm_dst_len = is_v4 ? 32 : 128}, sizeof(struct rtmsg));
    add(RTA_DST, is_v4 ? (void *)&it.v4.sin_addr : (void *)&it.v6.sin6_addr, is_v4 ? 4 : 16);
    return ask(fd, show_route);
}

static void show_getifaddrs(void)
{
    struct ifaddrs *all;
    SHOW(getifaddrs(&all));
    for (struct ifaddrs *it = all; it; it = it->ifa_next) {
        int family = it->ifa_addr ? it->ifa_addr->sa_family : 0, offset = family == AF_INET ? 4 : 8;
        if (!strcmp(it->ifa_name, "lo") && family != AF_PACKET) {
            printf("%s, flags %#x, ", text_of(family, (char *)it->ifa_addr + offset), it->ifa_flags);
            puts(text_of(family, (char *)it->ifa_netmask + offset));
        }
    }
}

static void names(void)
{
    int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), other = socket(AF_NETLINK, SOCK_DGRAM, NETLINK_ROUTE);
    struct sockaddr_nl name = {.nl_family = AF_NETLINK};
    SHOW(socket(AF_NETLINK, SOCK_STREAM, NETLINK_ROUTE));
    SHOW(socket(AF_NETLINK, SOCK_RAW, 32));
    SHOW(bind(fd, (struct sockaddr *)&name, 4));
    SHOW(bind(fd, (struct sockaddr *)&name, sizeof name));
    SHOW(getsockname(fd, (struct sockaddr *)&name, &(socklen_t){sizeof name}) == 0 && (int)name.nl_pid == getpid());
    SHOW(bind(other, (struct sockaddr *)&name, sizeof name));
    SHOW(listen(fd, 1));
    SHOW(set(fd, SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, 0));
    begin(RTM_GETLINK, 0, &(struct ifinfomsg){.ifi_index = 99}, sizeof(struct ifinfomsg));
    for (int capped = 0; capped < 2; capped++) {
        SHOW(set(fd, SOL_NETLINK, NETLINK_CAP_ACK, capped));
        SHOW(write(fd, &request, request.header.nlmsg_len));
        SHOW(recv(fd, NULL, 0, MSG_PEEK | MSG_TRUNC));
        SHOW(take(fd, NULL));
        SHOW(reply.header.nlmsg_seq == 7 && reply.header.nlmsg_pid == name.nl_pid);
    }
}

static void routing(int fd)
{
    int listener = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE), datagrams = socket(AF_INET, SOCK_DGRAM, 0);
    SHOW(set(listener, SOL_NETLINK, NETLINK_ADD_MEMBERSHIP, RTNLGRP_IPV4_IFADDR));
    SHOW(link_named(listener, "lo"));
    SHOW(link_named(fd, "missing"));
    SHOW(if_nametoindex("lo"));
    show_getifaddrs();
    SHOW(route_to(fd, "127.0.0.1"));
    SHOW(route_to(fd, "::1"));
    SHOW(route_to(fd, "192.0.2.7"));
    SHOW(route_to(fd, "2001:db8::7"));

    SHOW(bind_to(datagrams, ip("192.0.2.7", 0)));
    SHOW(change_address(fd, RTM_NEWADDR, MAKE, "192.0.2.7", 33, 1));
    SHOW(change_address(fd, RTM_NEWADDR, MAKE, "192.0.2.7", 24, 99));
    SHOW(change_address(fd, RTM_NEWADDR, MAKE, "192.0.2.7", 24, 1));
    SHOW(change_address(fd, RTM_NEWADDR, MAKE, "192.0.2.7", 24, 1));
    SHOW(take(listener, show_own));
    begin(RTM_GETADDR, NLM_F_DUMP, &(struct ifaddrmsg){0}, sizeof(struct ifaddrmsg));
    SHOW(ask(fd, show_own));
    SHOW(route_to(fd, "192.0.2.7"));
    SHOW(bind_to(datagrams, ip("192.0.2.7", 0)));
    SHOW(say_to(datagrams, "new", name_of(datagrams)));
    show_received(datagrams, 9, 0);
    close(datagrams);
    SHOW(change_address(fd, RTM_DELADDR, NLM_F_ACK, "192.0.2.7", 24, 1));
    SHOW(change_address(fd, RTM_DELADDR, NLM_F_ACK, "192.0.2.7", 24, 1));
    SHOW(take(listener, show_own));
    SHOW(route_to(fd, "192.0.2.7"));
}

static int watched;

static void show_internet(struct nlmsghdr *message)
{
    struct inet_diag_msg *it = NLMSG_DATA(message);
    if (it->idiag_inode == status_of_open(watched).st_ino)
        printf("state %d, address %s, port %d, queues %u and %u, our user %d\n", it->idiag_state, text_of(it->idiag_family, it->id.idiag_src),
               ntohs(it->id.idiag_sport) == port_of(watched), it->idiag_rqueue, it->idiag_wqueue, it->idiag_uid == geteuid());
}

static int list_tcp(int fd, int family, unsigned states, int socket)
{
    struct inet_diag_req_v2 body = {.sdiag_family = family, .sdiag_protocol = IPPROTO_TCP, .idiag_states = states};
    begin(SOCK_DIAG_BY_FAMILY, NLM_F_DUMP, &body, sizeof body);
    watched = socket;
    return ask(fd, show_internet);
}

static void diagnostics(void)
{
    int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_SOCK_DIAG), listener = listener_at(ip("::1", 0), SOCK_STREAM);
    struct pair it = tcp_pair();
    say(it.near, "unread");
    events_after(it.far, POLLIN);
    SHOW(list_tcp(fd, AF_INET, -1, it.far));
    SHOW(list_tcp(fd, AF_INET, 1 << TCP_LISTEN, it.far));
    SHOW(list_tcp(fd, AF_INET, -1, listener));
    SHOW(list_tcp(fd, AF_INET6, 1 << TCP_LISTEN, listener));
}

int main(void)
{
    names();
    int fd = socket(AF_NETLINK, SOCK_RAW, NETLINK_ROUTE);
    routing(fd);
    diagnostics();
    SHOW(syscall(SYS_capset, &(struct __user_cap_header_struct){_LINUX_CAPABILITY_VERSION_3, 0}, (struct __user_cap_data_struct[2]){0}));
    SHOW(change_address(fd, RTM_NEWADDR, MAKE, "192.0.2.7", 24, 1));
}
