/* An IPv6 socket keeps the options of both families apart, and options that came late to Linux. */
#include "sockets.h"

#include <netinet/udp.h>

static void show_control(int fd)
{
    char control[200], byte;
    struct msghdr message = {.msg_iov = &(struct iovec){&byte, 1}, .msg_iovlen = 1, .msg_control = control, .msg_controllen = sizeof control};
    SHOW(recvmsg(fd, &message, 0));
    for (struct cmsghdr *it = CMSG_FIRSTHDR(&message); it; it = CMSG_NXTHDR(&message, it))
        printf("control %d %d: %d\n", it->cmsg_level, it->cmsg_type, *CMSG_DATA(it));
}

static void both_families(void)
{
    int fd = listener_at(ip("::", 0), SOCK_DGRAM);
    SHOW(set(fd, SOL_IP, IP_TTL, 4) + set(fd, SOL_IP, IP_TOS, 0x10) + set(fd, SOL_IP, IP_RECVTTL, 1) + set(fd, SOL_IP, IP_RECVTOS, 1));
    SHOW(set(fd, SOL_IPV6, IPV6_UNICAST_HOPS, 6) + set(fd, SOL_IPV6, IPV6_RECVHOPLIMIT, 1) + set(fd, SOL_IPV6, IPV6_RECVTCLASS, 1));
    for (const char **to = (const char *[]){"::ffff:127.0.0.1", "::1", NULL}; *to; to++) {
        SHOW(say_to(fd, "x", ip(*to, port_of(fd))));
        show_control(fd);
    }
}

static void one_interface(void)
{
    char name[16] = "";
    int fd = socket(AF_INET6, SOCK_DGRAM, 0);
    SHOW(setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, "missing", 8));
    SHOW(setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, "lo", 3));
    SHOW(getsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, name, &(socklen_t){sizeof name}));
    puts(name);
    SHOW(get(fd, SOL_SOCKET, SO_BINDTOIFINDEX));
    SHOW(bind_to(fd, ip("2001:db8::7", 0)));
    SHOW(set(fd, SOL_IPV6, IPV6_FREEBIND, 1));
    SHOW(bind_to(fd, ip("2001:db8::7", 0)));
}

static void segments(void)
{
    int receiver = listener_at(ip("::1", 0), SOCK_DGRAM), fd = socket(AF_INET6, SOCK_DGRAM, 0);
    static char many[1000];
    SHOW(connect_to(fd, name_of(receiver)));
    SHOW(set(fd, SOL_UDP, UDP_SEGMENT, -1));
    SHOW(set(fd, SOL_UDP, UDP_SEGMENT, 4));
    SHOW(say(fd, "one two end") + say(fd, ""));
    for (int turn = 0; turn < 4; turn++)
        show_received(receiver, 20, 0);
    SHOW(send(fd, many, sizeof many, 0));
}

static void limits(void)
{
    int fd = socket(AF_INET6, SOCK_STREAM, 0);
    for (const int *value = (int[]){-5, 0, 7, 500, 9000, 1}; *value != 1; value++) {
        SHOW(set(fd, SOL_TCP, TCP_LINGER2, *value) + set(fd, SOL_TCP, TCP_WINDOW_CLAMP, abs(*value)));
        printf("%d %d\n", get(fd, SOL_TCP, TCP_LINGER2), get(fd, SOL_TCP, TCP_WINDOW_CLAMP));
    }
}

int main(void)
{
    both_families();
    one_interface();
    segments();
    limits();
}
