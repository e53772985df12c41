#include "sockets.h"

static void exchange(const char *host)
{
    static char bytes[70000];
    int server = listener_at(ip(host, 0), SOCK_DGRAM), fd = socket(name_of(server).any.sa_family, SOCK_DGRAM, 0);
    struct address to = name_of(server), from = {.length = sizeof from.local};
    SHOW(events_of(fd));
    SHOW(say(fd, "to nobody"));
    SHOW(say_to(fd, "to no port", ip(host, 0)));
    SHOW(listen(fd, 1));
    SHOW(accept(fd, NULL, NULL));
    SHOW(say_to(fd, "first", to) + say_to(fd, "", to) + say_to(fd, "third", to));
    show_address(name_of(fd));
    SHOW(events_after(server, POLLIN));
    SHOW(count(server, FIONREAD));
    show_received(server, 2, MSG_PEEK | MSG_TRUNC);
    SHOW(recvfrom(server, bytes, 3, 0, &from.any, &from.length));
    show_address(from);
    for (int i = 0; i < 2; i++)
        show_received(server, 9, 0);
    show_received(server, 9, MSG_DONTWAIT);
    SHOW(sendto(fd, bytes, 65507, 0, &to.any, to.length));
    SHOW(read(server, bytes, sizeof bytes));
    SHOW(sendto(fd, bytes, 65528, 0, &to.any, to.length));

    puts("connected");
    SHOW(connect_to(fd, to));
    show_address(name_of(fd));
    show_address(peer_of(fd));
    say_to(listener_at(ip(host, 0), SOCK_DGRAM), "a stranger's", name_of(fd));
    say_to(server, "the peer's", name_of(fd));
    show_received(fd, 20, 0);
    close(server);
    SHOW(say(fd, "anyone?"));
    SHOW(events_after(fd, POLLERR));
    show_received(fd, 20, 0);
    show_received(fd, 20, MSG_DONTWAIT);
    SHOW(connect(fd, &(struct sockaddr){.sa_family = AF_UNSPEC}, sizeof(struct sockaddr)));
    show_address(name_of(fd));
    show_address(peer_of(fd));
    SHOW(shutdown(fd, SHUT_RDWR));
    SHOW(events_of(fd));
    show_received(fd, 20, 0);
}

static void show_control(int fd, size_t room)
{
    _Alignas(struct cmsghdr) char control[200];
    struct address from;
    struct msghdr message = {&from, sizeof from.local, &(struct iovec){(char[2]){0}, 2}, 1, control, room, 0};
    SHOW(recvmsg(fd, &message, 0));
    printf("flags %#x, %zu bytes of control\n", message.msg_flags, (size_t)message.msg_controllen);
    from.length = message.msg_namelen;
    show_address(from);
    for (struct cmsghdr *it = CMSG_FIRSTHDR(&message); it; it = CMSG_NXTHDR(&message, it)) {
        printf("level %d, type %d, ", it->cmsg_level, it->cmsg_type);
        show_bytes("data", (char *)CMSG_DATA(it), it->cmsg_len - CMSG_LEN(0));
    }
}

static void control_messages(void)
{
    int server = listener_at(ip("::", 0), SOCK_DGRAM), v4 = socket(AF_INET, SOCK_DGRAM, 0), v6 = socket(AF_INET6, SOCK_DGRAM, 0);
    set(server, IPPROTO_IP, IP_PKTINFO, 1);
    set(server, IPPROTO_IP, IP_RECVTTL, 1);
    set(server, IPPROTO_IPV6, IPV6_RECVPKTINFO, 1);
    set(server, IPPROTO_IPV6, IPV6_RECVHOPLIMIT, 1);
    set(server, IPPROTO_IPV6, IPV6_RECVTCLASS, 1);
    set(v4, IPPROTO_IP, IP_TTL, 9);
    set(v6, IPPROTO_IPV6, IPV6_TCLASS, 32);
    say_to(v4, "long", ip("127.0.0.7", port_of(server)));
    show_control(server, 200);
    for (size_t room = 0; room < 100; room += 19) {
        say_to(v6, "ok", ip("::1", port_of(server)));
        show_control(server, room);
    }
}

static void many_at_once(void)
{
    int server = listener_at(ip("127.0.0.1", 0), SOCK_DGRAM), fd = socket(AF_INET, SOCK_DGRAM, 0);
    char bytes[4][4] = {"a", "bb", "ccc"};
    struct iovec parts[4];
    struct mmsghdr list[4];
    for (int i = 0; i < 4; i++) {
        parts[i] = (struct iovec){bytes[i], i + 1};
        list[i] = (struct mmsghdr){.msg_hdr = {.msg_iov = &parts[i], .msg_iovlen = 1}};
    }
    SHOW(sendmmsg(fd, list, 3, 0));
    connect_to(fd, name_of(server));
    parts[3].iov_base = nowhere;
    SHOW(sendmmsg(fd, list, 4, 0));
    SHOW(list[2].msg_len);
    SHOW(recvmmsg(server, list + 1, 2, 0, NULL));
    SHOW(list[1].msg_len * 10 + list[2].msg_len);
    SHOW(recvmmsg(server, list, 3, MSG_WAITFORONE, NULL));
    SHOW(list[0].msg_hdr.msg_flags);
    SHOW(recvmmsg(server, list, 3, MSG_DONTWAIT, NULL));
}

int main(void)
{
    exchange("127.0.0.1");
    exchange("::1");
    control_messages();
    many_at_once();
}
