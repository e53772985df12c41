#include "sockets.h"

#include <sys/sendfile.h>

static void before_connecting(void)
{
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    SHOW(fcntl(fd, F_GETFL));
    SHOW(fcntl(fd, F_GETFD));
    SHOW(status_of_open(fd).st_mode);
    SHOW(events_of(fd));
    show_address(name_of(fd));
    show_address(peer_of(fd));
    show_received(fd, 1, 0);
    SHOW(say(fd, "x"));
    SHOW(shutdown(fd, SHUT_RDWR));
    SHOW(shutdown(fd, 7));
    SHOW(accept(fd, NULL, NULL));
    SHOW(lseek(fd, 0, SEEK_SET));
    SHOW(bind(fd, nowhere, 16));
    SHOW(bind(fd, &(struct sockaddr){.sa_family = AF_INET}, 15));
    SHOW(bind_to(fd, ip("::1", 0)));
    SHOW(bind_to(fd, ip("192.0.2.1", 0)));
    SHOW(socket(AF_INET, SOCK_STREAM, IPPROTO_UDP));
    SHOW(socket(AF_INET, SOCK_SEQPACKET, 99));
    SHOW(socket(AF_INET, 15, 0));
    SHOW(socket(AF_INET, SOCK_STREAM | 0x100, 0));
    SHOW(socket(200, SOCK_STREAM, 0));
    SHOW(socketpair(AF_INET, SOCK_STREAM, 0, (int[2]){0}));
    SHOW(listen(file_with("plain", ""), 1));
    SHOW(listen(-1, 1));
}

static void connecting(const char *host)
{
    int listener = listener_at(ip(host, 0), SOCK_STREAM | SOCK_NONBLOCK), family = get(listener, SOL_SOCKET, SO_DOMAIN);
    struct address server = name_of(listener), peer = {.length = 4};
    SHOW(events_of(listener));
    SHOW(accept(listener, NULL, NULL));
    SHOW(count(listener, FIONREAD));
    SHOW(connect_to(listener, server));
    SHOW(bind_to(listener, ip(host, 0)));

    int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    SHOW(connect_to(fd, server));
    SHOW(events_after(fd, POLLOUT));
    SHOW(get(fd, SOL_SOCKET, SO_ERROR));
    SHOW(connect_to(fd, server));
    SHOW(connect_to(fd, server));
    SHOW(listen(fd, 1));
    SHOW(events_after(listener, POLLIN));
    SHOW(accept4(listener, NULL, NULL, 1));
    int accepted = accept(listener, &peer.any, &peer.length);
    SHOW(peer.length);
    SHOW(ntohs(peer.v4.sin_port) == port_of(fd));
    SHOW(fcntl(accepted, F_GETFL));
    show_address(peer_of(accepted));

    int unaccepted = socket(family, SOCK_STREAM, 0);
    SHOW(connect_to(unaccepted, server));
    SHOW(connect_to(unaccepted, server));
    events_after(listener, POLLIN);
    close(listener);
    show_received(unaccepted, 1, 0);

    fd = socket(family, SOCK_STREAM, 0);
    SHOW(connect_to(fd, server));
    SHOW(connect_to(fd, server));
    fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK, 0);
    SHOW(connect_to(fd, server));
    SHOW(events_after(fd, POLLOUT));
    SHOW(get(fd, SOL_SOCKET, SO_ERROR));
    SHOW(get(fd, SOL_SOCKET, SO_ERROR));
    SHOW(connect_to(fd, server));
}

static void full_backlog(void)
{
    int listener = listener_at(ip("127.0.0.1", 0), SOCK_STREAM), fd = -1;
    listen(listener, 1);
    for (int i = 0; i < 3; i++) {
        fd = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
        connect_to(fd, name_of(listener));
        SHOW(events_after(fd, i < 2 ? POLLOUT : 0));
    }
    SHOW(connect_to(fd, name_of(listener)));
    SHOW(say(fd, "early"));
    close(accept(listener, NULL, NULL));
    SHOW(events_after(fd, POLLOUT));
    SHOW(shutdown(listener, SHUT_RD));
    SHOW(accept(listener, NULL, NULL));
}

static void sharing_ports(void)
{
    int dual = listener_at(ip("::", 0), SOCK_STREAM), port = port_of(dual), fd = socket(AF_INET, SOCK_STREAM, 0);
    SHOW(bind_to(fd, ip("127.0.0.1", port)));
    SHOW(set(dual, IPPROTO_IPV6, IPV6_V6ONLY, 1));
    SHOW(connect_to(fd, ip("0.0.0.0", port)));
    int accepted = accept(dual, NULL, NULL);
    show_address(name_of(accepted));
    show_address(peer_of(accepted));
    show_address(peer_of(fd));

    int v4 = listener_at(ip("0.0.0.0", 0), SOCK_STREAM), v6 = socket(AF_INET6, SOCK_STREAM, 0);
    SHOW(connect_to(socket(AF_INET6, SOCK_STREAM, 0), ip("::ffff:127.0.0.1", port_of(v4))));
    SHOW(bind_to(v6, ip("::", port_of(v4))));
    set(v6, IPPROTO_IPV6, IPV6_V6ONLY, 1);
    SHOW(bind_to(v6, ip("::", port_of(v4))));
    SHOW(connect_to(v6, ip("::ffff:127.0.0.1", port_of(v4))));

    for (int i = 0; i < 2; i++) {
        int a = socket(AF_INET, SOCK_STREAM, 0), b = socket(AF_INET, SOCK_STREAM, 0), option = i ? SO_REUSEPORT : SO_REUSEADDR;
        set(a, SOL_SOCKET, option, 1);
        bind_to(a, ip("127.0.0.1", 0));
        SHOW(bind_to(b, name_of(a)));
        set(b, SOL_SOCKET, option, 1);
        SHOW(bind_to(b, name_of(a)));
        SHOW(listen(a, 1));
        SHOW(listen(b, 1));
    }
}

