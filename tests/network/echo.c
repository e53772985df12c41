/* Echoes TCP and UDP on port 7, over IPv4 and IPv6, with edge-triggered epoll. */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <unistd.h>

static char bytes[1 << 17];

static void watch(int epoll, int fd)
{
    if (epoll_ctl(epoll, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN | EPOLLOUT | EPOLLET, {.fd = fd}}) != 0)
        err(1, "epoll_ctl");
}

static int serve(int epoll, int type)
{
    struct sockaddr_in6 any = {.sin6_family = AF_INET6, .sin6_port = htons(7)};
    int fd = socket(AF_INET6, type | SOCK_NONBLOCK, 0);
    if (bind(fd, (struct sockaddr *)&any, sizeof any) != 0)
        err(1, "bind");
    watch(epoll, fd);
    return fd;
}

/* Takes from the socket only what it could send back, so it needs no buffer for each connection. */
static void echo_stream(int fd)
{
    long length;
    while ((length = recv(fd, bytes, sizeof bytes, MSG_PEEK)) > 0 && (length = send(fd, bytes, length, MSG_NOSIGNAL)) > 0)
        recv(fd, bytes, length, MSG_TRUNC);
    if (length == 0 || errno != EAGAIN)
        close(fd);
}

static void echo_datagrams(int fd)
{
    struct sockaddr_in6 peer;
    long length;
    while ((length = recvfrom(fd, bytes, sizeof bytes, 0, (struct sockaddr *)&peer, &(socklen_t){sizeof peer})) >= 0)
        sendto(fd, bytes, length, 0, (struct sockaddr *)&peer, sizeof peer);
}

int main(void)
{
    int epoll = epoll_create1(0), listener = serve(epoll, SOCK_STREAM), datagrams = serve(epoll, SOCK_DGRAM);
    setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    listen(listener, 4096);
    puts("ready");
    fflush(stdout);
    for (;;) {
        struct epoll_event events[64];
        for (int left = epoll_wait(epoll, events, 64, -1); left-- > 0;) {
            int fd = events[left].data.fd;
            if (fd == datagrams)
                echo_datagrams(fd);
            else if (fd != listener)
                echo_stream(fd);
            else
                while ((fd = accept4(listener, NULL, NULL, SOCK_NONBLOCK)) >= 0)
                    watch(epoll, fd);
        }
    }
}
