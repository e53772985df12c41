/* What the tests of sockets and of waiting share. */
#pragma once

#include "files.h"

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/socket.h>
#include <sys/time.h>
#include <sys/un.h>

struct address {
    union {
        struct sockaddr any;
        struct sockaddr_in v4;
        struct sockaddr_in6 v6;
        struct sockaddr_un local;
    };
    socklen_t length;
};

static inline struct address ip(const char *text, int port)
{
    struct address it = {.v6 = {.sin6_family = AF_INET6, .sin6_port = htons(port)}, .length = sizeof it.v6};
    if (inet_pton(AF_INET6, text, &it.v6.sin6_addr) != 1)
        it = (struct address){.v4 = {AF_INET, htons(port), {inet_addr(text)}, {0}}, .length = sizeof it.v4};
    return it;
}

/* A name that starts with @ is abstract. */
static inline struct address local(const char *name)
{
    struct address it = {.local = {.sun_family = AF_UNIX}, .length = 2 + strlen(name)};
    memcpy(it.local.sun_path, name, strlen(name));
    if (name[0] == '@')
        it.local.sun_path[0] = 0;
    return it;
}

static inline int bind_to(int fd, struct address it) { return bind(fd, &it.any, it.length); }
static inline int connect_to(int fd, struct address it) { return connect(fd, &it.any, it.length); }
static inline long say(int fd, const char *text) { return send(fd, text, strlen(text), MSG_NOSIGNAL); }

static inline long say_to(int fd, const char *text, struct address it)
{
    return sendto(fd, text, strlen(text), MSG_NOSIGNAL, &it.any, it.length);
}

static inline struct address name_of(int fd)
{
    struct address it = {.length = sizeof it.local};
    getsockname(fd, &it.any, &it.length);
    return it;
}

/* Its length is 0 if there is none. */
static inline struct address peer_of(int fd)
{
    struct address it = {.length = sizeof it.local};
    return getpeername(fd, &it.any, &it.length) == 0 ? it : (struct address){.length = 0};
}

static inline int port_of(int fd) { return ntohs(name_of(fd).v4.sin_port); }

/* Ports are chosen by chance, so it only says whether there is one. */
static inline void show_address(struct address it)
{
    char text[INET6_ADDRSTRLEN];
    const void *bytes = it.any.sa_family == AF_INET ? (void *)&it.v4.sin_addr : (void *)&it.v6.sin6_addr;
    if (it.length == 0)
        puts("no address");
    else if (it.any.sa_family == AF_UNIX)
        show_bytes("address", it.local.sun_path, it.length - 2);
    else
        printf("address %s, port %d, length %u\n", inet_ntop(it.any.sa_family, bytes, text, sizeof text),
               it.v4.sin_port != 0, it.length);
}

static inline void show_received(int fd, size_t room, int flags)
{
    char bytes[200] = {0};
    long length = recv(fd, bytes, room, flags);
    printf("recv %#x: %ld \"%s\" %s\n", flags, length, bytes, length < 0 ? strerror(errno) : "");
}

static inline int set(int fd, int level, int name, int value) { return setsockopt(fd, level, name, &value, sizeof value); }

static inline int get(int fd, int level, int name)
{
    int value;
    return getsockopt(fd, level, name, &value, &(socklen_t){sizeof value}) == 0 ? value : -1;
}

static inline int count(int fd, unsigned long request)
{
    int value;
    return ioctl(fd, request, &value) == 0 ? value : -1;
}

/* Everything that holds, once one of `awaited` does. Linux's loopback may be late, when the machine is busy. */
static inline int events_after(int fd, short awaited)
{
    struct pollfd entry = {fd, awaited, 0};
    if (awaited)
        poll(&entry, 1, 30000);
    entry.events = POLLIN | POLLOUT | POLLPRI | POLLRDHUP | POLLRDNORM | POLLWRNORM;
    poll(&entry, 1, 0);
    return entry.revents;
}

static inline int events_of(int fd) { return events_after(fd, 0); }

static inline int listener_at(struct address it, int type)
{
    int fd = socket(it.any.sa_family, type, 0);
    if (bind_to(fd, it) != 0 || (type != SOCK_DGRAM && listen(fd, 16) != 0))
        abort();
    return fd;
}

struct pair { int near, far; };

static inline struct pair tcp_pair(void)
{
    int listener = listener_at(ip("127.0.0.1", 0), SOCK_STREAM), near = socket(AF_INET, SOCK_STREAM, 0);
    connect_to(near, name_of(listener));
    struct pair it = {near, accept(listener, NULL, NULL)};
    close(listener);
    return it;
}

static inline struct pair unix_pair(int type)
{
    int fds[2];
    if (socketpair(AF_UNIX, type, 0, fds) != 0)
        abort();
    return (struct pair){fds[0], fds[1]};
}

/* Writes until there is no room. */
static inline long fill(int fd)
{
    static char bytes[8192];
    long total = 0, sent;
    while ((sent = send(fd, bytes, sizeof bytes, MSG_DONTWAIT)) > 0)
        total += sent;
    return total;
}

static inline void ignore(int number) { (void)number; }

/* Interrupts whatever blocks, again and again, until it is called with a negative number. */
static inline void interrupt_with(int flags)
{
    struct timeval period = {0, flags < 0 ? 0 : 10000};
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore, .sa_flags = flags < 0 ? SA_RESTART : flags}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL);
}

static inline void *write_late(void *fd)
{
    usleep(40000);
    return (void *)write((long)fd, "\1\0\0\0\0\0\0", 8);
}

/* Has another thread write 8 bytes, once this one has had time to block. */
static inline void write_soon(int fd)
{
    pthread_t thread;
    pthread_create(&thread, NULL, write_late, (void *)(long)fd);
    pthread_detach(thread);
}
