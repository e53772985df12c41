/* UDP's queue of errors. */
#include "sockets.h"

#include <linux/errqueue.h>

static void show_error(int fd)
{
    _Alignas(struct cmsghdr) char control[200];
    char bytes[8] = "";
    struct address to, from = {0};
    struct msghdr message = {&to, sizeof to.local, &(struct iovec){bytes, sizeof bytes - 1}, 1, control, sizeof control, 0};
    if (SHOW(recvmsg(fd, &message, MSG_ERRQUEUE)) < 0)
        return;
    struct cmsghdr *header = CMSG_FIRSTHDR(&message);
    struct sock_extended_err *it = (void *)CMSG_DATA(header);
    printf("\"%s\", flags %#x, level %d, type %d, length %zu: %s, origin %d, type %d, code %d\n", bytes, message.msg_flags,
           header->cmsg_level, header->cmsg_type, (size_t)header->cmsg_len, strerror(it->ee_errno), it->ee_origin, it->ee_type,
           it->ee_code);
    to.length = from.length = message.msg_namelen;
    memcpy(&from, it + 1, from.length);
    show_address(to);
    if (from.any.sa_family)
        show_address(from);
}

static void closed_port(const char *host, int level, int option)
{
    /* The port is ours, but takes only its own datagrams. */
    int holder = listener_at(ip(host, 0), SOCK_DGRAM);
    struct address closed = name_of(holder);
    int fd = socket(closed.any.sa_family, SOCK_DGRAM, 0);
    connect_to(holder, closed);
    show_error(fd);
    SHOW(set(fd, level, option, 1));
    SHOW(say_to(fd, "first", closed));
    SHOW(events_after(fd, POLLERR));
    SHOW(say_to(fd, "refused", closed));
    SHOW(events_of(fd));
    SHOW(say_to(fd, "the second", closed));
    while (get(fd, SOL_SOCKET, SO_ERROR) == 0)
        usleep(1000);
    show_error(fd);
    show_received(fd, 9, MSG_DONTWAIT);
    show_error(fd);
    show_error(fd);
    SHOW(events_of(fd));

    SHOW(say_to(fd, "third", closed));
    SHOW(events_after(fd, POLLERR));
    SHOW(set(fd, level, option, 0));
    show_error(fd);
    SHOW(get(fd, SOL_SOCKET, SO_ERROR));
}

static void too_long(void)
{
    static char bytes[65520];
    int server = listener_at(ip("::1", 0), SOCK_DGRAM), fd = socket(AF_INET6, SOCK_DGRAM, 0);
    SHOW(get(fd, IPPROTO_IPV6, IPV6_MTU));
    connect_to(fd, name_of(server));
    SHOW(get(fd, IPPROTO_IPV6, IPV6_MTU) >= 65535);
    SHOW(send(fd, bytes, sizeof bytes, 0));
    SHOW(set(fd, IPPROTO_IPV6, IPV6_MTU_DISCOVER, IPV6_PMTUDISC_DO));
    SHOW(send(fd, bytes, sizeof bytes, 0));
    SHOW(events_of(fd));
    SHOW(set(fd, IPPROTO_IPV6, IPV6_RECVERR, 1));
    SHOW(send(fd, bytes, sizeof bytes, 0));
    SHOW(events_of(fd));
    show_error(fd);
}

int main(void)
{
    closed_port("127.0.0.1", IPPROTO_IP, IP_RECVERR);
    closed_port("::1", IPPROTO_IPV6, IPV6_RECVERR);
    too_long();
}
