#include "sockets.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

static int control(int epoll, int operation, int fd, unsigned events, int tag)
{
    return epoll_ctl(epoll, operation, fd, &(struct epoll_event){events, {.u64 = tag}});
}

static int watching(int fd, unsigned events)
{
    int epoll = epoll_create1(0);
    control(epoll, EPOLL_CTL_ADD, fd, events, 1);
    return epoll;
}

static void show_ready(const char *label, int epoll, int most, int timeout)
{
    struct epoll_event events[8];
    int found = epoll_wait(epoll, events, most, timeout);
    printf("%s:", label);
    for (int i = 0; i < found; i++)
        printf(" %d is %#x", (int)events[i].data.u64, events[i].events);
    puts(found < 0 ? strerror(errno) : "");
}

static void refusals(void)
{
    int fd = eventfd(1, 0), epoll = watching(fd, EPOLLIN), other = eventfd(0, 0);
    struct epoll_event event;
    SHOW(epoll_create(0));
    SHOW(epoll_create1(1));
    SHOW(control(epoll, EPOLL_CTL_ADD, fd, EPOLLIN, 0));
    SHOW(control(epoll, EPOLL_CTL_MOD, other, EPOLLIN, 0));
    SHOW(epoll_ctl(epoll, EPOLL_CTL_DEL, other, NULL));
    SHOW(epoll_ctl(epoll, EPOLL_CTL_ADD, other, NULL));
    SHOW(control(epoll, 9, fd, EPOLLIN, 0));
    SHOW(control(epoll, EPOLL_CTL_ADD, epoll, EPOLLIN, 0));
    SHOW(control(epoll, EPOLL_CTL_ADD, 999, EPOLLIN, 0));
    SHOW(control(fd, EPOLL_CTL_ADD, other, EPOLLIN, 0));
    SHOW(control(epoll, EPOLL_CTL_ADD, file_with("plain", ""), EPOLLIN, 0));
    SHOW(control(epoll, EPOLL_CTL_ADD, other, EPOLLIN | EPOLLEXCLUSIVE | EPOLLONESHOT, 0));
    SHOW(control(epoll, EPOLL_CTL_ADD, other, EPOLLIN | EPOLLEXCLUSIVE, 2));
    SHOW(control(epoll, EPOLL_CTL_MOD, other, EPOLLIN, 0));
    SHOW(syscall(SYS_epoll_wait, epoll, &event, 0, 0));
    SHOW(epoll_wait(fd, &event, 1, 0));
    SHOW(epoll_wait(epoll, nowhere, 1, 0));
    eventfd_write(other, 1);
    show_ready("an event outlasts a fault", epoll, 8, 0);
    SHOW(read(epoll, &event, sizeof event));
}

static void triggers(struct pair it)
{
    int level = watching(it.far, EPOLLIN), edge = watching(it.far, EPOLLIN | EPOLLRDHUP | EPOLLET);
    int once = watching(it.far, EPOLLIN | EPOLLONESHOT);
    set(it.near, IPPROTO_TCP, TCP_NODELAY, 1);
    show_ready("nothing", level, 8, 5);
    for (int round = 0; round < 2; round++) {
        write_soon(it.near);
        show_ready("edge", edge, 8, -1);
        show_ready("edge again", edge, 8, 0);
        show_ready("level", level, 8, 0);
        show_ready("level again", level, 8, 0);
        show_ready("once", once, 8, 0);
    }
    control(once, EPOLL_CTL_MOD, it.far, EPOLLIN | EPOLLONESHOT, 2);
    show_ready("armed again", once, 8, 0);
    control(edge, EPOLL_CTL_MOD, it.far, EPOLLIN | EPOLLRDHUP | EPOLLET, 2);
    show_ready("changed", edge, 8, 0);

    static char bytes[1 << 16];
    int room = watching(it.near, EPOLLOUT | EPOLLET);
    show_ready("room", room, 8, 0);
    long left = 16 + fill(it.near);
    while (left > 0)
        left -= read(it.far, bytes, sizeof bytes);
    show_ready("room again", room, 8, -1);
    show_ready("all read", level, 8, 0);
    shutdown(it.near, SHUT_WR);
    show_ready("half closed", edge, 8, -1);
    shutdown(it.far, SHUT_WR);
    show_ready("asking for nothing", watching(it.far, 0), 8, -1);
}

static void lifetimes(void)
{
    int fd = eventfd(1, 0), copy = dup(fd), epoll = watching(fd, EPOLLIN);
    SHOW(control(epoll, EPOLL_CTL_ADD, copy, EPOLLIN, 2));
    control(epoll, EPOLL_CTL_ADD, eventfd(1, 0), EPOLLIN, 3);
    for (int i = 0; i < 3; i++)
        show_ready("in turn", epoll, 2, 0);
    close(fd);
    show_ready("while a copy is open", epoll, 8, 0);
    SHOW(eventfd(1, 0) == fd);
    SHOW(control(epoll, EPOLL_CTL_ADD, fd, EPOLLIN, 4));
    close(copy);
    show_ready("all copies closed", epoll, 8, 0);
    SHOW(epoll_ctl(epoll, EPOLL_CTL_DEL, fd, NULL));
    show_ready("removed", epoll, 8, 0);
}

static void nesting(void)
{
    int fd = eventfd(0, 0), inner = watching(fd, EPOLLIN), outer = watching(inner, EPOLLIN);
    SHOW(control(inner, EPOLL_CTL_ADD, outer, EPOLLIN, 0));
    SHOW(events_of(outer));
    write_soon(fd);
    show_ready("outer", outer, 8, -1);
    SHOW(events_of(outer));
    eventfd_read(fd, &(eventfd_t){0});
    show_ready("read", outer, 8, 0);
    for (int depth = 3, top = outer; depth < 7; depth++) {
        int next = epoll_create1(0);
        SHOW(control(next, EPOLL_CTL_ADD, top, EPOLLIN, 0));
        top = next;
    }
    interrupt_with(SA_RESTART);
    show_ready("interrupted", outer, 8, -1);
    interrupt_with(-1);
    SHOW(syscall(SYS_epoll_pwait2, outer, &(struct epoll_event){0}, 1, &(struct timespec){0, 1000}, NULL, 0));
}

int main(void)
{
    refusals();
    triggers(unix_pair(SOCK_STREAM));
    triggers(tcp_pair());
    lifetimes();
    nesting();
}