static void data(void)
{
    struct pair it = tcp_pair();
    show_received(it.far, 5, MSG_DONTWAIT);
    SHOW(say(it.near, ""));
    SHOW(write(it.near, nowhere, 5));
    SHOW(say_to(it.near, "hello, world", ip("127.0.0.9", 9)));
    SHOW(events_after(it.far, POLLIN));
    SHOW(count(it.far, FIONREAD));
    SHOW(read(it.far, nowhere, 5));
    show_received(it.far, 5, MSG_PEEK);
    show_received(it.far, 2, MSG_TRUNC);
    show_received(it.far, 0, 0);
    show_received(it.far, 1, MSG_OOB);
    write_soon(it.near);
    show_received(it.far, 18, MSG_WAITALL);

    off_t offset = 2;
    SHOW(sendfile(it.near, file_with("sent", "a file's bytes"), &offset, 100));
    show_received(it.far, 100, 0);
    set(it.far, SOL_SOCKET, SO_RCVLOWAT, 4);
    say(it.near, "ab");
    SHOW(events_of(it.far));
    say(it.near, "cd");
    SHOW(events_after(it.far, POLLIN));

    it = tcp_pair();
    set(it.near, IPPROTO_TCP, TCP_CORK, 1);
    say(it.near, "corked, and sent in the end");
    show_received(it.far, 100, 0);
    set(it.near, IPPROTO_TCP, TCP_CORK, 0);

    static char bytes[1 << 16];
    long left = fill(it.near);
    SHOW(count(it.near, TIOCOUTQ) > 0);
    close(it.near);
    for (long got; (got = read(it.far, bytes, sizeof bytes)) > 0;)
        left -= got;
    SHOW(left);
}

static void waiting(void)
{
    struct pair it = tcp_pair();
    interrupt_with(0);
    show_received(it.far, 8, 0);
    interrupt_with(SA_RESTART);
    write_soon(it.near);
    show_received(it.far, 8, 0);
    setsockopt(it.far, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){60, 0}, sizeof(struct timeval));
    show_received(it.far, 8, 0);
    interrupt_with(-1);
    setsockopt(it.far, SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){0, 10000}, sizeof(struct timeval));
    show_received(it.far, 8, 0);
}

static volatile int broken_pipes;
static void count_broken_pipe(int number) { broken_pipes += number == SIGPIPE; }

static void ending(void)
{
    struct pair it = tcp_pair();
    say(it.near, "last");
    SHOW(shutdown(it.near, SHUT_WR));
    SHOW(events_after(it.far, POLLRDHUP));
    SHOW(events_of(it.near));
    signal(SIGPIPE, count_broken_pipe);
    SHOW(say(it.near, "x"));
    SHOW(write(it.near, "x", 1));
    SHOW(broken_pipes);
    show_received(it.far, 9, MSG_WAITALL);
    show_received(it.far, 9, 0);
    SHOW(say(it.far, "answer"));
    close(it.far);
    SHOW(events_after(it.near, POLLRDHUP));
    show_received(it.near, 9, 0);
    show_address(peer_of(it.near));
    SHOW(shutdown(it.near, SHUT_RDWR));

    puts("writing to a peer that has closed");
    it = tcp_pair();
    close(it.far);
    events_after(it.near, POLLRDHUP);
    SHOW(say(it.near, "x"));
    SHOW(events_after(it.near, POLLHUP));
    show_received(it.near, 1, 0);
    SHOW(say(it.near, "x"));

    for (int lingers = 0; lingers < 2; lingers++) {
        it = tcp_pair();
        if (lingers) {
            setsockopt(it.far, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0}, sizeof(struct linger));
        } else {
            say(it.near, "unread");
            events_after(it.far, POLLIN);
        }
        say(it.far, "before");
        close(it.far);
        SHOW(events_after(it.near, POLLHUP));
        for (int i = 0; i < 3; i++)
            show_received(it.near, 9, 0);
        SHOW(say(it.near, "x"));
    }

    it = tcp_pair();
    SHOW(shutdown(it.near, SHUT_RD));
    SHOW(events_of(it.near));
    show_received(it.near, 9, 0);
    setsockopt(it.near, SOL_SOCKET, SO_LINGER, &(struct linger){1, 30}, sizeof(struct linger));
    say(it.near, "lingering");
    SHOW(close(it.near));
    show_received(it.far, 20, MSG_WAITALL);
}

int main(void)
{
    before_connecting();
    connecting("127.0.0.1");
    connecting("::1");
    full_backlog();
    sharing_ports();
    data();
    waiting();
    ending();
}
