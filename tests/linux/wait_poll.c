#include "sockets.h"

#include <sys/eventfd.h>
#include <sys/select.h>
#include <sys/timerfd.h>

static void polling(void)
{
    struct pair it = unix_pair(SOCK_STREAM);
    struct pollfd list[] = {{it.near, POLLIN, 7}, {-1, POLLIN, 7}, {it.far, POLLOUT, 0}, {999, 0, 0}, {file_with("plain", ""), -1, 0}};
    SHOW(poll(list, 5, -1));
    for (int i = 0; i < 5; i++)
        SHOW(list[i].revents);
    SHOW(poll(list, 2, 10));
    SHOW(poll(NULL, 0, 1));
    SHOW(poll(nowhere, 1, 0));
    SHOW(syscall(SYS_poll, list, 1 << 30, 0));
    interrupt_with(SA_RESTART);
    SHOW(poll(list, 2, -1));
    interrupt_with(-1);

    struct timespec limit = {100, 0};
    write_soon(it.far);
    SHOW(syscall(SYS_ppoll, list, 2, &limit, NULL, 0));
    SHOW(limit.tv_sec > 0 && limit.tv_sec < 100);
    SHOW(ppoll(list, 1, &(struct timespec){0, -1}, NULL));

    sigset_t one, none, now;
    sigemptyset(&none);
    sigemptyset(&one);
    sigaddset(&one, SIGALRM);
    sigprocmask(SIG_BLOCK, &one, NULL);
    raise(SIGALRM);
    SHOW(ppoll(list, 1, NULL, &none));
    SHOW(sigpending(&now) + sigismember(&now, SIGALRM));
    SHOW(ppoll(NULL, 0, &(struct timespec){0, 0}, &none));
    raise(SIGALRM);
    SHOW(pselect(0, NULL, NULL, NULL, NULL, &none));
    sigprocmask(SIG_UNBLOCK, &one, &now);
    SHOW(sigismember(&now, SIGALRM));
}

static void selecting(void)
{
    struct pair it = unix_pair(SOCK_STREAM);
    struct timeval limit = {0, 10000};
    fd_set in, out, urgent;
    FD_ZERO(&in);
    FD_SET(it.near, &in);
    out = urgent = in;
    SHOW(select(FD_SETSIZE, &in, &out, &urgent, NULL));
    SHOW(FD_ISSET(it.near, &in) * 100 + FD_ISSET(it.near, &out) * 10 + FD_ISSET(it.near, &urgent));
    in = out;
    SHOW(select(it.near + 1, &in, NULL, NULL, &limit));
    SHOW(limit.tv_usec + FD_ISSET(it.near, &in));
    in = out;
    write_soon(it.far);
    SHOW(select(it.near + 1, &in, NULL, NULL, NULL));
    SHOW(select(it.near + 1, &in, &out, NULL, NULL));
    FD_SET(50, &in);
    SHOW(select(51, &in, NULL, NULL, NULL));
    SHOW(select(-1, NULL, NULL, NULL, NULL));
    SHOW(select(1, nowhere, NULL, NULL, NULL));
    SHOW(syscall(SYS_select, 0, NULL, NULL, NULL, &(struct timeval){-1, 0}));
}

static long take(int fd)
{
    long value;
    return read(fd, &value, sizeof value) < 0 ? -1 : value;
}

static void counters(void)
{
    int fd = eventfd(2, EFD_NONBLOCK);
    SHOW(eventfd(0, 0x100));
    SHOW(events_of(fd));
    SHOW(eventfd_write(fd, 3));
    SHOW(read(fd, (char[7]){0}, 7));
    SHOW(write(fd, "short", 5));
    SHOW(take(fd));
    SHOW(take(fd));
    SHOW(eventfd_write(fd, -1));
    SHOW(eventfd_write(fd, -2));
    SHOW(eventfd_write(fd, 1));
    SHOW(events_of(fd));
    puts(link_text(proc_path(fd)));
    fd = eventfd(2, EFD_SEMAPHORE);
    SHOW(take(fd) + take(fd));
    write_soon(fd);
    SHOW(take(fd));
}

static void timers(void)
{
    int fd = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK);
    struct itimerspec old;
    SHOW(timerfd_create(CLOCK_PROCESS_CPUTIME_ID, 0));
    SHOW(timerfd_gettime(eventfd(0, 0), &old));
    SHOW(timerfd_settime(fd, 0, &(struct itimerspec){.it_value = {0, 1000000000}}, NULL));
    SHOW(take(fd));
    SHOW(write(fd, "12345678", 8));
    timerfd_settime(fd, 0, &(struct itimerspec){{7, 0}, {1000, 0}}, NULL);
    SHOW(timerfd_settime(fd, 0, &(struct itimerspec){.it_value = {0, 1000000}}, &old));
    SHOW(old.it_interval.tv_sec == 7 && old.it_value.tv_sec > 900 && old.it_value.tv_sec < 1000);
    SHOW(events_after(fd, POLLIN));
    SHOW(take(fd));
    SHOW(timerfd_gettime(fd, &old) + old.it_value.tv_nsec);

    puts("expiries since long before the host was started");
    fd = timerfd_create(CLOCK_REALTIME, 0);
    timerfd_settime(fd, TFD_TIMER_ABSTIME, &(struct itimerspec){{100000000, 0}, {time(NULL) - 250000000, 0}}, NULL);
    SHOW(take(fd));
    SHOW(events_of(fd));
    timerfd_settime(fd, 0, &(struct itimerspec){{0, 1000000}, {0, 1000000}}, NULL);
    SHOW(take(fd) > 0 && take(fd) > 0);
}

int main(void)
{
    polling();
    selecting();
    counters();
    timers();
}
