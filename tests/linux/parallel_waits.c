/*
 * Calls that mostly neither wait nor wake, while another thread gives them cause to. A wake-up or a signal that is lost
 * leaves the program hanging.
 */
#include "parallel.h"
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <sys/syscall.h>

/* 0 is free, 1 is taken, and 2 may be awaited. */
static atomic_int lock;
static volatile int holders;

static void count_under_lock(void)
{
    int free = 0;
    if (!atomic_compare_exchange_strong(&lock, &free, 1))
        while (atomic_exchange(&lock, 2) != 0)
            syscall(SYS_futex, &lock, FUTEX_WAIT_PRIVATE, 2, 0);
    wrong += ++holders != 1;
    holders--;
    if (atomic_exchange(&lock, 0) == 2)
        syscall(SYS_futex, &lock, FUTEX_WAKE_PRIVATE, 1);
}

/* What has been written by the start of a poll is reported, and nothing is that hasn't been begun by its end. */
static int ends[2], epoll;
static atomic_long begun, written, taken;

static void write_one(void)
{
    if (taken == written) {
        begun++;
        wrong += write(ends[1], &(uint64_t){1}, 8) != 8;
        written++;
    }
}

static void poll_and_read(void)
{
    static int turn;
    struct pollfd asked = {ends[0], POLLIN, 0};
    struct epoll_event event;
    int is_due = written > taken;
    int found = ++turn % 2 ? poll(&asked, 1, 0) : epoll_wait(epoll, &event, 1, 0);
    wrong += found < is_due || found > begun - taken;
    if (found > 0) {
        wrong += read(ends[0], &(uint64_t){0}, 8) != 8;
        taken++;
    }
}

static long race_polls(int mode)
{
    begun = written = taken = 0;
    epoll = epoll_create1(0);
    epoll_ctl(epoll, EPOLL_CTL_ADD, ends[0], &(struct epoll_event){.events = EPOLLIN | mode});
    return race(poll_and_read, write_one);
}

/* Each signal is sent once the last has been handled, and is never handled while it is blocked. */
static atomic_long sent, handled;
static volatile sig_atomic_t is_blocked;
static pthread_t first;

static void on_signal(int number)
{
    (void)number;
    wrong += is_blocked;
    handled++;
}

static void send_signal(void)
{
    if (handled == sent) {
        sent++;
        pthread_kill(first, SIGUSR1);
    }
}

static void block_and_unblock(void)
{
    sigset_t set, old;
    sigemptyset(&set);
    sigaddset(&set, SIGUSR1);
    wrong += pthread_sigmask(SIG_BLOCK, &set, &old) != 0 || sigismember(&old, SIGUSR1);
    is_blocked = 1;
    wrong += pthread_sigmask(SIG_BLOCK, 0, &old) != 0 || !sigismember(&old, SIGUSR1);
    is_blocked = 0;
    pthread_sigmask(SIG_UNBLOCK, &set, 0);
}

int main(void)
{
    SHOW(race(count_under_lock, count_under_lock));
    for (int edge = 0; edge < 2; edge++) {
        SHOW(pipe2(ends, O_NONBLOCK) ?: race_polls(edge ? EPOLLET : 0));
        SHOW(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) ?: race_polls(edge ? EPOLLET : 0));
        ends[0] = ends[1] = eventfd(0, EFD_NONBLOCK);
        SHOW(race_polls(edge ? EPOLLET : 0));
    }
    first = pthread_self();
    signal(SIGUSR1, on_signal);
    SHOW(race(block_and_unblock, send_signal));
    SHOW(sent - handled);
    return 0;
}
