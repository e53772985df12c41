/* The options that change when a socket sends, accepts and takes a port. */
#include "sockets.h"

#include <linux/sockios.h>
#include <netinet/udp.h>

static void deferred_accept(void)
{
    int listener = listener_at(ip("127.0.0.1", 0), SOCK_STREAM), fd = socket(AF_INET, SOCK_STREAM, 0);
    for (int seconds = -1; seconds < 700; seconds = 2 * seconds + 3)
        SHOW(set(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT, seconds) ?: get(listener, IPPROTO_TCP, TCP_DEFER_ACCEPT));
    SHOW(connect_to(fd, name_of(listener)));
    SHOW(poll(&(struct pollfd){listener, POLLIN, 0}, 1, 20));
    say(fd, "request");
    show_received(accept(listener, NULL, NULL), 9, MSG_DONTWAIT);
}

static void little_unsent(void)
{
    static char bytes[65536];
    struct pair it = tcp_pair();
    SHOW(set(it.near, IPPROTO_TCP, TCP_NOTSENT_LOWAT, 16384));
    long left = fill(it.near);
    SHOW(count(it.near, SIOCOUTQNSD) < 16384 + 65536);
    while (left > 0)
        left -= read(it.far, bytes, sizeof bytes);
    SHOW(events_after(it.near, POLLOUT));
}

static void data_with_the_connection(void)
{
    int listener = listener_at(ip("127.0.0.1", 0), SOCK_STREAM), fd = socket(AF_INET, SOCK_STREAM, 0);
    struct address to = name_of(listener);
    SHOW(set(listener, IPPROTO_TCP, TCP_FASTOPEN, 5));
    SHOW(sendto(fd, "hello", 5, MSG_FASTOPEN | MSG_NOSIGNAL, &to.any, to.length));
    show_received(accept(listener, NULL, NULL), 9, 0);
}

static void a_late_port(void)
{
    int listener = listener_at(ip("127.0.0.1", 0), SOCK_STREAM), fd = socket(AF_INET, SOCK_STREAM, 0);
    SHOW(set(fd, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1));
    SHOW(bind_to(fd, ip("127.0.0.5", 0)));
    show_address(name_of(fd));
    SHOW(connect_to(fd, name_of(listener)));
    show_address(peer_of(accept(listener, NULL, NULL)));
}

static void datagrams_in_parts(void)
{
    static char bytes[40000];
    int server = listener_at(ip("127.0.0.1", 0), SOCK_DGRAM), fd = socket(AF_INET, SOCK_DGRAM, 0);
    struct address to = name_of(server);
    SHOW(send(fd, "nowhere", 7, MSG_MORE));
    SHOW(sendto(fd, "one ", 4, MSG_MORE, &to.any, to.length));
    SHOW(send(fd, "two ", 4, MSG_MORE));
    show_received(server, 20, MSG_DONTWAIT);
    SHOW(say(fd, "three"));
    show_received(server, 20, 0);
    SHOW(set(fd, IPPROTO_UDP, UDP_CORK, 1));
    SHOW(sendto(fd, bytes, sizeof bytes, 0, &to.any, to.length));
    SHOW(sendto(fd, bytes, sizeof bytes, 0, &to.any, to.length));
    SHOW(say_to(fd, "four ", to) + say_to(fd, "five", to));
    SHOW(set(fd, IPPROTO_UDP, UDP_CORK, 0));
    show_received(server, 20, 0);
}

static void privileges(void)
{
    int fd = socket(AF_INET, SOCK_DGRAM, 0);
    if (syscall(SYS_capset, (int[2]){0x20080522, 0}, (int[6]){0}) != 0)
        abort();
    SHOW(set(fd, SOL_SOCKET, SO_PRIORITY, 6));
    SHOW(set(fd, SOL_SOCKET, SO_PRIORITY, 7));
    SHOW(set(fd, SOL_SOCKET, SO_MARK, 1));
    SHOW(set(fd, SOL_SOCKET, SO_RCVBUFFORCE, 1));
}

int main(void)
{
    deferred_accept();
    little_unsent();
    data_with_the_connection();
    a_late_port();
    datagrams_in_parts();
    privileges();
}
